"""Just-in-time compilation through NVRTC, with a cache of cubins on disk."""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path
from typing import Any

from aoquant.kernels.cuda.runtime.source import Program

_TEGRA = 87, 101  # code for these runs on no other architecture


def cache_folder() -> Path:
    if chosen := os.environ.get("AOQUANT_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "aoquant"


def machine_code(program: Program) -> bytes:
    """The program's cubin. A damaged cache entry is replaced, and one that cannot be written is done without."""
    from cuda.bindings import nvrtc

    identity = repr((nvrtc.nvrtcVersion()[1:], program.files(), _options(program)))
    path = cache_folder() / f"{program.source.name}-{hashlib.sha256(identity.encode()).hexdigest()[:32]}.cubin"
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

    files, name = program.files(), f"{program.source.name}.cu"
    texts, names = [text.encode() for text in files.values()], [each.encode() for each in files]
    handle = checked(nvrtc.nvrtcCreateProgram(files[name].encode(), name.encode(), len(texts), texts, names))
    try:
        options = [option.encode() for option in (*_options(program), *more_options)]
        (status,) = nvrtc.nvrtcCompileProgram(handle, len(options), options)
        log = bytearray(checked(nvrtc.nvrtcGetProgramLogSize(handle)))
        checked(nvrtc.nvrtcGetProgramLog(handle, log))
        text = log.decode(errors="replace").strip("\0\n")
        if status:
            raise RuntimeError(f"NVRTC could not compile {name}: {text}\n{_options(program)}, {dict(program.config)}")
        code = bytearray(checked(nvrtc.nvrtcGetCUBINSize(handle)))
        checked(nvrtc.nvrtcGetCUBIN(handle, code))
        return bytes(code), text
    finally:
        nvrtc.nvrtcDestroyProgram(handle)


def _options(program: Program) -> list[str]:
    arch = f"sm_{_nearest_arch(*program.capability)}{'a' * program.hopper}"
    return [f"--gpu-architecture={arch}", "--std=c++17", *program.macros]


def _nearest_arch(major: int, minor: int) -> int:
    """The GPU's own architecture or, if NVRTC is older, the nearest lower one of the same major, which also runs."""
    from cuda.bindings import nvrtc

    own, known = 10 * major + minor, checked(nvrtc.nvrtcGetSupportedArchs())
    usable = [arch for arch in known if arch == own or (10 * major <= arch < own and arch not in _TEGRA)]
    if not usable:
        version = ".".join(map(str, nvrtc.nvrtcVersion()[1:]))
        raise RuntimeError(f"NVRTC {version} does not know sm_{own}; install a build of torch for a newer CUDA")
    return max(usable)


def checked(result: tuple[Any, ...]) -> Any:
    """The value from a call to NVRTC or the driver, whose first result is a status."""
    if result[0]:
        raise RuntimeError(f"CUDA failed with {result[0].name}")
    return result[-1]
