"""Tiny checkpoints as other tools write them, each with the float model that it stands for. No aoquant writer helps."""

import json
import re
from dataclasses import replace

import torch
from safetensors.torch import load_file, save_file

from aoquant.nn.tensor import QuantTensor
from tests import packers
from tests.tiny_models import outputs, tiny
from tests.weights import exact

PROJECTION = re.compile(
    r"\.(\w+_proj(_with_mqa)?|w[123]|c_attn|c_fc|dense\w*|query|key|value|query_key_value|[qkvo]|w[io]|\w+put_linear)$"
)
_LLAMA4_STACK = re.compile(r"(.*feed_forward\.experts)\.(gate_up|down)_proj")


def float_checkpoint(folder, family="llama", dtype=torch.float32, **config):
    model = tiny(family, dtype, **config)
    model.save_pretrained(folder)
    return model


def tensors_of(folder):
    return {key: value.clone() for path in folder.glob("*.safetensors") for key, value in load_file(path).items()}


def edit_tensors(folder, change):
    """`change` alters the dict of a one-file checkpoint in place."""
    tensors = tensors_of(folder)
    change(tensors)
    (folder / "model.safetensors").unlink()
    save_file(
        {key: value.contiguous() for key, value in tensors.items()}, folder / "model.safetensors", {"format": "pt"}
    )


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def edit_config(folder, **settings):
    (folder / "config.json").write_text(json.dumps(config_of(folder) | settings))


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def quantized_checkpoint(folder, layout, family="llama", dtype=torch.float32, *, chosen=None, make=None, **config):
    """Returns the float model with the checkpoint's exact values, as transformers loads it, and the weights by module.

    `chosen(module)` says which modules are quantized, and `make(module, N, K)` may give one another weight.
    """
    layout = packers.LAYOUTS[layout] if isinstance(layout, str) else layout
    chosen = chosen or PROJECTION.search
    model = float_checkpoint(folder, family, dtype, **config)
    floats, packed, weights = tensors_of(folder), {}, {}

    def quantize(module, matrix):
        if not chosen(module):
            packed[f"{module}.weight"] = matrix.clone()
            return
        weight = (make and make(module, *matrix.shape)) or layout.weight(*matrix.shape)
        gate = weights.get(re.sub(r"w3$", "w1", re.sub(r"(?<=\.)up_proj$", "gate_proj", module)))
        if gate and gate.order is not None and weight.order is not None and not make:
            weight = replace(weight, order=gate.order)  # they see the same inputs
        weights[module] = weight
        packed.update({f"{module}.{suffix}": tensor for suffix, tensor in layout.pack(weight).items()})
        matrix.copy_(exact(weight))

    for key, tensor in sorted(floats.items()):
        module = key.removesuffix(".weight")
        if stack := _LLAMA4_STACK.fullmatch(key):
            leaves = ["gate_proj", "up_proj"] if stack[2] == "gate_up" else ["down_proj"]
            for expert, matrix in enumerate(tensor.mT):
                for leaf, rows in zip(leaves, matrix.chunk(len(leaves)), strict=True):
                    quantize(f"{stack[1]}.{expert}.{leaf}", rows)
        elif tensor.ndim == 2 and module != key and chosen(module):
            quantize(module, tensor.T if family == "gpt2" and module != "lm_head" else tensor)
        else:
            packed[key] = tensor
    twin = type(model).from_pretrained(None, config=model.config, state_dict=floats, dtype=dtype)
    edit_tensors(folder, lambda tensors: (tensors.clear(), tensors.update(packed)))
    edit_config(folder, quantization_config=layout.config)
    return twin, weights


def mxfp4_checkpoint(folder, dtype=torch.float32, **config):
    """gpt-oss as it is published, and its float model."""
    model = float_checkpoint(folder, "gpt_oss", dtype, **config)

    def change(tensors):
        for key in [key for key in tensors if key.endswith(("gate_up_proj", "down_proj"))]:
            packed = packers.pack_mxfp4(tensors.pop(key).mT.contiguous().float())
            tensors |= {f"{key}_{suffix}": tensor for suffix, tensor in packed.items()}
            model.get_parameter(key).data.copy_(packers.unpack_mxfp4(packed).mT)

    edit_tensors(folder, change)
    edit_config(folder, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]})
    return model


def _words(fields, order=range(8)):
    """Eight 4-bit fields of the last axis to an int32."""
    fields = fields.long().unflatten(-1, (-1, 8))
    return sum(fields[..., source] << 4 * place for place, source in enumerate(order)).int().contiguous()


def _awq(weight):
    order = (0, 2, 4, 6, 1, 3, 5, 7)
    return {
        "qweight": _words(weight.codes.T, order),
        "qzeros": _words(weight.zeros.T, order),
        "scales": weight.scales.T,
    }


def _gptq(weight):
    codes = weight.codes[:, weight.order.argsort()]
    tensors = {"qweight": _words(codes).T, "qzeros": _words(weight.zeros.T - 1), "scales": weight.scales.T}
    return tensors | {"g_idx": packers.g_idx(weight)}


def _fp8(weight):
    return {"weight": weight.codes.view(torch.float8_e4m3fn), "weight_scale_inv": weight.scales[::128]}


# The same bytes as the formats' own tools give, for machines that lack them
TOOL_FREE = {
    name: replace(packers.LAYOUTS[name], pack=pack)
    for name, pack in {"awq-gemm": _awq, "gptq-act_order": _gptq, "fp8-block": _fp8}.items()
}


def assert_close(out, expected):
    """Equal but for rounding in the outputs' dtype, through two layers. One wrong layer or expert is far more."""
    allowed = 1e-4 if out.dtype == torch.float32 else 12 * torch.finfo(out.dtype).eps
    error = (out.double().cpu() - expected.double().cpu()).norm() / expected.double().norm().cpu()
    assert error < allowed


def quantized(model):
    return {name: value for name, value in model.named_parameters() if isinstance(value, QuantTensor)}


def assert_same_model(model, expected, codes=True):
    assert type(model) is type(expected)
    ours, theirs = dict(model.named_parameters()), dict(expected.named_parameters())
    assert ours.keys() == theirs.keys()
    for name, tensor in theirs.items():
        assert (type(ours[name]), ours[name].dtype) == (type(tensor), tensor.dtype), name
        if isinstance(tensor, QuantTensor):
            assert ours[name].spec == tensor.spec, name
            assert not codes or ours[name].unpack().same_as(tensor.unpack()), name
        else:
            assert torch.equal(ours[name], tensor), name
    assert torch.equal(outputs(model), outputs(expected))
