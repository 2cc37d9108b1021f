"""A kernel's declaration, and the source text of one specialization of it."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from functools import cache
from pathlib import Path

from aoquant.kernels.cuda.runtime.arguments import Struct
from aoquant.kernels.cuda.runtime.gpu import Gpu

Constant = bool | int | float | Enum
_INCLUDE = Path(__file__).parents[1] / "include"


class Source:
    """The kernel `aoquant_<name>`, in the file `<name>.cu` beside the Python file `module`."""

    def __init__(self, module: str, name: str, args: Struct) -> None:
        self.folder, self.name, self.args = Path(module).parent, name, args
        self.function = f"aoquant_{name}"

    def program(self, gpu: Gpu, bf16: bool, **config: Constant) -> Program:
        """The kernel with each of `config` as a `static constexpr` member of its `struct Config`."""
        return Program(self, gpu.capability, gpu.hopper, bool(bf16), tuple({"HALF_SM": False, **config}.items()))


@dataclass(frozen=True)
class Program:
    """One specialization of a kernel, for one architecture."""

    source: Source
    capability: tuple[int, int]
    hopper: bool
    bf16: bool
    config: tuple[tuple[str, Constant], ...]
    headers: tuple[tuple[str, str], ...] = ()  # generated ones, as names and texts

    @property
    def macros(self) -> list[str]:
        """The two settings that choose PTX instructions, and so must be known to the preprocessor."""
        return [f"-DBF16={self.bf16:d}", f"-DHOPPER={self.hopper:d}"]

    def files(self) -> dict[str, str]:
        """The text of the `.cu` file and of each header that it may include, by name."""
        kinds = dict.fromkeys(type(value) for _, value in self.config if isinstance(value, Enum))
        enums = "".join(f"enum {kind.__name__} {{ {', '.join(kind.__members__)} }};\n" for kind in kinds)
        members = "".join(f"  static constexpr auto {name} = {_literal(value)};\n" for name, value in self.config)
        generated = f"{enums}struct Config {{\n{members}}};\n{self.source.args.declaration}"
        return {**read_sources(self.source.folder), **dict(self.headers), "generated.cuh": generated}


def _literal(value: Constant) -> str:
    if isinstance(value, Enum):
        return value.name
    return f"{value:.9e}f" if isinstance(value, float) else str(value).lower()


@cache
def read_sources(folder: Path) -> dict[str, str]:
    return {path.name: path.read_text("utf-8") for each in (_INCLUDE, folder) for path in sorted(each.glob("*.cu*"))}
