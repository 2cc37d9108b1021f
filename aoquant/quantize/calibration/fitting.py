"""Calibration of one block's working copy: collect its layers' input statistics, fold AWQ scales, and quantize."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn

from aoquant.core.scheme import Scheme
from aoquant.core.weight import Weight
from aoquant.models.structure import GATE, ROUTER, Site, float_class, own_sites
from aoquant.nn.moe import follows_convention
from aoquant.quantize.calibration import awq, dataflow, experts, folding, gradients
from aoquant.quantize.calibration.blocks import Batch, StopForward, first, hooked
from aoquant.quantize.calibration.correction import ErrorCorrection
from aoquant.quantize.calibration.methods import InputStats, choose_scales, quantize_stack
from aoquant.quantize.calibration.user_method import UserMethod, within

_MASSIVE = 4  # times the median norm of a token's hidden state


class BlockCalibrator:
    """One block's calibration. Layers and parameters are named by their paths inside the block."""

    def __init__(
        self,
        block: nn.Module,
        method: str | UserMethod,
        schemes: Mapping[str, Scheme],
        probe: Batch,
        batches: Sequence[Batch],
        output_gradients: Sequence[Tensor] = (),
    ) -> None:
        """`output_gradients` are those of the model's loss at this block's output, for the first batches."""
        self.block, self.method, self.schemes, self.probe, self.batches = block, method, schemes, probe, batches
        self.dataflow = dataflow.trace(block, probe)
        self.weights: dict[str, list[Weight]] = {}  # one for each expert; a layer that saw no token is left out
        self.unseen: dict[str, list[int]] = {}  # experts that saw no token
        self.folded: set[str] = set()  # the parameters that scales were folded into
        self._stages = {stage[0]: stage for stage in self.dataflow.stages if self._pending(stage)}
        staged = {path for stage in self.dataflow.stages for path in stage}
        paths = dict.fromkeys(name.rpartition(".")[0] for name in schemes)
        self._others = {path: [path] for path in paths if path not in staged and self._matrices([path])}
        self._experts = [path for path in paths if follows_convention(float_class(block.get_submodule(path)))]
        self._stats: dict[str, InputStats] = {}
        self._output_gradients = output_gradients
        self._gradients: dict[str, InputStats] = {}  # at the output of each layer that has a 4-bit matrix
        self._routings: dict[str, list[list[Tensor]]] = defaultdict(list)
        # From the float model, for each batch: a stage's inputs, or the residual stream after a layer that adds to it.
        self._targets: dict[str, list[Tensor]] = defaultdict(list)
        self._importances: list[Tensor] = []  # for the experts, of each batch's tokens as they leave the float block

    def run(self, skips: Mapping[str, str | None], dtypes: Mapping[str, torch.dtype], floats: list[Batch]) -> None:
        """Calibrate. For "best", `floats` are the float model's batches, which advance by one block."""
        if self.method == "best":
            self._record_float_targets(floats)
            self._fold_scales(skips, dtypes)
            self._stats.clear()
            self._gather_gradients()
            for path, stage in self._stages.items():
                if self._matrices(stage):
                    self._quantize(stage, *self._error_correction(path, stage))
            self._gather(self._others)
        else:
            self._gather(self._stages | self._others)
            if self.method == "awq":
                self._fold_scales(skips, dtypes)
        for path, stage in (self._stages | self._others).items():
            if path in self._stats:
                self._quantize(stage, self._stats.pop(path))
        for path in self._experts:
            self._quantize_experts(path)

    def _submodules(self, paths: Iterable[str]) -> dict[str, nn.Module]:
        return {path: self.block.get_submodule(path) for path in paths}

    def _sites(self, paths: Sequence[str]) -> list[Site]:
        return [site for path, module in self._submodules(paths).items() for site in own_sites(module, path)]

    def _pending(self, paths: Sequence[str]) -> list[Site]:
        return [site for site in self._sites(paths) if site.name in self.schemes]

    def _matrices(self, paths: Sequence[str]) -> list[Site]:
        return [site for site in self._pending(paths) if site.tensor.ndim == 2]

    def _residual_factor(self, path: str) -> float | None:
        """The factor on a stage's output in the residual stream, if it is one layer and is fitted to the residual."""
        alone = len(self._stages[path]) == 1 and self._matrices([path])
        return self.dataflow.residual_writers.get(path) if alone else None

    def _observe(self, path: str, inputs: Tensor, full: bool = True) -> None:
        if len(inputs := _tokens(inputs)):
            known = self._stats.get(path)
            self._stats[path] = known.add(inputs) if known else InputStats.of(inputs, full)

    def _gather(self, stages: Mapping[str, list[str]]) -> None:
        """Collect the inputs of these stages and of the experts, in one forward pass."""

        def keep(path: str, arguments: list[Tensor]) -> None:
            if path in stages:
                self._observe(path, arguments[0])
            if path in self._experts:
                device = self.probe.states.device
                self._routings[path].append([_tokens(value).to(device, copy=True) for value in arguments[:3]])

        for batch in self.batches if stages or self._experts else ():
            with hooked(self._submodules([*stages, *self._experts]), before=keep):
                batch.run(self.block)

    def _gather_gradients(self) -> None:
        paths = [path for stage in (self._stages | self._others).values() for path in stage]
        found = {site.name: site for site in self._matrices(paths) if gradients.is_worthwhile(self.schemes[site.name])}
        pairs = zip(self.batches, self._output_gradients, strict=False)
        self._gradients = gradients.at_layers(self.block, found, pairs) if found else {}

    def _record_float_targets(self, floats: list[Batch]) -> None:
        residual: list[Tensor] = []

        def keep(path: str, arguments: list[Tensor], output: object) -> None:
            inputs = target = _tokens(arguments[0])
            self._add_to_residual(residual, path, output)
            if path in self._stages:
                if self._residual_factor(path):
                    target = residual[0]
                    inputs = inputs * _importance(target)
                self._observe(path, inputs, full=False)
                self._targets[path].append(target.to(self.probe.states.device, copy=True))

        for index, batch in enumerate(floats):
            residual[:] = [_tokens(batch.states)]
            with hooked(self._submodules([*self._stages, *self.dataflow.residual_writers]), after=keep):
                floats[index] = batch.after(self.block)
            if self._experts:
                self._importances.append(_importance(_tokens(floats[index].by_token())))

    def _add_to_residual(self, residual: list[Tensor], path: str, output: object) -> None:
        if path in self.dataflow.residual_writers:
            added = _tokens(first(output))
            residual[0] = residual[0].to(added).add(added, alpha=self.dataflow.residual_writers[path])

    def _error_correction(self, path: str, stage: list[str]) -> tuple[InputStats, Tensor | None, float]:
        """A stage's input statistics with the earlier layers quantized, its cross term, and the ridge for the fit."""
        factor, residual, correction = self._residual_factor(path), list[Tensor](), ErrorCorrection()

        def finish(inputs: Tensor, errors: Tensor) -> None:
            correction.add(inputs, errors, len(self.batches[index].by_token()))
            raise StopForward

        def before(other: str, arguments: list[Tensor]) -> None:
            if other == path and not factor:
                inputs = _tokens(arguments[0])
                finish(inputs, self._targets[path][index].to(inputs) - inputs)

        def after(other: str, arguments: list[Tensor], output: object) -> None:
            self._add_to_residual(residual, other, output)
            if other == path and factor:
                target = self._targets[path][index].to(residual[0])
                importance = _importance(target)
                finish(_tokens(arguments[0]) * importance, (target - residual[0]) * (importance / factor))

        for index in range(len(self.batches)):
            residual[:] = [_tokens(self.batches[index].states)]
            with hooked(self._submodules([path, *self.dataflow.residual_writers]), before=before, after=after):
                self.batches[index].run(self.block)
        return correction.finish(None if factor else torch.cat([_out_by_in(site) for site in self._matrices(stage)]))

    def _fold_scales(self, skips: Mapping[str, str | None], dtypes: Mapping[str, torch.dtype]) -> None:
        assert isinstance(self.method, str)
        previous: list[str] = []
        for stage in self.dataflow.stages:
            path, layers, previous = stage[0], previous, stage
            readers = [site for site in self._sites(stage) if site.tensor.ndim == 2 or site.parameter != "down_proj"]
            chosen = [site for site in readers if site.name in self.schemes]
            # A layer that is to stay float, or is quantized already, stays as it is. Only gates are rescaled too.
            if not chosen or not all(site in chosen or skips.get(site.name) in (ROUTER, GATE) for site in readers):
                continue
            sources: dict[str, Site | None] = dict.fromkeys(self.dataflow.sources[path])
            sources = sources or {site.name.rpartition(".")[0]: site for site in reversed(self._matrices(layers))}
            fold = folding.find(self.block, self.probe, readers, sources) if sources else None
            if fold is None or fold.source.name not in dtypes:
                continue
            rows = torch.cat([awq.sample_rows(_out_by_in(site).flatten(0, -2), 2048) for site in chosen])
            scales = choose_scales(self.method, rows, self.schemes[chosen[0].name], fold.channels, self._stats[path])
            scales = fold.storable(scales, dtypes[fold.source.name])
            for name, value in fold.parameters(scales).items():
                self.block.get_parameter(name).copy_(value)
                self.folded.add(name)
            columns = scales[fold.channels]
            self._stats[path].divide(columns)
            inputs = [found[0] for expert in stage for found in self._routings.get(expert, ())]
            for tensor in inputs + ([] if self._residual_factor(path) else self._targets.get(path, [])):
                tensor /= columns.to(tensor.device)

    def _quantize(
        self, stage: list[str], stats: InputStats, cross_term: Tensor | None = None, ridge: float = 1
    ) -> None:
        """Quantize a stage. Layers that share their scheme and have no gradients are solved as one matrix."""
        if isinstance(self.method, UserMethod):
            for site in self._matrices(stage):
                weight = self.method.quantize(site.name, _out_by_in(site), self.schemes[site.name], stats)
                _out_by_in(site).copy_(weight.dequantize())
                self.weights[site.name] = [weight]
            return
        joined = defaultdict(list)
        for site in self._matrices(stage):
            scheme = self.schemes[site.name]
            joined[scheme, site.name if scheme.per_tensor or site.name in self._gradients else None].append(site)
        for (scheme, _), sites in joined.items():
            matrix, cross = torch.cat([_out_by_in(site) for site in sites]), None
            if cross_term is not None:
                cross = (cross_term if self._residual_factor(stage[0]) else matrix @ cross_term).unsqueeze(0)
            outputs = self._gradients.pop(sites[0].name, None)
            weight = quantize_stack(self.method, matrix.unsqueeze(0), scheme, [stats], cross, ridge, outputs).expert(0)
            start = 0
            for site in sites:
                part = weight.rows(slice(start, start := start + len(_out_by_in(site)))).map(Tensor.clone)
                _out_by_in(site).copy_(part.dequantize())
                self.weights[site.name] = [part]

    def _quantize_experts(self, path: str) -> None:
        if not (found := self._routings.pop(path, None)):
            return
        inputs, topk_ids, topk_weights = (torch.cat(column) for column in zip(*found, strict=True))
        found.clear()
        leader = next((leader for leader, stage in self._stages.items() if path in stage), "")
        floats = torch.cat(self._targets.pop(leader)) if leader in self._targets else None
        schemes = {site.parameter: self.schemes[site.name] for site in self._pending([path])}
        importance = None if floats is None else torch.cat(self._importances)
        routing = experts.Routing(inputs, topk_ids, topk_weights, floats, importance)
        weights, unseen = experts.calibrate(self.block.get_submodule(path), within(self.method, path), schemes, routing)
        for name, stack in weights.items():
            self.weights[f"{path}.{name}"], self.unseen[f"{path}.{name}"] = stack, unseen


def _tokens(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


def _out_by_in(site: Site) -> Tensor:
    """A view as `[..., N, K]`."""
    return site.tensor.mT if site.transposed else site.tensor


def _importance(residual: Tensor) -> Tensor:
    """Token weights below 1 for massive activations, whose errors the next norm shrinks but would dominate a fit."""
    sizes = residual.norm(dim=1, keepdim=True).clamp(min=1e-30)
    return (_MASSIVE * sizes.median() / sizes).clamp(max=1)
