"""The commands on a vision-language checkpoint, as such models are published."""

import copy
import json

import pytest
import torch

import aoquant
from aoquant.hub.tokenizer import load_tokenizer
from tests.engine.families.tiny import build
from tests.engine.media_prompts import with_media

servers = pytest.importorskip("tests.serve.servers")  # which needs the server's packages and openai
pytestmark = pytest.mark.filterwarnings("error:the .* step failed", "ignore:zeros fill")
SLOW = [pytest.param(name, marks=pytest.mark.slow) for name in ("qwen3_5_moe_vl", "gemma3_vl", "ministral3_vl")]


@pytest.mark.parametrize("name", ["gemma4_edge_vl", *SLOW])
def test_load_generate_and_serve_take_the_paged_step(name, tmp_path, command):
    tokenizer = servers.byte_tokenizer()
    sizes = dict.fromkeys(["vocab_size", *["vocab_size_per_layer_input"] * ("gemma4" in name)], len(tokenizer))
    build(name, **sizes).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)

    model = aoquant.load(tmp_path, torchao_config="int8wo")
    decoder, inputs = aoquant.Decoder(model), with_media(model, [3, "image", 2])
    assert torch.equal(decoder.generate(**inputs, max_new_tokens=4), model.generate(**inputs, max_new_tokens=4))
    assert decoder.path == "paged"

    flags = "--torchao-config", "int8wo", "--device", "cpu", "--max-new-tokens", 3
    status, _, err = command("generate", "--model", tmp_path, "--prompt", "Hi", *flags)
    assert status == 0 and "path paged" in err
    worker = servers.Generation(model, tokenizer, max_length=64, max_batch_size=2, max_requests=2, compile=False)
    worker.warm_up()
    assert worker.engine.runner.path == "paged"


def test_a_chat_template_that_only_the_processor_has_is_used(tmp_path):
    tokenizer = copy.deepcopy(servers.byte_tokenizer())  # the server's tests share the original
    template, tokenizer.chat_template = tokenizer.chat_template, None
    build("ministral3_vl").config.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    assert load_tokenizer("it", tmp_path).chat_template == template
