"""aoquant's own format, for models that no other holds, such as iq4wo-32 or a mixture with NF4.

A module's tensors are those of its `Weight`:

    weight             int32 [N, words]: the codes, low bits first. Its shape makes other loaders fail.
    weight_scales      [N, G] as they are, or e4m3 under a tensor scale
    weight_zeros, weight_order, weight_row_scales       where the weight has them
    weight_spec        JSON as uint8: the scheme's fields, and `in_features`
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import asdict

import torch
from torch import Tensor

from aoquant.core.elements import ELEMENTS
from aoquant.core.scheme import Scheme
from aoquant.core.weight import Weight
from aoquant.formats import bits, groups
from aoquant.formats.base import Format, Writer
from aoquant.formats.module_tensors import FLOATS, FormatError, ModuleTensors, json_tensor
from aoquant.formats.quant_config import Settings

_VERSION = 1
_OPTIONAL = ("zeros", "order", "row_scales")


class Native(Format):
    method = "aoquant-native"
    suffixes = frozenset({"weight", "weight_scales", "weight_spec", *(f"weight_{name}" for name in _OPTIONAL)})

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        if (version := settings.integer("version", default=_VERSION)) != _VERSION:
            raise settings.error(f"it has version {version} of the format, and this release reads {_VERSION}: upgrade")

    def _shape(self, stored: ModuleTensors) -> Sequence[int]:
        return len(stored.peek("weight", 2)), _spec(stored)[1]

    def _read(self, stored: ModuleTensors, shape: tuple[int, ...]) -> Weight:
        (scheme, k), rows = _spec(stored), shape[:-1]
        if k != shape[-1]:
            raise stored.error("weight_spec", f"says that there are {k} inputs, but the model needs {list(shape)}")
        layout, grid = (
            groups.describe(shape, scheme.bits, scheme.group_size),
            (*rows, groups.count(k, scheme.group_size)),
        )
        words = stored.take("weight", (*rows, bits.words_for(k, scheme.bits)), (torch.int32,), layout)
        zeros = order = row_scales = None
        if scheme.has_tensor_scale:
            scales = stored.take("weight_scales", grid, (torch.float8_e4m3fn,), layout).half()
            row_scales = stored.take("weight_row_scales", (*rows, 1), (torch.float32,), layout)
            if scales.signbit().any():
                raise stored.error("weight_scales", "holds negative e4m3 scales. The checkpoint is damaged.")
        else:
            scales = stored.take("weight_scales", grid, FLOATS, layout)
        if not scheme.symmetric:
            zeros = stored.take("weight_zeros", grid, (torch.uint8,), layout)
            if int(zeros.max()) > scheme.element_type.max_code:
                raise stored.error("weight_zeros", f"does not fit {scheme.bits} bits. The checkpoint is damaged.")
        if "weight_order" in stored:
            order = stored.take("weight_order", (*rows[:-1], k), (torch.int32,), layout)
            if (order.sort().values != torch.arange(k, device=order.device)).any():
                raise stored.error("weight_order", "is not a permutation of the inputs. The checkpoint is damaged.")
        return Weight(scheme, bits.unpack(words, scheme.bits, k), scales, zeros, order, row_scales)


def _spec(stored: ModuleTensors) -> tuple[Scheme, int]:
    fields = stored.take_json("weight_spec")
    try:
        in_features = fields.pop("in_features")
        scheme = Scheme(**fields)
        sizes = (in_features, 1 if scheme.group_size is None else scheme.group_size)
        known = scheme.element in ELEMENTS and scheme.activation in (None, "int8", "fp8")
        if (
            known
            and all(type(size) is int and 0 < size < 2**24 for size in sizes)
            and (scheme.symmetric or scheme.is_integer)
        ):
            return scheme, in_features
    except (KeyError, TypeError):
        pass
    raise FormatError(
        f"{stored.module}.weight_spec names no scheme of this release: it is damaged, or upgrade aoquant."
    )


class NativeWriter(Writer):
    name = "native"
    holds_tables = True
    scales_are_cast = False

    def _rejections(self) -> Iterator[str]:
        return iter(())

    def _config(self) -> dict[str, object]:
        return {"quant_method": Native.method, "version": _VERSION}

    def _write(self, module: str, weight: Weight) -> dict[str, Tensor]:
        self._note("only aoquant reads the native format")
        scheme = weight.scheme
        return {
            "weight": bits.pack(weight.codes, scheme.bits),
            "weight_scales": weight.scales.to(torch.float8_e4m3fn) if scheme.has_tensor_scale else weight.scales,
            "weight_spec": json_tensor(asdict(scheme) | {"in_features": weight.in_features}),
            **{f"weight_{name}": tensor for name in _OPTIONAL if (tensor := getattr(weight, name)) is not None},
        }
