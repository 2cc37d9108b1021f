"""CUDA source to machine code through NVRTC, with a cache on disk."""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Program:
    """One source file of cuda/, with the macros that specialize it, for one architecture."""

    source: str
    arch: str
    defines: tuple[tuple[str, int | str], ...]

    @property
    def options(self) -> list[str]:
        macros = (f"-D{name}={value if isinstance(value, str) else int(value)}" for name, value in self.defines)
        return [f"--gpu-architecture={self.arch}", "--std=c++17", *macros]


def cache_folder() -> Path:
    if chosen := os.environ.get("AOQUANT_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "aoquant"


def machine_code(program: Program) -> bytes:
    """The program's cubin. A damaged cache entry is replaced, and one that cannot be written is done without."""
    identity = repr((_fingerprint(), program.source, program.options))
    path = cache_folder() / f"{program.source}-{hashlib.sha256(identity.encode()).hexdigest()[:32]}.cubin"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[:-32]).digest() == stored[-32:]:
            return stored[:-32]
    code, _ = build(program)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        # Renaming is atomic, so another process sees the whole entry or none.
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            (draft := Path(scratch, path.name)).write_bytes(code + hashlib.sha256(code).digest())
            draft.replace(path)
    return code


def build(program: Program, *more_options: str) -> tuple[bytes, str]:
    """Compile, and give the cubin and the compiler's log."""
    from cuda.bindings import nvrtc

    headers = {name: text for name, text in _sources().items() if name.endswith(".cuh")}
    headers["wgmma.cuh"] = _wgmma_header(dict(program.defines))
    name = f"{program.source}.cu"
    texts, names = [text.encode() for text in headers.values()], [header.encode() for header in headers]
    handle = _checked(nvrtc.nvrtcCreateProgram(_sources()[name].encode(), name.encode(), len(texts), texts, names))
    try:
        options = [option.encode() for option in (*program.options, *more_options)]
        (status,) = nvrtc.nvrtcCompileProgram(handle, len(options), options)
        log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(handle)))
        _checked(nvrtc.nvrtcGetProgramLog(handle, log))
        text = log.decode(errors="replace").strip("\0\n")
        if status:
            raise RuntimeError(f"NVRTC could not compile {name} with {' '.join(program.options)}: {text}")
        code = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(handle)))
        _checked(nvrtc.nvrtcGetCUBIN(handle, code))
        return bytes(code), text
    finally:
        nvrtc.nvrtcDestroyProgram(handle)


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"NVRTC failed with {result[0].name}")
    return result[-1]


@cache
def _sources() -> dict[str, str]:
    return {path.name: path.read_text("utf-8") for path in sorted(Path(__file__).with_name("cuda").glob("*.cu*"))}


@cache
def _fingerprint() -> str:
    from cuda.bindings import nvrtc

    everything = (nvrtc.nvrtcVersion()[1:], _sources(), _wgmma_header({"ROWS": 8, "ROW_STEP": 8}))
    return hashlib.sha256(repr(everything).encode()).hexdigest()


def _wgmma_header(defines: dict[str, Any]) -> str:
    """`wgmma<N>` for each height that the program's main loops have."""
    if "ROW_STEP" not in defines:
        return ""
    if not defines.get("QUANTIZED"):
        types, kind, signs = 'k16.f32." HALF "." HALF "', "f", ", 1, 1, 0"
    elif defines["ELEMENT"] == "FP8":
        types, kind, signs = "k32.f32.e4m3.e4m3", "f", ", 1, 1"
    else:
        types, kind, signs = "k32.s32.s8.s8", "r", ""
    functions = []
    for rows in range(defines["ROW_STEP"], defines["ROWS"] + 1, defines["ROW_STEP"]):
        count = rows // 2
        names = [f"%{i}" for i in range(count + 5)]
        operands = f"{{{', '.join(names[:count])}}}, {{{', '.join(names[count:-1])}}}, {names[-1]}"
        sums = ", ".join(f'"+{kind}"(sums[{i}])' for i in range(count))
        functions.append(
            f"template <> INLINE void wgmma<{rows}>(Sum (&sums)[{count}], const u32 (&a)[4], u64 descriptor) {{\n"
            f'  asm volatile("wgmma.mma_async.sync.aligned.m64n{rows}{types} {operands}, 1{signs};" : {sums}\n'
            '               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor));\n}\n'
        )
    return "".join(functions)
