"""llama.cpp itself runs the files. Its programs must be on the PATH, as from conda-forge's `llama.cpp`."""

import json
import math
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import aoquant
from aoquant import cli
from tests.checkpoint.save.gguf import sources
from tests.packers import tool

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("llama-debug"), reason="needs llama.cpp's programs on the PATH"),
    pytest.mark.filterwarnings("ignore:the GGUF file has the text decoder alone", "ignore:the scales of"),
]


def run(program, file, text, *options):
    (prompt := file.with_name("prompt.txt")).write_text(text, "utf-8")
    done = subprocess.run([f"llama-{program}", "-m", file, "-f", prompt, "--no-escape", *options], capture_output=True)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    return done.stdout.decode(errors="replace"), done.stderr.decode(errors="replace")


def token_ids(file, text):
    return json.loads(run("tokenize", file, text, "--ids")[0].splitlines()[-1])


def written(model, tokenizer, folder):
    tool("gguf")
    aoquant.save(model, folder, format="gguf", tokenizer=tokenizer)
    return folder / "model.gguf"


def logit_error(model, tokenizer, file):
    """Of the last token's logits, after a text that is longer than the windows."""
    text = sources.TEXT.split("\n")[0]
    run("debug", file, text, "--save-logits", "--logits-output-dir", file.parent, "-t", "1", "-c", "256", "--no-warmup")
    found = torch.from_numpy(np.fromfile(file.with_name("llamacpp-model.bin"), np.float32))
    with torch.no_grad():
        wanted = model(torch.tensor([tokenizer.encode(text)])).logits[0, -1]
    return float((found - wanted).norm() / wanted.norm())


@pytest.mark.parametrize("name", sources.MODELS)
def test_each_family_gives_our_logits(name, tmp_path):
    model, tokenizer = sources.model(name), sources.tokenizer("gemma" if "gemma" in name else "qwen2")
    # llama.cpp keeps keys and values in float16, and rounds a quantized layer's inputs to 8 bits.
    error = logit_error(model, tokenizer, written(model, tokenizer, tmp_path))
    assert error < 8 * torch.finfo(torch.float16).eps
    aoquant.apply_quant(model, ["int4wo-32-sym", "iq4wo-32", "int8wo"][list(sources.MODELS).index(name) % 3])
    assert logit_error(model, tokenizer, written(model, tokenizer, tmp_path)) < 8 / 127


def test_the_check_fails_on_rows_in_transformers_order(tmp_path, monkeypatch):
    from aoquant.checkpoint.save.gguf.architectures import ARCHITECTURES

    monkeypatch.setitem(ARCHITECTURES, "llama", ARCHITECTURES["llama"]._replace(pairs_rope=False))
    model, tokenizer = sources.model("llama"), sources.tokenizer()
    assert logit_error(model, tokenizer, written(model, tokenizer, tmp_path)) > 8 / 127


@pytest.mark.parametrize(("kind", "name"), [*((kind, "qwen3") for kind in sources.TOKENIZERS), ("gemma", "gemma4")])
def test_each_tokenizer_gives_transformers_ids(kind, name, tmp_path):
    tokenizer = sources.tokenizer(kind)
    file = written(sources.model(name), tokenizer, tmp_path)
    # llama.cpp's own form of Tekken's pattern splits a word at its combining marks.
    whole = sources.TEXT.replace("नमस्ते", "") if kind == "tekken" else sources.TEXT
    for text in whole, "the mill<|turn|><think>":
        assert token_ids(file, text) == tokenizer.encode(text)


@pytest.mark.real
@pytest.mark.parametrize("string", ["int4wo-32-sym", "iq4wo-32", "int8wo"])
def test_a_real_models_perplexity_is_ours(string, tmp_path):
    name, length, file = "HuggingFaceTB/SmolLM2-135M-Instruct", 512, tmp_path / "smol.gguf"
    cli.main(["quantize", "--model", name, "--torchao-config", string, "--format", "gguf", "--output", str(file)])
    text = (Path(aoquant.__file__).parents[1] / "LICENSE").read_text("utf-8").strip()
    ids = transformers.AutoTokenizer.from_pretrained(name).encode(text)
    assert token_ids(file, text) == ids
    log = "".join(run("perplexity", file, text, "-c", str(length), "-b", str(length), "--chunks", "4", "-t", "1"))
    theirs = float(re.search(r"Final estimate: PPL = ([\d.]+)", log)[1])

    # It scores the second half of each chunk.
    model, losses = aoquant.load(name, torchao_config=string, device_map="cpu"), []
    aoquant.dequantize(model)
    with torch.no_grad():
        for chunk in torch.tensor(ids[: 4 * length]).view(4, -1):
            logits = model.float()(chunk[None], logits_to_keep=length // 2).logits[0, :-1]
            losses.append(torch.nn.functional.cross_entropy(logits, chunk[length // 2 + 1 :]))
    ours = math.exp(sum(losses) / len(losses))
    print(f"perplexity at {string}: {theirs:.4f} in llama.cpp, and {ours:.4f} here")
    assert theirs == pytest.approx(ours, rel=0.02)
