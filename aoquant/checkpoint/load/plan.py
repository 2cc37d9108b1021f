"""The load plan: each parameter's scheme, shard and source tensors."""

from __future__ import annotations

import math
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from aoquant.checkpoint.load.key_map import KeyMap
from aoquant.checkpoint.load.rank_slices import ShardReader
from aoquant.checkpoint.load.sources import Block, Device, check_finite
from aoquant.core import lossless
from aoquant.core.rounding import round_to_nearest
from aoquant.core.scheme import Scheme
from aoquant.core.spec import Spec
from aoquant.core.weight import Weight
from aoquant.hub.model_config import clear_tie_flag
from aoquant.hub.tensor_files import CheckpointError
from aoquant.models.state import record_notes, record_skip
from aoquant.models.structure import sites
from aoquant.nn import layer
from aoquant.nn.tensor import QuantTensor
from aoquant.parallel.cuts import Cut, HeadsCut, Orders
from aoquant.quantize.apply import warn_of_gaps
from aoquant.quantize.checks import scale_dtype
from aoquant.quantize.selection import Choice, Patterns, require_some, select
from aoquant.utils.compat.torch import non_persistent_buffers
from aoquant.utils.compat.transformers import ACCELERATE_HOOK, IS_INITIALIZED
from aoquant.utils.heap import Heap
from aoquant.utils.progress import progress
from aoquant.utils.wording import some


class LoadPlan:
    """How to fill a model on the meta device. A parameter is quantized if the checkpoint or the caller says so."""

    def __init__(
        self, key_map: KeyMap, schemes: Mapping[str, Scheme | None], exclude: Patterns = None, include: Patterns = None
    ) -> None:
        self.key_map, self.model, self.sources = key_map, key_map.model, dict(key_map.sources)
        self.sites = {site.name: site for site in sites(self.model)}
        self.schemes: dict[str, Scheme] = {}
        self.cuts: dict[str, Cut] = {}  # where this process is one rank, and keeps only its shards
        self._reordered: dict[str, list[Weight | None]] = {}
        self._preloaded: dict[str, Tensor] | None = None  # shards that were read ahead of transformers' order
        self._filled: set[str] = set()
        self._requantized: set[Scheme] = set()  # the checkpoint's schemes that were rounded again
        self._heap = Heap()
        if any(schemes.values()):
            self._choose(schemes, exclude, include)
        self.quantized = {name for name, source in self.sources.items() if source.quantized} | self.schemes.keys()
        for name in sorted(self.quantized):
            if reason := self.sites[name].unsupported_reason if name in self.sites else "it is not a layer's weight":
                self._leave_float(name, reason)
        for name in (self.sites.keys() & self.sources.keys()) - self.quantized if key_map.format else ():
            site = self.sites[name]
            if not (site.skip_reason or site.unsupported_reason or any(schemes.values())):
                record_skip(site.module, site.parameter, "the checkpoint has it in float")
        self._resolve_ties()

    def _choose(self, schemes: Mapping[str, Scheme | None], exclude: Patterns, include: Patterns) -> None:
        # transformers ties weights only after loading, but the choice must see which ones are shared.
        ties = self.model.all_tied_weights_keys
        untied = {name: self.model.get_parameter_or_buffer(name) for name in ties}
        for name, source in ties.items():
            _assign(self.model, name, self.model.get_parameter_or_buffer(source))
        choices: list[Choice[Any]] = select(self.model, schemes, exclude=exclude, include=include)
        for name, tensor in untied.items():
            _assign(self.model, name, tensor)
        require_some(choices)
        warn_of_gaps(choices)
        for choice in choices:
            site = choice.site
            if choice.scheme is not None:
                self.schemes[site.name] = choice.scheme
            elif choice.reason != (site.skip_reason or site.unsupported_reason):
                record_skip(site.module, site.parameter, choice.reason)

    def _resolve_ties(self) -> None:
        """Untie a quantized lm_head from an embedding that stays float, and keep ties whose two ends are alike."""
        ties = self.model.all_tied_weights_keys
        for pair in list(ties.items()):
            present = [name for name in pair if name in self.sources]
            if not present or self.quantized.isdisjoint(pair):
                continue
            alike = self.sources[present[0]].quantized or self.quantized.issuperset(pair)
            if (
                len(present) == 1
                and alike
                and self.sites[pair[0]].unsupported_reason is self.sites[pair[1]].unsupported_reason is None
            ):
                self.quantized -= {*pair} - {*present}  # they go on sharing one tensor
                continue
            for name in pair:
                self.sources.setdefault(name, self.sources[present[0]])
            untie(self.model, pair[0])
        self.quantized &= self.sources.keys()

    def _leave_float(self, name: str, reason: str) -> None:
        self.quantized.discard(name)
        if site := self.sites.get(name):
            record_skip(site.module, site.parameter, f"dequantized on loading: {reason}")

    def size(self, name: str) -> float | None:
        """About how many bytes a quantized parameter will take, or None for a float one."""
        if name not in self.quantized:
            return None
        source = self.sources[name]
        stored = sum(source.files.entries[key].nbytes for key in source.keys)
        if name not in self.schemes:
            return stored
        *rows, columns = source.target.matrix_shape
        scheme = self.schemes[name]
        groups = -(-columns // (scheme.group_size or columns))
        rounded = math.prod(rows) * (columns * scheme.bits / 8 + groups * (1 if scheme.has_tensor_scale else 4))
        return min(stored, rounded) if source.quantized else rounded

    def weights(self, name: str, device: Device, spec: Spec | None = None) -> Iterator[Weight]:
        """A quantized parameter's matrix, or each expert's, or a rank's shards, converted to `spec` if it is given."""
        if name in self.cuts:
            found = self._shard_reader(name, device).weights(self.schemes.get(name), self._requantized.add)
        else:
            found = self._unsharded_weights(name, device)
        for weight in found:
            if weight.codes.is_cpu:
                self._heap.worked_on(weight.codes.numel())
            yield weight if spec is None else lossless.widen(weight, spec)
            del weight

    def _unsharded_weights(self, name: str, device: Device) -> Iterator[Weight]:
        for blocks in self.sources[name].matrices(device):
            weight = self._weight(name, blocks)
            blocks.clear()
            yield weight
            del weight

    def _weight(self, name: str, blocks: list[Block]) -> Weight:
        source, scheme = self.sources[name], self.schemes.get(name)
        for index, block in enumerate(blocks):
            if lossless.is_requantized(block, scheme):
                self._requantized.add(block.scheme)
                blocks[index] = block.dequantize(source.target.dtype)
        floats = [block for block in blocks if isinstance(block, Tensor)]
        if len(floats) == len(blocks) and scheme is not None:
            matrix = floats[0] if len(floats) == 1 else torch.cat(floats)
            check_finite(matrix, name)
            return round_to_nearest(matrix, scheme)
        packed = [block for block in blocks if isinstance(block, Weight)]
        if len(packed) < len(blocks):
            raise lossless.Unfit(lossless.SOME_FLOAT)
        return lossless.as_asked(lossless.join(packed), scheme, name)

    def spec(self, name: str, device: Device) -> Spec | None:
        """The spec that a parameter's matrices share, or None if it is float. Packed tensors are read to find it."""
        if name not in self.quantized:
            return None
        source = self.sources[name]
        if not source.quantized:
            *_, out_features, in_features = source.target.matrix_shape
            return Spec(self.schemes[name], out_features, in_features, scale_dtype(self.schemes[name]))
        try:
            return lossless.common(map(Spec.of, self.weights(name, device)))
        except lossless.Unfit as reason:
            warnings.warn(f"{name} is dequantized, and takes the memory of a float layer: {reason}.", stacklevel=2)
            self._leave_float(name, str(reason))
            return None

    def load(self, name: str, device: torch.device, kernel: str | None) -> Tensor:
        """Read a parameter. A quantized or sharded one is also installed in its module."""
        target = self.sources[name].target
        self._filled.add(name)
        if device.type == "meta":
            return torch.empty(target.shape, dtype=target.dtype, device=device)
        if self._preloaded is None:
            # Packing takes several times a shard's size, so the largest go first, while a rank's memory is empty.
            names = sorted(self.quantized & self.cuts.keys(), key=lambda name: (-self._shard_numel(name), name))
            bar = progress("Loading slices", len(names), items=names) if names else ()
            self._preloaded = {name: self._load(name, device, kernel) for name in bar}
        return self._preloaded.pop(name) if name in self._preloaded else self._load(name, device, kernel)

    def _shard_numel(self, name: str) -> float:
        shape = self.sources[name].target.shape
        return math.prod(shape) * self.cuts[name].kept(shape)

    def _load(self, name: str, device: torch.device, kernel: str | None) -> Tensor:
        source, target = self.sources[name], self.sources[name].target
        self._heap.worked_on(math.prod(target.shape))
        if name in self.quantized:
            try:
                return self._install(name, _with_same_spec(self.weights(name, device)), device, kernel)
            except lossless.Unfit:
                pass  # leaving the block frees what was packed so far
            if spec := self.spec(name, device):
                return self._install(name, self.weights(name, device, spec), device, kernel)
        if name not in self.cuts:
            return source.floats(device)
        if len(target.shape) == 1 or name.endswith("bias"):
            values = self.cuts[name].floats(source.floats(device), self._orders(self.cuts[name], device))
        else:
            values = self._shard_reader(name, device).floats()
        part = nn.Parameter(values, requires_grad=False)
        _assign(self.model, name, part)  # transformers refuses a tensor of another shape than the one that it finds
        return part

    def _shard_reader(self, name: str, device: Device) -> ShardReader:
        cut = self.cuts[name]
        if isinstance(cut, HeadsCut) and (row := self._first_rows(name, None, device)[0]):
            cut = self.cuts[name] = cut.settled(name, row)
        return ShardReader(self.sources[name], cut, self._orders(cut, device), device)

    def _orders(self, cut: Cut, device: Device) -> Orders:
        """The act-order permutations that a shard follows. They may be needed before their own weight is loaded."""
        rows = self._first_rows(cut.follows, cut.experts, device) if cut.follows else []
        return [None if row is None else row.order for row in rows]

    def _first_rows(self, name: str, experts: range | None, device: Device) -> list[Weight | None]:
        """One row of the matrix, or of each expert up to the last of `experts`, if it is wanted and in act-order."""
        if name not in self._reordered:
            source, wanted = self.sources[name], experts or range(1)
            found = self._reordered[name] = [None] * wanted.stop
            region, columns = source.regions(device), range(source.target.matrix_shape[-1])
            for expert in wanted if any(key.endswith("g_idx") for key in source.keys) else ():
                *_, block = next(region(expert, range(1), columns))
                if isinstance(block, Weight) and block.order is not None:
                    found[expert] = block.rows(slice(1)).map(lambda tensor: tensor.to("cpu", copy=True))
        return self._reordered[name]

    def _install(self, name: str, weights: Iterator[Weight], device: Device, kernel: str | None) -> Tensor:
        site, target = self.sites[name], self.sources[name].target
        options: dict[str, Any] = {"transposed": site.transposed, "kernel": kernel}
        if len(target.shape) == 3:
            count = len(self.cuts[name].experts or ()) if name in self.cuts else target.shape[0]
            tensor = QuantTensor.from_experts(weights, count, target.dtype, **options)
        else:
            [weight] = weights
            tensor = QuantTensor.from_weight(weight, target.dtype, **options)
        layer.install(site.module, site.parameter, tensor)
        record_skip(site.module, site.parameter, None)
        # Some models' initializers touch a weight even if it is marked as loaded. They also fill the buffers that no
        # checkpoint holds, such as the scale of Gemma's embedding.
        setattr(site.module, IS_INITIALIZED, not non_persistent_buffers(site.module))
        return site.tensor

    def finish(self) -> None:
        """Check the parameters and record the notes, once transformers has tied the weights."""
        self._check_filled()
        for name in self.model.all_tied_weights_keys.keys() & self.sites.keys():
            if isinstance((site := self.sites[name]).tensor, QuantTensor):
                layer.install(site.module, site.parameter, site.tensor)
        record_notes(self.model, self.notes())

    def _check_filled(self) -> None:
        """Check that each parameter was read, is tied to one that was, or is declared optional by its class."""
        ties, tensor = self.model.all_tied_weights_keys, self.model.get_parameter_or_buffer
        read = defaultdict(list)
        for name in self._filled:
            read[ties.get(name, name)].append(name)

        def is_tied(name: str) -> bool:
            # An offloaded layer has a meta tensor of its own, and so has every layer of a model that is loaded on meta.
            own, offloaded = tensor(name), hasattr(self.model.get_submodule(name.rpartition(".")[0]), ACCELERATE_HOOK)
            others = map(tensor, read[ties.get(name, name)])
            return any(own is other or (own.is_meta and (offloaded or other.is_meta)) for other in others)

        if empty := [name for name in self.key_map.required if name not in self._filled and not is_tied(name)]:
            raise CheckpointError(
                f"nothing has filled {some(empty)}, which would hold random values. If other code has replaced "
                "transformers' tie_weights or its loader, load the model in a process without that code."
            )

    def notes(self) -> list[str]:
        format, notes = self.key_map.format, list(self.key_map.notes)
        if schemes := " and ".join(sorted(map(str, self._requantized))):
            notes.append(f"the checkpoint's {schemes} weights were requantized to 4 bits, so they have both errors")
        return list(dict.fromkeys([*(format.notes if format else ()), *notes]))


def untie(model: Any, name: str) -> None:
    """Stop transformers from tying a parameter to its source, now or on a later `tie_weights`."""
    del model.all_tied_weights_keys[name]
    clear_tie_flag(model.config, model.all_tied_weights_keys)


def _assign(model: nn.Module, name: str, tensor: Tensor) -> None:
    path, _, parameter = name.rpartition(".")
    setattr(model.get_submodule(path), parameter, tensor)


def _with_same_spec(weights: Iterator[Weight]) -> Iterator[Weight]:
    first = None
    for weight in weights:
        first = first or Spec.of(weight)
        if Spec.of(weight) != first:
            raise lossless.Unfit
        yield weight
