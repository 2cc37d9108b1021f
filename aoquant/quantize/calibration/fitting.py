"""Calibrating the working copy of one block: gather its layers' inputs, fold scales, and round."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from aoquant.core.scheme import Scheme
from aoquant.core.weight import Weight
from aoquant.models.structure import ROUTER, Site, float_class, own_sites
from aoquant.nn.moe import follows_convention
from aoquant.quantize.calibration import awq, dataflow, experts, folding
from aoquant.quantize.calibration.blocks import Batch, Enough, first, watching
from aoquant.quantize.calibration.correction import Comparison
from aoquant.quantize.calibration.methods import Moments, choose_scales, round_stack

_HUGE = 4  # times the median size of a token's state


class Fitting:
    """One block's calibration. Layers and parameters go by their paths inside the block."""

    def __init__(
        self, block: nn.Module, method: str, schemes: Mapping[str, Scheme], probe: Batch, batches: Sequence[Batch]
    ) -> None:
        self.block, self.method, self.schemes, self.probe, self.batches = block, method, schemes, probe, batches
        self.wiring = dataflow.trace(block, probe)
        self.weights: dict[str, list[Weight]] = {}  # one for each expert; a layer that saw no token is left out
        self.unseen: dict[str, list[int]] = {}  # experts that saw no token
        self.folded: set[str] = set()  # the parameters that scales were folded into
        self._stages = {stage[0]: stage for stage in self.wiring.stages if self._pending(stage)}
        staged = {path for stage in self.wiring.stages for path in stage}
        paths = dict.fromkeys(name.rpartition(".")[0] for name in schemes)
        self._others = {path: [path] for path in paths if path not in staged and self._matrices([path])}
        self._experts = [path for path in paths if follows_convention(float_class(block.get_submodule(path)))]
        self._moments: dict[str, Moments] = {}
        self._routings: dict[str, list[list[Tensor]]] = defaultdict(list)
        # From the float model, for each batch: a stage's inputs, or the residual stream after a layer that adds to it.
        self._targets: dict[str, list[Tensor]] = defaultdict(list)
        self._importances: list[Tensor] = []  # for the experts, of each batch's tokens as they leave the float block

    def run(self, cautions: Mapping[str, str | None], dtypes: Mapping[str, torch.dtype], floats: list[Batch]) -> None:
        """Calibrate. For "best", `floats` are the batches as they are in the float model, and move on one block."""
        if self.method == "best":
            self._follow_float_model(floats)
            self._fold(cautions, dtypes)
            self._moments.clear()
            for path, stage in self._stages.items():
                if self._matrices(stage):
                    self._round(stage, *self._compare(path, stage))
            self._gather(self._others)
        else:
            self._gather(self._stages | self._others)
            if self.method == "awq":
                self._fold(cautions, dtypes)
        for path, stage in (self._stages | self._others).items():
            if path in self._moments:
                self._round(stage, self._moments.pop(path))
        for path in self._experts:
            self._round_experts(path)

    def _modules(self, paths: Any) -> dict[str, nn.Module]:
        return {path: self.block.get_submodule(path) for path in paths}

    def _sites(self, paths: Sequence[str]) -> list[Site]:
        return [site for path, module in self._modules(paths).items() for site in own_sites(module, path)]

    def _pending(self, paths: Sequence[str]) -> list[Site]:
        return [site for site in self._sites(paths) if site.name in self.schemes]

    def _matrices(self, paths: Sequence[str]) -> list[Site]:
        return [site for site in self._pending(paths) if site.tensor.ndim == 2]

    def _factor(self, path: str) -> float | None:
        """How much of a stage's output goes into the residual stream, if it is one layer and is fitted to that."""
        return self.wiring.writers.get(path) if len(self._stages[path]) == 1 and self._matrices([path]) else None

    def _observe(self, path: str, inputs: Tensor, full: bool = True) -> None:
        if len(inputs := _rows(inputs)):
            known = self._moments.get(path)
            self._moments[path] = known.add(inputs) if known else Moments.of(inputs, full)

    def _gather(self, stages: Mapping[str, list[str]]) -> None:
        """One pass for the inputs of all these stages, and of the experts."""

        def keep(path: str, arguments: list[Tensor]) -> None:
            if path in stages:
                self._observe(path, arguments[0])
            if path in self._experts:
                home = self.probe.states.device
                self._routings[path].append([_rows(value).to(home, copy=True) for value in arguments[:3]])

        for batch in self.batches if stages or self._experts else ():
            with watching(self._modules([*stages, *self._experts]), before=keep):
                batch.run(self.block)

    def _follow_float_model(self, floats: list[Batch]) -> None:
        stream: list[Tensor] = []

        def keep(path: str, arguments: list[Tensor], output: Any) -> None:
            inputs = target = _rows(arguments[0])
            self._write(stream, path, output)
            if path in self._stages:
                if self._factor(path):
                    target = stream[0]
                    inputs = inputs * _importance(target)
                self._observe(path, inputs, full=False)
                self._targets[path].append(target.to(self.probe.states.device, copy=True))

        for index, batch in enumerate(floats):
            stream[:] = [_rows(batch.states)]
            with watching(self._modules([*self._stages, *self.wiring.writers]), after=keep):
                floats[index] = batch.after(self.block)
            if self._experts:
                self._importances.append(_importance(_rows(floats[index].states)))

    def _write(self, stream: list[Tensor], path: str, output: Any) -> None:
        if path in self.wiring.writers:
            added = _rows(first(output))
            stream[0] = stream[0].to(added).add(added, alpha=self.wiring.writers[path])

    def _compare(self, path: str, stage: list[str]) -> tuple[Moments, Tensor | None, float]:
        """A stage's inputs after all that is rounded so far, their product with what its outputs lack, and a ridge."""
        factor, stream, comparison = self._factor(path), list[Tensor](), Comparison()

        def finish(inputs: Tensor, gaps: Tensor) -> None:
            comparison.add(inputs, gaps, len(self.batches[index].states))
            raise Enough

        def before(other: str, arguments: list[Tensor]) -> None:
            if other == path and not factor:
                inputs = _rows(arguments[0])
                finish(inputs, self._targets[path][index].to(inputs) - inputs)

        def after(other: str, arguments: list[Tensor], output: Any) -> None:
            self._write(stream, other, output)
            if other == path and factor:
                target = self._targets[path][index].to(stream[0])
                importance = _importance(target)
                finish(_rows(arguments[0]) * importance, (target - stream[0]) * (importance / factor))

        for index in range(len(self.batches)):
            stream[:] = [_rows(self.batches[index].states)]
            with watching(self._modules([path, *self.wiring.writers]), before=before, after=after):
                self.batches[index].run(self.block)
        return comparison.finish(None if factor else torch.cat([_upright(site) for site in self._matrices(stage)]))

    def _fold(self, cautions: Mapping[str, str | None], dtypes: Mapping[str, torch.dtype]) -> None:
        previous: list[str] = []
        for stage in self.wiring.stages:
            path, layers, previous = stage[0], previous, stage
            readers = [site for site in self._sites(stage) if site.tensor.ndim == 2 or site.parameter != "down_proj"]
            chosen = [site for site in readers if site.name in self.schemes]
            # A layer that is to stay float, or is quantized already, stays as it is. Only a router must follow.
            if not chosen or not all(site in chosen or cautions.get(site.name) == ROUTER for site in readers):
                continue
            sources: dict[str, Site | None] = dict.fromkeys(self.wiring.sources[path])
            sources = sources or {site.name.rpartition(".")[0]: site for site in reversed(self._matrices(layers))}
            fold = folding.find(self.block, self.probe, readers, sources) if sources else None
            if fold is None or fold.source.name not in dtypes:
                continue
            rows = torch.cat([awq.sample(_upright(site).flatten(0, -2), 2048) for site in chosen])
            scales = choose_scales(self.method, rows, self.schemes[chosen[0].name], fold.channels, self._moments[path])
            scales = fold.storable(scales, dtypes[fold.source.name])
            for name, value in fold.parameters(scales).items():
                self.block.get_parameter(name).copy_(value)
                self.folded.add(name)
            columns = scales[fold.channels]
            self._moments[path].divide(columns)
            inputs = [found[0] for expert in stage for found in self._routings.get(expert, ())]
            for tensor in inputs + ([] if self._factor(path) else self._targets.get(path, [])):
                tensor /= columns.to(tensor.device)

    def _round(self, stage: list[str], seen: Moments, shortfall: Tensor | None = None, ridge: float = 1) -> None:
        """Layers that share their inputs and their scheme are solved as one matrix."""
        joined = defaultdict(list)
        for site in self._matrices(stage):
            scheme = self.schemes[site.name]
            joined[scheme, site.name if scheme.per_tensor else None].append(site)
        for (scheme, _), sites in joined.items():
            matrix, lacking = torch.cat([_upright(site) for site in sites]), None
            if shortfall is not None:
                lacking = (shortfall if self._factor(stage[0]) else matrix @ shortfall).unsqueeze(0)
            weight, start = round_stack(self.method, matrix.unsqueeze(0), scheme, [seen], lacking, ridge).expert(0), 0
            for site in sites:
                part = weight.rows(slice(start, start := start + len(_upright(site)))).map(Tensor.clone)
                _upright(site).copy_(part.dequantize())
                self.weights[site.name] = [part]

    def _round_experts(self, path: str) -> None:
        if not (found := self._routings.pop(path, None)):
            return
        inputs, ids, shares = (torch.cat(column) for column in zip(*found, strict=True))
        found.clear()
        leader = next((leader for leader, stage in self._stages.items() if path in stage), "")
        floats = torch.cat(self._targets.pop(leader)) if leader in self._targets else None
        schemes = {site.parameter: self.schemes[site.name] for site in self._pending([path])}
        routing = experts.Routing(inputs, ids, shares, floats, None if floats is None else torch.cat(self._importances))
        weights, unseen = experts.calibrate(self.block.get_submodule(path), self.method, schemes, routing)
        for name, stack in weights.items():
            self.weights[f"{path}.{name}"], self.unseen[f"{path}.{name}"] = stack, unseen


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


def _upright(site: Site) -> Tensor:
    """A view as `[..., N, K]`."""
    return site.tensor.mT if site.transposed else site.tensor


def _importance(stream: Tensor) -> Tensor:
    """Less for the few tokens with huge states, whose errors the next norm shrinks but which would rule any fit."""
    sizes = stream.norm(dim=1, keepdim=True).clamp(min=1e-30)
    return (_HUGE * sizes.median() / sizes).clamp(max=1)
