"""Other libraries' 4-bit quantizers, each of which leaves a float model that holds its rounded weights."""

import copy
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

import aoquant
from aoquant.checkpoint.save.gguf.architectures import architecture_of
from aoquant.checkpoint.save.gguf.tensor_map import TensorMap

GGML_TYPES = {"int4wo-32-sym": "Q4_0", "iq4wo-32": "IQ4_NL"}


def as_linear(model):
    """GPT-2 with `nn.Linear` for `Conv1D`, which the other libraries pass over. It computes the same."""
    for name, old in list(model.named_modules()):
        if isinstance(old, Conv1D):
            new = nn.Linear(*old.weight.shape)
            new.weight, new.bias = nn.Parameter(old.weight.T.contiguous()), old.bias
            model.set_submodule(name, new)
    return {name: module for name, module in model.named_modules() if type(module) is nn.Linear and name != "lm_head"}


def hqq(model, scheme, ids, tokenizer):
    """As `BaseQuantizeConfig` sets it up. Its float zero point takes 0.19 bits a weight more at group 64."""
    from hqq.core.quantize import Quantizer

    for module in as_linear(model).values():
        settings = {"nbits": 4, "group_size": scheme.group_size, "axis": 1, "optimize": True, "round_zero": True}
        codes, meta = Quantizer.quantize(module.weight.data, **settings, device="cpu", compute_dtype=torch.float32)
        module.weight.data = Quantizer.dequantize(codes, meta | {"compute_dtype": torch.float32})


def llm_compressor_gptq(model, scheme, ids, tokenizer):
    from llmcompressor.modifiers.gptq import GPTQModifier

    _oneshot(model, [GPTQModifier(**_settings(scheme))], ids, tokenizer)


def llm_compressor_awq(model, scheme, ids, tokenizer):
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from llmcompressor.modifiers.transform.awq import AWQMapping, AWQModifier

    mappings = None
    if model.config.model_type == "gpt2":  # which the library has no row for
        # It cannot scale part of c_attn's bias, and no scale passes through the GELU, so neither c_proj gets one.
        mappings = [AWQMapping("re:.*ln_1$", ["re:.*c_attn$"]), AWQMapping("re:.*ln_2$", ["re:.*c_fc$"])]
    recipe = [AWQModifier(mappings=mappings), QuantizationModifier(**_settings(scheme))]
    # It pins its cached inputs, which only speeds copies to a GPU, and fails where there is none.
    with mock.patch.object(torch.Tensor, "pin_memory", lambda tensor: tensor):
        _oneshot(model, recipe, ids, tokenizer)


def _settings(scheme):
    weights = {"num_bits": 4, "type": "int", "strategy": "group"}
    weights |= {"symmetric": scheme.symmetric, "group_size": scheme.group_size}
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


def autoround(model, scheme, ids, tokenizer):
    """Its default recipe: 200 steps a block, on 8 windows each. It casts its model to bfloat16, so it gets a copy."""
    from auto_round import AutoRound

    layers = as_linear(model)
    settings = {"bits": 4, "group_size": scheme.group_size, "sym": scheme.symmetric}
    data = {"dataset": list(ids.split(1)), "nsamples": len(ids), "seqlen": ids.shape[1]}
    place = {"device_map": "cpu", "low_cpu_mem_usage": False, "trust_remote_code": False}
    tuned, _ = AutoRound(copy.deepcopy(model), tokenizer, **settings, **data, **place).quantize()
    for name, module in layers.items():
        if (found := tuned.get_submodule(name)).bits != 4:
            raise SystemExit(f"AutoRound left {name} in float")
        module.weight.data.copy_(found.weight)


def llama_cpp(model, scheme, ids, tokenizer):
    """`llama-quantize --pure` with an importance matrix from the same windows. Its programs must be on the PATH."""
    import gguf

    kind, threads = GGML_TYPES[str(scheme)], torch.get_num_threads()
    with tempfile.TemporaryDirectory() as folder:
        source, text, matrix, result = (Path(folder, name) for name in ("f.gguf", "text", "matrix.gguf", "q.gguf"))
        aoquant.save(model, source, format="gguf", tokenizer=tokenizer)
        # It tokenizes the text again, and may find a few tokens fewer. The spare window keeps the last one whole.
        text.write_text(tokenizer.decode(torch.cat([*ids, ids[0]])), "utf-8")
        sizes = ["-c", ids.shape[1], "-b", ids.shape[1], "--chunks", len(ids), "-t", threads]
        _run("llama-imatrix", "-m", source, "-f", text, "-o", matrix, "--no-ppl", "--no-escape", *sizes)
        floats = ["--token-embedding-type", "f32", "--output-tensor-type", "f32"]
        _run("llama-quantize", "--pure", "--imatrix", matrix, *floats, source, result, kind, threads)
        tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(result).tensors}
        tensor_map = TensorMap(model.model, architecture_of(model))
        for name, module in as_linear(model).items():
            (part,) = tensor_map.parts(f"{name.removeprefix('model.')}.weight", module.weight.shape)
            if (found := tensors[part.name]).tensor_type.name != kind:
                raise SystemExit(f"llama.cpp made {name} {found.tensor_type.name}, not {kind}")
            rows = slice(None) if part.rows is None else part.rows
            module.weight.data[rows] = torch.from_numpy(gguf.dequantize(found.data, found.tensor_type))


def _run(*command):
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise SystemExit(f"{command[0]} failed:\n{done.stderr[-2000:]}")


def can_make(peer, scheme):
    """Whether a peer has the scheme's grid, so that it is compared at the same bits."""
    if peer == "llama.cpp":
        return str(scheme) in GGML_TYPES
    return scheme.element == "int4" and bool(scheme.group_size) and not (peer == "hqq" and scheme.symmetric)


PEERS = {
    "hqq": hqq,
    "llm-compressor-gptq": llm_compressor_gptq,
    "llm-compressor-awq": llm_compressor_awq,
    "llama.cpp": llama_cpp,
    "autoround": autoround,
}
