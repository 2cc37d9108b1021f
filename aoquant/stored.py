"""The pickle format of a `QuantTensor` and of a quantized layer, and the old names of modules.

Users' files name this module's two `rebuild` functions and hold its records, so neither may change. A new kind of
record takes the next version number, and the old ones stay readable.

A version 1 record is a dict of plain values and CPU tensors:

    version      1
    scheme       element, group_size, symmetric, activation, per_tensor
    shape        [N, K] or [E, N, K], also where the parameter is transposed
    dtype, scale_dtype, reordered, transposed, is_parameter
    forced       the name of a kernel that the user asked for, or None
    place        one byte on the weight's device, which is how `map_location` reaches it
    matrices     for each expert, or for the one matrix: codes, scales, zeros and order as in `Weight`, but with 4-bit
                 codes two to a byte (the even column in the low half; an odd row ends in 0). Empty on the meta device.

Version 2 is written only for the elements that version 1 did not have. Its matrices may hold `row_scales` as well.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from aoquant.core.weight import Weight
    from aoquant.nn.tensor import QuantTensor

# Modules that pickles name and that have moved since, each with the module that has its classes now. A class that a
# user can pickle needs a row here when it moves.
MOVED = {
    "aoquant.scheme": "aoquant.core.scheme",  # Scheme
    "aoquant.weight": "aoquant.core.weight",  # Weight
    "aoquant.config": "aoquant.quantize.torchao_config",  # SchemeConfig
    "aoquant.report": "aoquant.quantize.report",  # Report, WeightReport
    "aoquant.evaluate": "aoquant.evaluation.quality",  # Evaluation
    "aoquant.comparison": "aoquant.evaluation.comparison",  # Comparison, Trial
    "aoquant.display.chart": "aoquant.utils.chart",  # Chart
    "aoquant.hf.activation": "aoquant.nn.scaled_activation",  # ScaledActivation
    "aoquant.hf.quantizer": "aoquant.checkpoint.load.hf_quantizer",  # AoQuantConfig
    # A pickle names a function by its module too, as in `functools.partial(apply_quant, config="int8wo")`.
    "aoquant.apply": "aoquant.quantize.apply",
    "aoquant.compare": "aoquant.evaluation.compare",
    "aoquant.decode.decoder": "aoquant.engine.decoder",
    "aoquant.hf.embed": "aoquant.embedding.embedder",
    "aoquant.hf.load": "aoquant.checkpoint.load.loader",
    "aoquant.hf.save": "aoquant.checkpoint.save.saver",
}

_VERSION = 2
_VERSION_1_ELEMENTS = ("int4", "int8", "fp8", "fp4")
_SCHEME_FIELDS = ("element", "group_size", "symmetric", "activation", "per_tensor")


def record(tensor: QuantTensor) -> dict[str, Any]:
    spec = tensor.spec
    # Fake tensors, which compiler caches pickle, name a real device and have no values either.
    has_values = tensor.codes.untyped_storage().device.type != "meta"
    return {
        "version": 1 if spec.scheme.element in _VERSION_1_ELEMENTS else _VERSION,
        "scheme": {name: getattr(spec.scheme, name) for name in _SCHEME_FIELDS},
        "shape": [*tensor.shape[:-2], spec.out_features, spec.in_features],
        "dtype": tensor.dtype,
        "scale_dtype": spec.scale_dtype,
        "reordered": spec.reordered,
        "transposed": tensor.transposed,
        "is_parameter": isinstance(tensor, nn.Parameter),
        "forced": tensor.forced,
        "place": torch.zeros(1, dtype=torch.uint8, device=tensor.device if has_values else "meta"),
        "matrices": [_pack(weight) for weight in tensor.matrices()] if has_values else [],
    }


def rebuild_tensor(record: dict[str, Any]) -> Tensor:
    # Imported late, so that making this function known to `torch.load` costs no more than importing torch.
    from aoquant.core.scheme import Scheme
    from aoquant.core.spec import Spec
    from aoquant.core.weight import TENSORS, Weight
    from aoquant.nn.tensor import QuantTensor
    from aoquant.utils import callbacks

    if record["version"] not in range(1, _VERSION + 1):
        raise ValueError(
            f"this quantized weight was saved in version {record['version']} of the format, and this release reads "
            f"up to version {_VERSION}: upgrade aoquant"
        )
    callbacks.model_quantized()
    *stack, out_features, in_features = record["shape"]
    scheme, device = Scheme(**record["scheme"]), record["place"].device
    spec = Spec(scheme, out_features, in_features, record["scale_dtype"], record["reordered"])

    def unpack(matrix: dict[str, Any]) -> Weight:
        codes, scales, zeros, order, row_scales = (
            None if matrix.get(name) is None else matrix[name].to(device) for name in TENSORS
        )
        assert codes is not None and scales is not None
        if scheme.bits == 4:
            codes = torch.stack([codes & 15, codes >> 4], -1).flatten(-2)[:, :in_features].contiguous()
        return Weight(scheme, codes, scales, zeros, order, row_scales)

    matrices = None if device.type == "meta" else map(unpack, record["matrices"])
    count = stack[0] if stack else None
    tensor = QuantTensor.placed(matrices, spec, count, record["transposed"], device, record["dtype"], record["forced"])
    return nn.Parameter(tensor, requires_grad=False) if record["is_parameter"] else tensor


def rebuild_layer(float_class: type[nn.Module]) -> nn.Module:
    from aoquant.nn.layer import quantized_class

    return object.__new__(quantized_class(float_class))


def _pack(weight: Weight) -> dict[str, Tensor | None]:
    codes = weight.codes
    if weight.scheme.bits == 4:
        padded = nn.functional.pad(codes, (0, weight.in_features % 2))
        codes = padded[:, 0::2] | padded[:, 1::2] << 4
    tensors = {"codes": codes, "scales": weight.scales, "zeros": weight.zeros, "order": weight.order}
    if weight.row_scales is not None:
        tensors["row_scales"] = weight.row_scales
    # `torch.save` keeps all of these until it ends, which a GPU may have no room for. A view would save its whole base.
    return {
        name: None if tensor is None else tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }


torch.serialization.add_safe_globals([rebuild_tensor])
