"""Each format's own tool, to pack checkpoints that we read and to unpack those that we write.

    layout = LAYOUTS["awq-gemm"]
    weight = layout.weight(out_features, in_features)  # random, and as it should be read back
    tensors = layout.pack(weight)                      # by suffix
    layout.config                                      # the quantization_config

Widths that are multiples of 128 suit every layout. The tools are listed in packers.txt.
"""

import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import pytest
import torch

from aoquant.core.scheme import Scheme
from tests.weights import exact, random_weight

# Importing these packages runs whole quantization pipelines' imports. Their packers need none of that.
_HOLLOW = ("awq", "awq.modules.linear", "auto_gptq", "auto_gptq.nn_modules", "auto_round", "auto_round.utils")


def tool(name):
    """A module of one of the tools. Without it the test is skipped, but in CI it fails."""
    package = name.partition(".")[0]
    if importlib.util.find_spec(package) is None:
        if package == "auto_gptq" and sys.version_info >= (3, 12):
            pytest.skip("auto-gptq has no build for this Python")
        give_up = pytest.fail if os.environ.get("CI", "").lower() == "true" else pytest.skip
        give_up(f"needs {package}: pip install --no-deps -r tests/packers.txt")
    for hollow in _HOLLOW:
        if hollow not in sys.modules and f"{name}.".startswith(f"{hollow}."):
            sys.modules[hollow] = importlib.util.module_from_spec(importlib.util.find_spec(hollow))
    return importlib.import_module(name)


def _linear(weight):
    """The tools start from floats. Float32 holds a code times a float16 scale exactly."""
    linear = torch.nn.Linear(weight.in_features, weight.out_features, bias=False, device="meta")
    linear.weight = torch.nn.Parameter(exact(weight).float(), requires_grad=False)
    return linear


def g_idx(weight):
    groups = torch.arange(weight.in_features, dtype=torch.int32) // weight.group_size
    return groups if weight.order is None else groups[weight.order.argsort()]


def pack_awq(weight, version="gemm"):
    name = {"gemm": "GEMM", "gemv": "GEMV", "gemv_fast": "GEMVFast", "marlin": "Marlin"}[version]
    packer = getattr(tool(f"awq.modules.linear.{version}"), f"WQLinear_{name}")
    scales, zeros = weight.scales.float(), weight.zero_points().float()
    if version == "gemm":
        scales, zeros = scales.T, zeros.T
    zeros = None if version == "marlin" else zeros
    module = packer.from_linear(_linear(weight), 4, weight.group_size, scales=scales, zeros=zeros)
    return {suffix: tensor.contiguous() for suffix, tensor in module.state_dict().items()}


def unpack_awq(tensors, config):
    size = config["group_size"] if config["group_size"] > 0 else len(tensors["qweight"])
    dequantize = tool("awq.utils.packing_utils").dequantize_gemm
    return dequantize(tensors["qweight"], tensors["qzeros"], tensors["scales"], 4, size).T


def _gptq_module(packer, bits, group_size, in_features, out_features):
    if packer == "auto_gptq":
        source = tool("auto_gptq.nn_modules.qlinear.qlinear_cuda")
        return source.QuantLinear(bits, group_size, in_features, out_features, False)
    tool("auto_round.utils").get_packing_device = lambda device=None: "cpu"
    source = tool("auto_round_extension.torch.qlinear_torch" + ("_zp" if packer == "auto_round_v1" else ""))
    module = source.QuantLinear(bits, group_size, in_features, out_features, False, g_idx=True)
    module.device = "cpu"
    return module


def pack_gptq(weight, packer="auto_gptq"):
    """`auto_gptq` writes v1, with act-order; `auto_round_v1` and `auto_round_v2` write plain order."""
    module = _gptq_module(packer, weight.scheme.bits, weight.group_size, weight.in_features, weight.out_features)
    last = [g_idx(weight)] if packer == "auto_gptq" else [None, "cpu"]
    module.pack(_linear(weight), weight.scales.float(), weight.zero_points().float(), *last)
    tensors = {suffix: tensor.contiguous() for suffix, tensor in module.state_dict().items()}
    return tensors | {"scales": tensors["scales"].half()}


def unpack_gptq(tensors, config, packer=None):
    packer = packer or ("auto_round_v2" if config["checkpoint_format"] == "gptq_v2" else "auto_gptq")
    in_features, out_features = len(tensors["g_idx"]), tensors["scales"].shape[1]
    module = _gptq_module(packer, config["bits"], config["group_size"], in_features, out_features)
    module.load_state_dict(tensors)
    return module(torch.eye(in_features, dtype=torch.float16)).T


def _compressor(group):
    scheme = tool("compressed_tensors.quantization").QuantizationScheme.model_validate(group)
    return tool("compressed_tensors.compressors").BaseCompressor.get_value_from_registry(group["format"]), scheme


def pack_compressed(weight, group):
    compressor, scheme = _compressor(group)
    rows = {"tensor": weight.out_features, "block": 128}.get(group["weights"]["strategy"], 1)
    shape = (lambda grid: grid[0]) if group["weights"]["strategy"] == "tensor" else (lambda grid: grid[::rows])
    # The tool no longer knows act-order, so it is given the columns in stored order and they are put back afterwards.
    state = {"weight": exact(replace(weight, order=None)).float(), "weight_scale": shape(weight.scales).contiguous()}
    if weight.row_scales is not None:
        state |= {"weight_scale": weight.scales.float(), "weight_global_scale": 1 / weight.row_scales[0]}
    if weight.zeros is not None:
        state["weight_zero_point"] = (shape(weight.zeros).int() - 2 ** (weight.scheme.bits - 1)).to(torch.int8)
    tensors = compressor.compress(state, scheme)
    if weight.order is not None:
        helpers, bits = tool("compressed_tensors.compressors.pack_quantized.helpers"), weight.scheme.bits
        codes = helpers.unpack_from_int32(tensors["weight_packed"], bits, weight.codes.shape)
        tensors["weight_packed"] = helpers.pack_to_int32(codes[:, weight.order.argsort()], bits)
        tensors["weight_g_idx"] = g_idx(weight)
    return {suffix: tensor.contiguous() for suffix, tensor in tensors.items()}


def unpack_compressed(tensors, group):
    compressor, scheme = _compressor(group)
    return compressor.decompress(tensors, scheme)["weight"]


def pack_fp8(weight, strategy):
    """FP8 checkpoints hold what compressed-tensors' float compressor makes, under other names and shapes."""
    tensors = pack_compressed(weight, compressed_group("float-quantized", "fp8", strategy))
    scales = tensors.pop("weight_scale")
    if strategy == "block":
        return tensors | {"weight_scale_inv": scales}
    return tensors | {"weight_scale": scales.squeeze(0) if strategy == "tensor" else scales}


def pack_mxfp4(matrix):
    """Any `[..., N, K]` floats, quantized by torchao, in gpt-oss's layout."""
    scales, data = tool("torchao.prototype.mx_formats.mx_tensor").to_mx(matrix, torch.float4_e2m1fn_x2, 32)
    rows = matrix.shape[:-1]
    return {"blocks": data.view(torch.uint8).view(*rows, -1, 16), "scales": scales.view(torch.uint8).view(*rows, -1)}


def unpack_mxfp4(tensors):
    """`[E, N, K]` floats, by transformers."""
    return tool("transformers.integrations.mxfp4").convert_moe_packed_tensors(tensors["blocks"], tensors["scales"]).mT


def bitsandbytes():
    """Its functions, if it is installed. packers.txt leaves it out, since its import would download code."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "kernels", None)
        return pytest.importorskip("bitsandbytes.functional")


def pack_bitsandbytes(matrix, **options):
    codes, state = bitsandbytes().quantize_4bit(matrix, blocksize=64, **options)
    return {"weight": codes, **{f"weight.{name}": tensor for name, tensor in state.as_dict(packed=True).items()}}


def unpack_bitsandbytes(tensors):
    functional = bitsandbytes()
    state = functional.QuantState.from_dict({key: value for key, value in tensors.items() if key != "weight"}, "cpu")
    state.dtype = torch.float32
    return functional.dequantize_4bit(tensors["weight"], state)


def compressed_arguments(element, strategy, **more):
    sizes = {"block_structure": [128, 128]} if strategy == "block" else {}
    kind = "int" if element.startswith("int") else "float"
    return {"num_bits": int(element[-1]), "type": kind, "strategy": strategy, "symmetric": True, **sizes, **more}


def compressed_group(format, element, strategy, inputs=None, targets=("Linear",), **more):
    weights = compressed_arguments(element, strategy, **more)
    return {"targets": list(targets), "weights": weights, "input_activations": inputs, "format": format}


def compressed_config(*groups, ignore=("lm_head",)):
    formats = {group["format"] for group in groups}
    return {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": list(ignore),
    }


@dataclass(frozen=True)
class Layout:
    config: dict
    scheme: Scheme
    pack: Callable
    scale_dtype: torch.dtype = torch.float16
    reordered: bool = False
    rows_each: int = 1  # rows that share their scales
    least_zero: int = 0

    def weight(self, out_features, in_features):
        weight = random_weight(
            self.scheme, out_features, in_features, scale_dtype=self.scale_dtype, reordered=self.reordered
        )
        first = torch.arange(out_features) // self.rows_each * self.rows_each
        zeros = None if weight.zeros is None else weight.zeros[first].clamp(min=self.least_zero)
        weight = replace(weight, scales=weight.scales[first], zeros=zeros)
        if self.scheme.element == "fp4":
            weight = replace(weight, scales=weight.scales.log2().round().exp2())
        if self.scheme.element == "nvfp4":
            row_scales = weight.row_scales[:1].log2().round().exp2().expand_as(weight.row_scales).contiguous()
            weight = replace(weight, scales=weight.scales.clamp(min=2**-9), row_scales=row_scales)
        if not self.scheme.is_integer:  # tools differ on the sign of a zero
            weight.codes[weight.codes == 1 << self.scheme.bits - 1] = 0
        if self.reordered:  # a file does not tell the order within a group
            order = g_idx(weight).argsort(stable=True).int()
            weight = replace(weight, order=order if weight.scales.shape[1] > 1 else None)
        return weight


def awq(version="gemm", group_size=128, symmetric=False):
    config = {"quant_method": "awq", "bits": 4, "group_size": group_size or -1, "version": version}
    scheme = Scheme("int4", group_size, symmetric)
    return Layout(config | {"zero_point": not symmetric}, scheme, partial(pack_awq, version=version))


def gptq(bits=4, group_size=128, symmetric=True, act_order=False, packer="auto_round_v1"):
    config = {"quant_method": "gptq", "bits": bits, "group_size": group_size or -1, "sym": symmetric}
    config |= {"desc_act": act_order, **({"checkpoint_format": "gptq_v2"} if packer == "auto_round_v2" else {})}
    scheme = Scheme(f"int{bits}", group_size, symmetric)
    pack = partial(pack_gptq, packer="auto_gptq" if act_order else packer)
    return Layout(config, scheme, pack, reordered=act_order, least_zero=int(packer != "auto_round_v2"))


def compressed(format, scheme, strategy, inputs=None, act_order=False):
    sizes = {"group_size": scheme.group_size} if strategy == "group" else {}
    if scheme.element == "fp4":
        sizes["scale_dtype"] = "torch.uint8"
    if scheme.element == "nvfp4":
        sizes = {"group_size": 16, "scale_dtype": "torch.float8_e4m3fn"}
    group = compressed_group(format, scheme.element, strategy, inputs, symmetric=scheme.symmetric, **sizes)
    declared = group | {"weights": group["weights"] | {"actorder": "group"}} if act_order else group
    rows = {"tensor": 1 << 30, "block": 128}.get(strategy, 1)
    pack = partial(pack_compressed, group=group)
    return Layout(compressed_config(declared), scheme, pack, torch.bfloat16, act_order, rows)


def fp8(scheme, strategy, activation_scheme="dynamic"):
    config = {"quant_method": "fp8", "activation_scheme": activation_scheme}
    config |= {"weight_block_size": [128, 128]} if strategy == "block" else {}
    rows = {"tensor": 1 << 30, "block": 128}.get(strategy, 1)
    return Layout(config, scheme, partial(pack_fp8, strategy=strategy), torch.float32, rows_each=rows)


def _dynamic(element, strategy):
    return compressed_arguments(element, strategy, dynamic=True)


_FP8_ROW, _FP8_TENSOR = Scheme("fp8", activation="fp8"), Scheme("fp8", activation="fp8", per_tensor=True)
LAYOUTS = {
    "awq-gemm": awq(),
    "awq-gemm-32": awq(group_size=32),
    "awq-gemm-per_row": awq(group_size=None),
    "awq-gemm-sym": awq(symmetric=True),
    "awq-gemv": awq("gemv", 64),
    "awq-gemv_fast": awq("gemv_fast", 64),
    "awq-marlin": awq("marlin", symmetric=True),
    "gptq-sym": gptq(),
    "gptq-asym": gptq(group_size=64, symmetric=False),
    "gptq-act_order": gptq(group_size=32, symmetric=False, act_order=True),
    "gptq-8bit": gptq(8),
    "gptq-v2": gptq(symmetric=False, packer="auto_round_v2"),
    "gptq-v2-8bit-per_row": gptq(8, None, symmetric=False, packer="auto_round_v2"),
    "compressed-int4": compressed("pack-quantized", Scheme("int4", 128), "group"),
    "compressed-int4-asym": compressed("pack-quantized", Scheme("int4", 32, False), "group"),
    "compressed-int4-act_order": compressed("pack-quantized", Scheme("int4", 32), "group", act_order=True),
    "compressed-int8": compressed("pack-quantized", Scheme("int8"), "channel"),
    "compressed-int8dq": compressed(
        "int-quantized", Scheme("int8", activation="int8"), "channel", _dynamic("int8", "token")
    ),
    "compressed-fp8dq": compressed("float-quantized", _FP8_ROW, "channel", _dynamic("fp8", "token")),
    "compressed-fp8dq-per_tensor": compressed("float-quantized", _FP8_TENSOR, "tensor", _dynamic("fp8", "tensor")),
    "compressed-fp8-block": compressed("float-quantized", Scheme("fp8", 128), "block"),
    "compressed-mxfp4": compressed("mxfp4-pack-quantized", Scheme("fp4", 32), "group"),
    "compressed-nvfp4": compressed("nvfp4-pack-quantized", Scheme("nvfp4", 16), "tensor_group"),
    "fp8-per_tensor": fp8(_FP8_TENSOR, "tensor"),
    "fp8-static": fp8(Scheme("fp8"), "tensor", "static"),
    "fp8-per_row": fp8(_FP8_ROW, "channel"),
    "fp8-block": fp8(Scheme("fp8", 128), "block"),
}
