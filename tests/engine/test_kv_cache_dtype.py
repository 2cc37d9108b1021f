"""`kv_cache_dtype="fp8"` reaches the runner from every entry point, or is refused."""

import json

import pytest
import torch

from aoquant import Decoder, apply_quant, report
from aoquant.engine.torch_runner import TorchRunner
from tests.engine.batches import lively
from tests.engine.families import tiny
from tests.integrations.test_fast_generate import runners  # noqa: F401
from tests.pretrained import language_model
from tests.tiny_models import tokens

LOGITS = {"max_new_tokens": 1, "return_dict_in_generate": True, "output_logits": True}


@pytest.fixture
def asked(monkeypatch):
    """Lists whether each paged runner was asked for fp8."""
    found, original = [], TorchRunner.__init__

    def init(self, spec, fp8_kv=False):
        found.append(fp8_kv)
        original(self, spec, fp8_kv)

    monkeypatch.setattr(TorchRunner, "__init__", init)
    return found


def assert_lossy_but_close(found, expected):
    error = (found.logits[0] - expected.logits[0]).std() / expected.logits[0].std()
    assert 1e-3 < error < 2 * torch.finfo(torch.float8_e4m3fn).eps


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_decoder_has_an_fp8_cache_only_if_asked_and_drafts_work_with_it(device):
    model = tiny.build("llama", torch.float32 if device == "cpu" else torch.float16).to(device)
    decoder = Decoder(model, kv_cache_dtype="fp8")
    assert_lossy_but_close(decoder.generate(tokens(), **LOGITS), Decoder(model).generate(tokens(), **LOGITS))
    decoder.generate(tokens(), max_new_tokens=20, assistant_model=model, num_assistant_tokens_schedule="constant")
    assert decoder.path in ("paged", "fused") and decoder.speculation.accepted > decoder.speculation.drafted / 4


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (lambda: lively("gpt2"), {"kv_cache_dtype": "fp8"}, "the path is plain since .* no layers for gpt2"),
        (lambda: lively("llama"), {"kv_cache_dtype": "fp8", "compile": True}, "the path is compiled"),
        (lambda: tiny.build("deepseek_v3"), {"kv_cache_dtype": "fp8"}, "latent attention"),
        (lambda: lively("llama"), {"kv_cache_dtype": "int4"}, 'must be "auto" or "fp8"'),
    ],
)
def test_a_decoder_refuses_what_its_path_cannot(model, options, message):
    with pytest.raises(ValueError, match=message):
        Decoder(model(), **options)


def test_a_model_that_leaves_its_path_later_is_refused_then():
    model = lively("llama")
    decoder = Decoder(model, kv_cache_dtype="fp8")
    with model.model.norm.register_forward_hook(lambda *_: None), pytest.raises(ValueError, match="has a hook"):
        decoder.generate(tokens(), max_new_tokens=1)
    assert decoder.generate(tokens(), max_new_tokens=1).shape[1] == tokens().shape[1] + 1


def test_model_generate_has_an_fp8_cache_for_the_calls_that_ask(runners):  # noqa: F811
    model = apply_quant(tiny.build("llama"), "int8wo")
    found = model.generate(tokens(), kv_cache_dtype="fp8", **LOGITS)
    assert "the KV cache is in fp8" in report(model).generate_reason
    assert_lossy_but_close(found, model.generate(tokens(), **LOGITS))
    for name, value in ("num_beams", 2), ("use_cache", False):
        with pytest.raises(ValueError, match=f"only on the fused step, which cannot run since the call has {name}"):
            model.generate(tokens(), kv_cache_dtype="fp8", max_new_tokens=1, **{name: value})


def test_model_generate_on_a_cpu_refuses_an_fp8_cache():
    with pytest.raises(ValueError, match=r"needs a CUDA GPU.*use aoquant\.Decoder"):
        apply_quant(lively("llama"), "int8wo").generate(tokens(), kv_cache_dtype="fp8")


def test_the_server_takes_an_fp8_cache(asked):
    from tests.serve.servers import byte_tokenizer, generating  # with openai, which the GPU's tests do not need

    with generating(lively("llama", vocab_size=len(byte_tokenizer())), fp8_kv=True) as server:
        assert server.complete(prompt="Hi", max_tokens=1).usage.completion_tokens == 1
    assert asked[0]


def test_the_commands_take_the_flag(asked, tmp_path, capsys):
    from aoquant.cli import main

    flags = ["--model", str(language_model(tmp_path, vocab_size=98)), "--device", "cpu", "--kv-cache-dtype", "FP8"]
    assert not main(["generate", *flags, "--prompt", "Hi", "--max-new-tokens", "2"]) and asked[0]
    asked.clear()
    capsys.readouterr()
    assert not main(["bench", *flags, "--input", "4", "--output", "2", "--json"]) and asked[0]
    assert json.loads(capsys.readouterr().out)[0]["kv_cache_dtype"] == "fp8"
