"""Runs the CUDA sources on the CPU, as they are compiled for sm_80, so that their logic is tested without a GPU.

Each launch is also checked for races in shared memory: see races.cpp. The emulator knows nothing of PDL,
of races between blocks, of sm_90's instructions or of 8-bit activations.
"""

import ctypes
import hashlib
import os
import re
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import pytest
import torch
from filelock import FileLock

from aoquant import kernels
from aoquant.kernels.cuda.marlin import Marlin
from aoquant.kernels.cuda.runtime import Gpu, launch

GPU = Gpu((8, 0), 4, 164 * 1024, hopper=False)
_HERE = Path(__file__).parent
_FLAGS = "-O1 -w -Wno-narrowing -fno-strict-aliasing -U_FORTIFY_SOURCE -fno-gnu-unique -fno-plt -fno-exceptions"
_FLAGS += " -fsanitize=thread --param=tsan-instrument-func-entry-exit=0"
_FLAGS += " -mf16c" * torch.backends.cpu.get_cpu_capability().startswith("AVX")  # else float16 is converted in software
_FUNCTION = re.compile(r"^(?:template [^\n]*)?INLINE [^\n(]*?(\w+)\([^\n{]*\{(?:[^\n]*\}$|.*?^\})", re.M | re.S)
_EMULATED = set(re.findall(r"^\S[^\n(]*?(\w+)\(", (_HERE / "ptx.h").read_text("utf-8"), re.M))


def _as_cpp(name, files, done):
    """A source with its headers in place, less the functions that ptx.h has. Any other PTX aborts if it is reached."""
    if name in done:
        return ""
    done.add(name)
    text = files[name].replace("#pragma once", "")
    text = _FUNCTION.sub(lambda found: "" if "asm" in found[0] and found[1] in _EMULATED else found[0], text)
    text = re.sub(r"\basm(?: volatile)?\(", "NOT_EMULATED(", text)
    text = re.sub(r"extern __shared__ .*?(\w+) (\w+)\[\];", r"\1* const \2 = (\1*)shared_memory;", text)
    return re.sub(r'#include "(.*)"', lambda found: _as_cpp(found[1], files, done), text)


@cache
def _own_folder():
    return tempfile.TemporaryDirectory()


def _build(name, text, flags, source="source.cpp"):
    """The file that g++ makes of `text`. All processes of a test run share these, so that each is made once."""
    builds = os.environ.get("AOQUANT_TEST_BUILDS") or _own_folder().name
    folder = Path(builds, hashlib.sha256(repr((text, flags)).encode()).hexdigest())
    folder.mkdir(exist_ok=True)
    with FileLock(folder / "lock"):
        if not (folder / name).exists():
            (folder / source).write_text(text, "utf-8")
            command = ["g++", "-std=c++20", "-fPIC", "-pipe", source, *flags, f"-I{_HERE}", "-o", "draft"]
            subprocess.run(command, cwd=folder, check=True)
            (folder / "draft").rename(folder / name)
    return folder / name


@cache
def _load_race_finder():
    ctypes.CDLL(_build("races.so", '#include "races.cpp"', ["-O3", "-shared"]), ctypes.RTLD_GLOBAL)


@cache
def _library(text, options):
    _load_race_finder()
    include, flags = '#include "ptx.h"\n', [*options, *_FLAGS.split()]
    header = _build("ptx.h.gch", include, flags, "source.h")  # parsing it would take a third of each build
    linked = ["-shared", "-nodefaultlibs", "-lm", "-lc", "-lgcc"]
    library = ctypes.CDLL(_build("kernel.so", include + text, [*flags, f"-I{header.parent}", *linked]))
    library.launch.restype = ctypes.c_char_p
    return library


def _sender(own, device, buffer):
    program, source = own.program, own.program.source
    text = _as_cpp(f"{source.name}.cu", program.files(), set())
    text += f"\nstatic void call_kernel() {{ {source.function}(*(const Args*)argument); }}"

    def send():
        fault = _library(text, tuple(program.macros)).launch(buffer, *own.grid, own.threads, own.smem_bytes)
        assert not fault, f"{fault.decode()} in {source.function} with {own}"

    return send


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
    monkeypatch.setattr(launch, "_sender", _sender)
    monkeypatch.setattr(launch, "_load_all", lambda kernels: None)
    monkeypatch.setattr(Gpu, "of", lambda index, of=Gpu.of: GPU if index < 0 else of(index))
