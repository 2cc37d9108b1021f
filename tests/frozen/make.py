"""The script that wrote `v0.1.0/`, run as `python -m tests.frozen.make` with the package of 068bca6.

Those files stand for what users have stored, so they are never written again. A later release adds a folder.
"""

import contextlib
import json
import pickle
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from torchao.quantization import Int8WeightOnlyConfig

import aoquant
from tests.frozen import interface, observed
from tests.frozen.modules import MixtureOfExperts
from tests.pretrained import CHAT_TEMPLATE, letter_tokenizer
from tests.tiny_models import tiny

FOLDER = Path(__file__).absolute().parent / f"v{aoquant.__version__}"
SIZES = {"vocab_size": 98, "hidden_size": 64, "num_hidden_layers": 1, "tie_word_embeddings": True}
SIZES |= {"initializer_range": 0.1}
TEXT = "The quick brown fox jumps over the lazy dog, and then it sleeps. " * 4
MIXED = {"q_proj": "fp8dq", "k_proj": "fp8dq", "v_proj": "fp8dq", "o_proj": "int8wo", "*": "int4wo-32"}
TOKENIZER = letter_tokenizer("<s> $A", chat_template=CHAT_TEMPLATE)


def small(family, **config):
    return tiny(family, torch.float16, **SIZES, **config)


def folders():
    """A checkpoint in each format, with the model that was saved."""
    cases = {
        "compressed-tensors": ("llama", MIXED, {}),
        "compressed-tensors-moe": ("mixtral", "int4wo-32", {"max_shard_size": "20kB"}),
        "awq": ("llama", "int4wo-32", {"format": "awq"}),
        "gptq": ("llama", "int4wo-32", {"format": "gptq"}),
        "gptq_v2": ("llama", "int4wo-64", {"format": "gptq_v2"}),
        "float": ("llama", None, {}),
    }
    for name, (family, config, options) in cases.items():
        model = aoquant.apply_quant(small(family, intermediate_size=32), config)
        aoquant.save(model, FOLDER / name, tokenizer=TOKENIZER, **options)
        yield name, model


def with_activation_scales():
    """A model loaded from an AWQ checkpoint that scales an activation, and holds a tensor that is not used."""
    model = aoquant.apply_quant(small("gpt2", n_inner=32, n_positions=8), "int4wo-32")
    aoquant.save(model, "scaled", format="awq", tokenizer=TOKENIZER)
    tensors = load_file("scaled/model.safetensors")
    tensors["transformer.h.0.mlp.act.scales"] = (torch.rand(32) * 3 + 0.25).half()
    tensors["transformer.h.0.attn.k_scale"] = torch.tensor(0.1)
    save_file(tensors, "scaled/model.safetensors", {"format": "pt"})
    return aoquant.load(Path("scaled").absolute(), dtype=torch.float32)


def pickles():
    """Whole models. All but those named `transformers-` hold no class that changes with transformers' version."""
    yield "moe.pt", aoquant.apply_quant(MixtureOfExperts(), "int4wo-32", exclude="router")

    scaled = with_activation_scales()
    yield "transformers-awq.pt", scaled
    activation = scaled.transformer.h[0].mlp.act
    layers = nn.Sequential(nn.Linear(64, 32), type(activation)(nn.GELU(), activation.scales), nn.Linear(32, 64))
    yield "activation-scales.pt", aoquant.apply_quant(layers, "int4wo-32")

    yield "transformers-moe.pt", aoquant.load(FOLDER / "compressed-tensors-moe", dtype=torch.float32).half()

    model = aoquant.apply_quant(small("llama", intermediate_size=32).float(), "int4wo-32", method="gptq", **text())
    layers = nn.Sequential(model.model.layers[0].mlp.up_proj, nn.Linear(32, 32), nn.Linear(32, 8))
    yield "records.pt", aoquant.apply_quant(layers, {"1": Int8WeightOnlyConfig()}, exclude="2")

    up, gate, down = aoquant.apply_quant(nn.ModuleList(nn.Linear(64, n) for n in (32, 32, 64)), "int4wo-32")
    column = aoquant.ColumnParallelLinear([up.weight, gate.weight], [up.bias, None], gather_output=True)
    layers = nn.Sequential(column, aoquant.RowParallelLinear(down.weight, down.bias))
    for layer in layers:
        layer.group = None  # torch cannot pickle a process group, and takes None for all ranks
    yield "parallel.pt", layers


def text():
    return {"calibration": torch.tensor([TOKENIZER(TEXT)["input_ids"]])}


def results():
    options = {"tokenizer": TOKENIZER, "window": 32, "limit": 3}
    reference, model = aoquant.load(FOLDER / "float"), aoquant.load(FOLDER / "float", torchao_config=MIXED)
    return {
        "report": aoquant.report(model),
        "config": aoquant.config("int4wo-32"),
        "compare": aoquant.compare(reference, ["int8wo", "int4wo-32"], TEXT, **options),
        "evaluate": aoquant.evaluate(model, TEXT, reference=reference, **options),
        "AoQuantConfig": aoquant.AoQuantConfig(
            {"mlp": aoquant.config("int4wo-32"), "*": "int8wo"}, exclude=["o_proj"], kernel="reference"
        ),
    }


def main():
    FOLDER.mkdir()
    torch.manual_seed(0)
    expected, outputs = {"transformers": transformers.__version__, "folders": {}, "pickles": {}, "results": {}}, {}
    for name, model in folders():
        expected["folders"][name] = {"digests": observed.digests(model), "plan": aoquant.report(model).plan}
        outputs[name] = observed.output(model)
    for name, model in pickles():
        torch.save(model, FOLDER / name)
        expected["pickles"][name] = {"digests": observed.digests(model), "decisions": observed.decisions(model)}
        outputs[name] = observed.output(model)
    found = results()
    for name, value in found.items():
        (FOLDER / f"{name}.pkl").write_bytes(pickle.dumps(value))
        expected["results"][name] = value.to_dict() if hasattr(value, "to_dict") else vars(value)
    parts = [*found.values(), found["report"].weights[0], found["compare"].rows[0]]
    plan = aoquant.report(aoquant.load(FOLDER / "float", torchao_config="auto-8bit", **text())).plan
    for name, data in {"expected": expected, "plan": plan, "interface": interface.describe(parts)}.items():
        (FOLDER / f"{name}.json").write_text(json.dumps(data, indent=1) + "\n")
    save_file(outputs, FOLDER / "outputs.safetensors")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch), observed.one_rank():
        main()
