"""The compressed-tensors reader. Each entry of the config's `config_groups` gives its targets a scheme."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from aoquant.core.elements import ELEMENTS, ElementName
from aoquant.core.scheme import Scheme
from aoquant.core.weight import Weight
from aoquant.formats import bits, groups, known_keys, module_names, nvfp4
from aoquant.formats.base import Format
from aoquant.formats.module_tensors import FLOATS, FormatError, ModuleTensors
from aoquant.formats.mxfp4 import MXFP4
from aoquant.formats.quant_config import Settings
from aoquant.formats.regexes import Patterns

_READ: tuple[ElementName, ...] = ("int4", "int8", "fp8", "fp4")
_ELEMENTS = {("int" if ELEMENTS[name].is_integer else "float", ELEMENTS[name].bits): name for name in _READ}
_PACKED = ("pack_quantized", "mxfp4_pack_quantized", "nvfp4_pack_quantized")
_PLAIN = ("int_quantized", "float_quantized", "naive_quantized", "mxfp8_quantized")


@dataclass(frozen=True)
class _ConfigGroup:
    name: str
    targets: tuple[str, ...]
    scheme: Scheme
    packed: bool
    block_rows: int | None  # output channels that share a scale; None is per tensor
    act_order: bool
    dropped: str | None  # activation quantization that is not carried out

    def rank(self, module: str, by_pattern: bool) -> int:
        """The rank of the group's match with a module: 0 by name, 1 by regex, 2 perhaps by class, 3 for none."""
        if module in self.targets:
            return 0
        if by_pattern:
            return 1
        return 2 if any(re.fullmatch(r"[A-Z]\w*", target) for target in self.targets) else 3


class CompressedTensors(Format):
    method = "compressed-tensors"
    suffixes = frozenset(
        {
            "weight",
            "weight_packed",
            "weight_scale",
            "weight_zero_point",
            "weight_shape",
            "weight_g_idx",
            "weight_global_scale",
        }
    )
    harmless = known_keys.COMPRESSED_TENSORS
    stacks_follow_model = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        sparsity = Settings({f"{settings.where}, sparsity_config": settings.mapping("sparsity_config")})
        if (sparse := sparsity.word("format", default="dense")) != "dense":
            raise settings.error(f"the sparse layout {sparse!r} of its sparsity_config is not read")
        if any(settings.mapping("transform_config").values()):
            raise settings.error("a checkpoint with a transform_config is not read: it changes what the layers compute")
        if settings.raw("moe_sparsity_config"):
            raise settings.error("a checkpoint with a moe_sparsity_config is not read: its experts are renumbered")
        if nested := settings.mapping("quantization_config"):  # the first releases
            settings = settings.part("quantization_config", nested, {**known_keys.COMMON, **self.harmless})
            settings.raw("kv_cache_scheme")  # the report names its scales, where the checkpoint has any
        self.groups = []
        for name, values in settings.mapping("config_groups").items():
            own = settings.part(name, values, dict.fromkeys(("targets", "format"), known_keys.ANY))
            if own.mapping("output_activations"):
                self._note("the checkpoint's output activation quantization is not used")
            if "weights" in own:
                self.groups.append(_parse_group(name, own, own.word("format") or settings.word("format")))
            elif own.mapping("input_activations"):
                self._note(f"the activation quantization of the checkpoint's {name} is not used")
        self.expects_tensors = bool(self.groups)
        self._regexes = [(group, each[3:]) for group in self.groups for each in group.targets if each.startswith("re:")]
        self._targets = Patterns([pattern for _, pattern in self._regexes], settings)

    def split(self, key: str) -> tuple[str, str]:
        if not (stacked := module_names.split_stacked(key)):
            return super().split(key)
        module, suffix = stacked
        return module, f"weight_{suffix}" if f"weight_{suffix}" in self.suffixes else suffix

    def can_cut_at(self, module: str, row: int) -> bool:
        def unit(group: _ConfigGroup) -> int:
            shares_words = group.packed and not group.scheme.symmetric
            return (group.block_rows or 1) * (32 // group.scheme.bits if shares_words else 1)

        return all(row % unit(group) == 0 for group in self._candidates(module))

    def _candidates(self, module: str) -> list[_ConfigGroup]:
        """The best-matching groups. The tensors break a tie, since classes and in-memory names are unknown here."""
        if not self.groups:
            raise FormatError(f"{module} is quantized, but the config's config_groups quantize no weights")
        matched = {self._regexes[index][0].name for index in self._targets.matching(module)}
        ranks = [group.rank(module, group.name in matched) for group in self.groups]
        return [group for group, rank in zip(self.groups, ranks, strict=True) if rank == min(ranks)]

    def _shape(self, stored: ModuleTensors) -> Sequence[int]:
        if "weight_packed" not in stored:
            return stored.peek("weight").shape
        packed = stored.peek("weight_packed", 2)
        if packed.dtype == torch.uint8:
            return *packed.shape[:-1], packed.shape[-1] * 2
        return *packed.shape[:-1], int(stored.peek("weight_shape", 1).flatten()[-1])

    def _read(self, stored: ModuleTensors, shape: tuple[int, ...]) -> Weight:
        # Stacked gate and up are packed apart and then joined, so each has its own partial words, blocks and scale.
        fused = len(shape) == 3 and stored.module.endswith("gate_up_proj") and shape[1] % 2 == 0
        if fused and "weight_shape" in stored:
            fused = stored.peek("weight_shape").shape[1:] == (4,)
        if not (fused and (halves := stored.halves(axis=1))):
            return self._read_part(stored, shape)
        gate, up = (self._read_part(half, (shape[0], shape[1] // 2, shape[2])) for half in halves)
        halves[0].check_all_taken()
        try:
            return Weight.join([gate, up])
        except ValueError:
            raise stored.error("weight_g_idx", "gives gate and up different orders, which is not read") from None

    def _read_part(self, stored: ModuleTensors, shape: tuple[int, ...]) -> Weight:
        errors = []
        for group in self._candidates(stored.module):
            try:
                weight = _read_module(stored, shape, group)
            except FormatError as error:
                errors.append(error)
                continue
            if group.dropped:
                self._note_weight_only(group.dropped)
            return weight
        raise errors[0]


def _parse_group(name: str, settings: Settings, layout: str) -> _ConfigGroup:
    weights = settings.part("weights", settings.mapping("weights"), known_keys.WEIGHTS)
    kind, num_bits = weights.word("type", default="int"), weights.integer("num_bits", default=8)
    if layout == "dense":
        raise settings.error("the format is 'dense': the weights were saved as floats. Save the model compressed.")
    if layout not in (*_PACKED, *_PLAIN):
        known = ", ".join(name.replace("_", "-") for name in (*_PACKED, *_PLAIN))
        raise settings.error(f"the format {layout.replace('_', '-')!r} is not read. The formats are {known}.")
    if (kind, num_bits) not in _ELEMENTS:
        raise weights.error(f"{kind} weights of {num_bits} bits are not read, only int4, int8, fp8, MXFP4 and NVFP4")

    block = weights.block("block_structure")
    size = weights.group_size(default=None)
    strategy = weights.word("strategy") or ("group" if size else "channel" if "group_size" in weights else "tensor")
    element = _ELEMENTS[kind, num_bits]
    if element == "fp4" and strategy == "tensor_group":
        element, strategy = "nvfp4", "group"
    block_shapes = {"tensor": (None, None), "channel": (1, None), "group": size and (1, size), "block": block}
    if not (block_shape := block_shapes.get(strategy)):
        raise weights.error(
            f"the strategy {strategy!r} is not read. The strategies are tensor, channel, "
            "group (with a group_size), block (with a block_structure) and, for NVFP4, tensor_group."
        )
    scheme = Scheme(element, block_shape[1], weights.flag("symmetric", default=True))
    packed = layout in _PACKED
    if kind == "float" and not (scheme in (MXFP4, nvfp4.NVFP4) if packed else num_bits == 8 and scheme.symmetric):
        raise weights.error(f"{scheme} weights in the format {layout.replace('_', '-')!r} are not read")
    scheme, dropped = _with_activations(scheme, strategy, settings)

    listed = settings.raw("targets") or []
    targets = tuple(map(str, listed if isinstance(listed, list | tuple) else [listed]))
    act_order = str(weights.raw("actorder")).lower() in ("group", "dynamic", "true")
    return _ConfigGroup(name, targets, scheme, packed, block_shape[0], act_order, dropped)


def _with_activations(scheme: Scheme, strategy: str, settings: Settings) -> tuple[Scheme, str | None]:
    """The W8A8 (`dq`) scheme if it matches the config exactly, or else the weight-only one and what it omits."""
    if not (values := settings.mapping("input_activations")):
        return scheme, None
    inputs = settings.part("input_activations", values, known_keys.ACTIVATIONS)
    element = _ELEMENTS.get((inputs.word("type", default="int"), inputs.integer("num_bits", default=8)))
    dynamic = str(inputs.raw("dynamic")).lower() in ("true", "1")
    symmetric = inputs.flag("symmetric", default=True)
    scope = inputs.word("strategy", default="tensor")
    if dynamic and symmetric and scheme.symmetric and not scheme.group_size and element == scheme.element:
        if element == "fp8" and scope == strategy == "tensor":
            return replace(scheme, activation="fp8", per_tensor=True), None
        if element in ("int8", "fp8") and scope == "token":
            return replace(scheme, activation="fp8" if element == "fp8" else "int8"), None
    words = ["dynamic" if dynamic else "static", "" if symmetric else "asymmetric", f"per-{scope}", element]
    return scheme, " ".join(filter(None, words))


def _read_module(stored: ModuleTensors, shape: tuple[int, ...], group: _ConfigGroup) -> Weight:
    *experts, n, k = shape
    scheme = group.scheme
    layout = f"the config's {group.name}, for {groups.describe(shape, scheme.bits, scheme.group_size)},"
    _check_shape(stored, shape, layout)
    if scheme == nvfp4.NVFP4:
        return nvfp4.read(stored, shape, ("weight_packed", "weight_scale", "weight_global_scale"), divides=True)
    codes = _read_codes(stored, shape, group, layout)
    block_rows = group.block_rows or n
    grid = (*experts, groups.count(n, block_rows), groups.count(k, scheme.group_size))
    expected = grid
    if not scheme.group_size:
        expected = groups.channelwise_shape(stored.peek("weight_scale"), shape, group.block_rows is None)
    if scheme.is_integer:
        scales = stored.take("weight_scale", expected, FLOATS, layout)
    else:
        scales = groups.read_scales(stored, "weight_scale", expected, layout)

    zeros = None
    if "weight_zero_point" in stored or not scheme.symmetric:
        zeros = _read_zeros(stored, expected, grid, scheme, layout)
    if zeros is not None:
        zeros = groups.repeat_rows(zeros, block_rows, n)
    weight = Weight(scheme, codes, groups.repeat_rows(scales.reshape(grid), block_rows, n), zeros)

    if "weight_g_idx" not in stored and not (group.act_order and scheme.group_size):
        return weight
    if (stored.peek("weight_g_idx") == -1).all():  # never filled in, which means no act-order
        stored.take("weight_g_idx", (*experts, k), (torch.int32, torch.int64), layout)
        return weight
    return groups.apply_g_idx(stored, "weight_g_idx", weight)


def _check_shape(stored: ModuleTensors, shape: tuple[int, ...], layout: str) -> None:
    if "weight_shape" in stored:
        stored_shape = stored.peek("weight_shape", 1)
        stored.take("weight_shape", stored_shape.shape, (torch.int64, torch.int32), layout)
        if not stored_shape.numel() or any(
            tuple(row) not in (shape, shape[-2:]) for row in stored_shape.reshape(-1, stored_shape.shape[-1]).tolist()
        ):
            raise stored.error("weight_shape", f"says {stored_shape.tolist()!s:.60}, but the model needs {list(shape)}")


def _read_codes(stored: ModuleTensors, shape: tuple[int, ...], group: _ConfigGroup, layout: str) -> Tensor:
    scheme, k = group.scheme, shape[-1]
    if scheme.element == "fp4":
        return bits.unpack(stored.take("weight_packed", (*shape[:-1], -(-k // 2)), (torch.uint8,), layout), 4, k)
    if group.packed:
        words = stored.take("weight_packed", (*shape[:-1], bits.words_for(k, scheme.bits)), (torch.int32,), layout)
        return bits.unpack(words, scheme.bits, k)
    if scheme.element == "fp8":
        return stored.take("weight", shape, (torch.float8_e4m3fn,), layout).view(torch.uint8)
    return groups.unsigned(stored, "weight", stored.take("weight", shape, (torch.int8,), layout), scheme.bits)


def _read_zeros(
    stored: ModuleTensors, shape: tuple[int, ...], grid: tuple[int, ...], scheme: Scheme, layout: str
) -> Tensor | None:
    """Zero points in the shape `grid`. A symmetric weight may store them too, if they are neutral."""
    suffix = "weight_zero_point"
    found = stored.peek(suffix)
    if not scheme.is_integer:
        is_neutral = not stored.take(suffix, shape, (found.dtype,), layout).float().any()
    else:
        if found.dtype == torch.int32:
            words = stored.take(
                suffix, (*grid[:-2], bits.words_for(grid[-2], scheme.bits), grid[-1]), (torch.int32,), layout
            )
            zeros = bits.unpack(words.mT, scheme.bits, grid[-2]).mT.contiguous()
        else:
            zeros = groups.unsigned(
                stored, suffix, stored.take(suffix, shape, (torch.int8,), layout).view(grid), scheme.bits
            )
        if not scheme.symmetric:
            return zeros
        is_neutral = bool((zeros == scheme.element_type.midpoint).all())
    if not is_neutral:
        raise stored.error(suffix, "holds zero points, but the config says that the weights are symmetric")
    return None
