"""Declaring, compiling and launching a CUDA kernel."""

from aoquant.kernels.cuda.runtime.arguments import Struct
from aoquant.kernels.cuda.runtime.gpu import Gpu
from aoquant.kernels.cuda.runtime.launch import Launch, Launcher, TmaBox, bind, on_half_sm, precompiling
from aoquant.kernels.cuda.runtime.source import Constant, Program, Source

__all__ = [
    "Constant",
    "Gpu",
    "Launch",
    "Launcher",
    "Program",
    "Source",
    "Struct",
    "TmaBox",
    "bind",
    "on_half_sm",
    "precompiling",
]
