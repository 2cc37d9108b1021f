"""Other libraries' int4 quantizers, each of which leaves a float model that holds its rounded weights."""

from unittest import mock

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D


def as_linear(model):
    """GPT-2 with `nn.Linear` for `Conv1D`, which the other libraries pass over. It computes the same."""
    for name, old in list(model.named_modules()):
        if isinstance(old, Conv1D):
            new = nn.Linear(*old.weight.shape)
            new.weight, new.bias = nn.Parameter(old.weight.T.contiguous()), old.bias
            model.set_submodule(name, new)
    return {name: module for name, module in model.named_modules() if type(module) is nn.Linear and name != "lm_head"}


def hqq(model, group_size, ids, tokenizer):
    """As `BaseQuantizeConfig` sets it up. Its float zero point takes 0.19 bits a weight more at group 64."""
    from hqq.core.quantize import Quantizer

    for module in as_linear(model).values():
        settings = {"nbits": 4, "group_size": group_size, "axis": 1, "optimize": True, "round_zero": True}
        codes, meta = Quantizer.quantize(module.weight.data, **settings, device="cpu", compute_dtype=torch.float32)
        module.weight.data = Quantizer.dequantize(codes, meta | {"compute_dtype": torch.float32})


def llm_compressor_gptq(model, group_size, ids, tokenizer):
    from llmcompressor.modifiers.gptq import GPTQModifier

    _oneshot(model, [GPTQModifier(**_scheme(group_size))], ids, tokenizer)


def llm_compressor_awq(model, group_size, ids, tokenizer):
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from llmcompressor.modifiers.transform.awq import AWQMapping, AWQModifier

    mappings = None
    if model.config.model_type == "gpt2":  # which the library has no row for
        # It cannot scale part of c_attn's bias, and no scale passes through the GELU, so neither c_proj gets one.
        mappings = [AWQMapping("re:.*ln_1$", ["re:.*c_attn$"]), AWQMapping("re:.*ln_2$", ["re:.*c_fc$"])]
    recipe = [AWQModifier(mappings=mappings), QuantizationModifier(**_scheme(group_size))]
    # It pins its cached inputs, which only speeds copies to a GPU, and fails where there is none.
    with mock.patch.object(torch.Tensor, "pin_memory", lambda tensor: tensor):
        _oneshot(model, recipe, ids, tokenizer)


def _scheme(group_size):
    weights = {"num_bits": 4, "type": "int", "symmetric": False, "strategy": "group", "group_size": group_size}
    return {"config_groups": {"int4": {"targets": ["Linear"], "weights": weights}}, "ignore": ["lm_head"]}


def _oneshot(model, recipe, ids, tokenizer):
    from compressed_tensors.quantization import fake_quantize
    from llmcompressor import oneshot

    layers = as_linear(model)
    data = torch.utils.data.DataLoader([{"input_ids": row, "attention_mask": torch.ones_like(row)} for row in ids])
    oneshot(model=model, processor=tokenizer, dataset=data, recipe=recipe, num_calibration_samples=len(ids))
    for module in layers.values():
        grid = module.weight_scale, module.weight_zero_point, module.quantization_scheme.weights
        module.weight.data.copy_(fake_quantize(module.weight.data, *grid))
        module.quantization_enabled = False


PEERS = {"hqq": hqq, "llm-compressor-gptq": llm_compressor_gptq, "llm-compressor-awq": llm_compressor_awq}
