"""The dataflow between a block's layers, traced from one small forward pass instead of a table of model families."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from aoquant.models.structure import own_sites
from aoquant.quantize.calibration.blocks import Batch, first, hooked


@dataclass(frozen=True)
class Dataflow:
    """The connections between a block's layers, which are named by their paths inside the block."""

    stages: list[list[str]]  # layers that share an input of all tokens, such as q, k and v; in execution order
    sources: dict[str, list[str]]  # for a stage's first layer, the norms whose output it reads
    residual_writers: dict[str, float]  # layers whose output is added to the residual stream, with its factor


def trace(block: nn.Module, probe: Batch) -> Dataflow:
    modules = {path: module for path, module in block.named_modules() if list(module.parameters(recurse=False))}
    calls: dict[str, list[tuple[Tensor, Tensor, Tensor]]] = defaultdict(list)

    def keep(path: str, arguments: list[Tensor], output: Tensor) -> None:
        if arguments and isinstance(arguments[0], Tensor) and isinstance(output := first(output), Tensor):
            calls[path].append((arguments[0], output, output.clone()))  # kept alive, so that no address is used again

    with hooked(modules, after=keep):
        result = probe.run(block)
    tokens = (probe.by_token() if result.ndim == 4 else result).shape[:-1].numel()
    once = {path: found[0] for path, found in calls.items() if len(found) == 1}
    layers = [
        path
        for path, (inputs, _, _) in once.items()
        if list(own_sites(modules[path])) and inputs.shape[:-1].numel() == tokens and not _is_routed(block, path)
    ]
    readers = defaultdict(list)
    for path in layers:
        readers[_identity(once[path][0])].append(path)
    sources = {
        stage[0]: [path for path, (_, output, _) in once.items() if _identity(output) == key and path not in layers]
        for key, stage in readers.items()
    }
    outputs = {path: once[path][2] for path in layers if once[path][2].shape[-1] == result.shape[-1]}
    return Dataflow(list(readers.values()), sources, _residual_writers(outputs, probe.states.to(result.device), result))


def _identity(tensor: Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), tensor.numel()


def _is_routed(block: nn.Module, path: str) -> bool:
    """Whether a layer is in an expert module, which may get all of the probe's tokens but not all of a batch's."""
    parts = path.split(".")
    above = (block.get_submodule(".".join(parts[:depth])) for depth in range(1, len(parts)))
    return any(isinstance(module, nn.ModuleList | nn.ModuleDict) for module in above)


def _residual_writers(outputs: dict[str, Tensor], states: Tensor, result: Tensor) -> dict[str, float]:
    """The layers whose outputs sum to the block's residual update, with their factors. A post-norm leaves none."""
    outputs = {path: output for path, output in outputs.items() if output.numel() == result.numel()}
    if not outputs or states.shape != result.shape:
        return {}
    terms = torch.stack([output.flatten() for output in outputs.values()], 1).numpy(force=True).astype(np.float64)
    added = (result - states).reshape(-1, 1).numpy(force=True).astype(np.float64)
    if not (np.isfinite(terms).all() and np.isfinite(added).all()):
        return {}
    factors = np.linalg.lstsq(terms, added, rcond=None)[0]
    if np.linalg.norm(terms @ factors - added) > 1e-3 * np.linalg.norm(added):
        return {}
    return {
        path: factor for path, factor in zip(outputs, factors.flatten().tolist(), strict=True) if abs(factor) > 1e-2
    }
