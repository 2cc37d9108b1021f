"""Runs the CUDA sources on the CPU, as they are compiled for sm_80, so that their logic is tested without a GPU.

Each launch is also checked for races in shared memory: see races.cpp. The emulator knows nothing of overlapping
launches, of races between blocks, of sm_90's instructions or of 8-bit activations.
"""

import ctypes
import re
import shutil
import struct
import subprocess
import tempfile
import threading
from functools import cache
from pathlib import Path

import pytest

from aoquant import kernels
from aoquant.kernels.marlin import Marlin, attention, compiler, launch, multiply, pick, stream

GPU = launch.Gpu((8, 0), 4, 164 * 1024, hopper=False)
_HERE = Path(__file__).parent
_FUNCTION = re.compile(r"^(?:template [^\n]*)?INLINE [^\n{]*\{(?:[^\n]*\}$|.*?^\})", re.MULTILINE | re.DOTALL)


def _as_cpp(name, done):
    """A source with its headers in place, less the functions that are written in PTX."""
    if name in done or name not in compiler._sources():
        return ""
    done.add(name)
    text = compiler._sources()[name].replace("#pragma once", "")
    if name in ("ptx.cuh", "gemm_multiply.cuh"):
        text = _FUNCTION.sub(
            lambda found: "" if "asm" in found[0] and "#else\n  static" not in found[0] else found[0], text
        )
    text = re.sub(r"extern __shared__ .*?(\w+) (\w+)\[\];", r"\1* const \2 = (\1*)shared_memory;", text)
    return re.sub(r'#include "(.*)"', lambda found: _as_cpp(found[1], done), text)


def _build(text, flags, mode=ctypes.RTLD_LOCAL):
    with tempfile.TemporaryDirectory() as folder:
        command = ["g++", "-std=c++20", "-shared", "-fPIC", f"-I{_HERE}", "-xc++", "-", "-o", f"{folder}/run.so"]
        subprocess.run(command + flags, input=text, text=True, check=True)
        return ctypes.CDLL(f"{folder}/run.so", mode)


@cache
def _load_race_finder():
    _build('#include "races.cpp"', ["-O3"], ctypes.RTLD_GLOBAL)


@cache
def _library(text, options):
    _load_race_finder()
    flags = "-O1 -w -Wno-narrowing -fno-strict-aliasing -U_FORTIFY_SOURCE -fno-gnu-unique"
    watched = "-fsanitize=thread --param=tsan-instrument-func-entry-exit=0 -nodefaultlibs -lm -lc -lgcc"
    text = f'#include "ptx.h"\n{text}\nstatic void call_kernel() {{ run(*(const Args*)argument); }}'
    library = _build(text, [*options, *flags.split(), *watched.split()])
    library.launch.restype = ctypes.c_char_p
    return library


class Launcher(launch.Launcher):
    def __init__(self, launch, device):
        self._launch, self._lock, self._args = launch, threading.Lock(), ctypes.create_string_buffer(256)
        self._boxes = None
        struct.pack_into("8i", self._args, 96, *launch.sizes)
        self._source = _as_cpp(f"{launch.program.source}.cu", set()), tuple(launch.program.options[2:])

    def _send(self):
        own = self._launch
        fault = _library(*self._source).launch(self._args, *own.grid, own.threads, own.shared_bytes)
        assert not fault, f"{fault.decode()} in {own}"


@cache
def _has_compiler():
    command = ["g++", "-std=c++20", "-fsyntax-only", "-DBF16=0", "-xc++", _HERE / "ptx.h"]
    return shutil.which("g++") and not subprocess.run(command, capture_output=True).returncode


def emulate(monkeypatch):
    """Make `marlin` the CPU's first kernel."""
    if not _has_compiler():
        pytest.skip("needs g++ 12 or later")
    marlin = Marlin(lambda index: GPU)
    marlin.device_types, marlin.why_not, marlin.caveat = None, *[lambda *_: None] * 2
    monkeypatch.setattr(kernels, "_PREFERENCE", [marlin, *kernels._PREFERENCE[1:]])
    monkeypatch.setitem(kernels.KERNELS, "marlin", marlin)
    for module in attention, multiply, pick, stream:
        monkeypatch.setattr(module, "Launcher", Launcher)
