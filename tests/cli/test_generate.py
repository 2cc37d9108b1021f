import io
import re
import shutil

import pytest
import torch
import transformers

import aoquant
from tests.pretrained import language_model, letter_tokenizer

DEVICES = ["cpu", pytest.param("auto", marks=pytest.mark.gpu)]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    torch.manual_seed(0)
    # Large weights, so that the answer depends on the whole prompt.
    return language_model(tmp_path_factory.mktemp("llama"), vocab_size=98, initializer_range=0.2)


@pytest.fixture
def answer(command, llama):
    def answer(*arguments, model=llama):
        status, out, err = command("generate", "--model", model, "--max-new-tokens", 12, "--device", "cpu", *arguments)
        assert status == 0, err
        return out

    return answer


@torch.no_grad()
def greedy(model, text, count=12):
    tokenizer = letter_tokenizer()
    ids = tokenizer(text)["input_ids"]
    new = []
    while len(new) < count and tokenizer.eos_token_id not in new:
        new.append(int(model(torch.tensor([ids + new], device=model.device)).logits[0, -1].argmax()))
    return tokenizer.decode(new, skip_special_tokens=True) + "\n"


def test_the_chat_template_is_applied_unless_raw(answer, llama):
    model = transformers.AutoModelForCausalLM.from_pretrained(llama)
    expected = [
        greedy(model, text)
        for text in ("user: Hi</s>assistant: ", "system: Be brief</s>user: Hi</s>assistant: ", "<s>Hi")
    ]
    assert len(set(expected)) == 3
    assert [answer("--prompt", "Hi", *more) for more in ([], ["--system", "Be brief"], ["--raw"])] == expected


@pytest.mark.parametrize("device", DEVICES)
def test_the_answer_is_the_quantized_models_and_stderr_says_what_ran(command, llama, device):
    place = "cpu" if device == "cpu" else "cuda:0"
    model = transformers.AutoModelForCausalLM.from_pretrained(llama).to(place)
    unquantized = greedy(model, "<s>Hi")
    expected = greedy(aoquant.apply_quant(model, "int4wo-128", kernel="reference"), "<s>Hi")
    flags = ["--model", llama, "--torchao-config", " INT4wo ", "--kernel", "reference", "--device", device, "--raw"]
    status, out, err = command("generate", *flags, "--prompt", "Hi", "--max-new-tokens", 12)
    assert (status, out) == (0, expected) and out != unquantized
    assert f"on {place}: int4wo-128 (kernel reference)" in err and "stopped by --max-new-tokens" in err
    assert (
        "model.layers.*.mlp.down_proj"
        in command("generate", *flags, "--prompt", "Hi", "--max-new-tokens", 1, "--report").err
    )


def test_a_saved_checkpoint_needs_no_flag_and_a_wrong_flag_is_refused(answer, command, llama, tmp_path):
    aoquant.save(aoquant.load(llama, torchao_config="int4wo-32", device_map="cpu"), tmp_path / "awq", format="awq")
    expected = answer("--prompt", "Hi", "--torchao-config", "int4wo-32")
    for flags in ([], ["-q", "awq_marlin"]):
        assert answer("--prompt", "Hi", "--dtype", "fp32", *flags, model=tmp_path / "awq") == expected
    status, _, err = command("generate", "--model", tmp_path / "awq", "--prompt", "Hi", "-q", "gptq")
    assert status == 1 and "awq" in err.lower() and "gptq" in err


def test_a_kernel_for_a_float_model_is_not_ignored_quietly(command, llama):
    status, _, err = command("generate", "--model", llama, "--prompt", "Hi", "--max-new-tokens", 1, "--kernel", "cpu")
    assert status == 0 and "warning: --kernel does nothing" in err and "not quantized" in err


def test_a_config_that_an_editor_saved_or_none_at_all(answer, refusal, llama, tmp_path):
    assert "has no config.json" in refusal("generate", "--model", tmp_path, "--prompt", "Hi")
    shutil.copytree(llama, tmp_path, dirs_exist_ok=True)
    (tmp_path / "config.json").write_text((llama / "config.json").read_text(), "utf-8-sig", newline="\r\n")
    assert answer("--prompt", "Hi", model=tmp_path) == answer("--prompt", "Hi")


def test_a_stretched_rotary_model_takes_a_longer_prompt(command, tmp_path):
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}
    language_model(tmp_path, "llama", None, max_position_embeddings=8, rope_parameters=rope)
    status, _, err = command("generate", "--model", tmp_path, "--prompt", "a" * 14)
    assert status == 0 and "1 token in" in err


def test_sampling_flags(answer):
    def sampled(*flags):
        return answer("--prompt", "Hi", *flags)

    plain = sampled()
    assert sampled("--temperature", 2, "--seed", 1) == sampled("--temperature", 2, "--seed", 1) != plain
    assert sampled("--temperature", 2, "--seed", 1) != sampled("--temperature", 2, "--seed", 2)
    assert sampled("--temperature", 0) == sampled("--temperature", 9, "--top-k", 1) == plain
    assert sampled("--temperature", 9, "--top-p", 0.001) == plain != sampled("--repetition-penalty", 0.1)


def test_a_prompt_from_a_file_or_stdin(answer, tmp_path, monkeypatch):
    (path := tmp_path / "prompt.txt").write_text("Hi there\n", "utf-16", newline="\r\n")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"Hi there\n")))
    assert answer("--prompt-file", path) == answer("--prompt-file", "-") == answer("--prompt", "Hi there")


def test_the_answer_stops_at_the_models_length_limit(command, refusal, tmp_path):
    language_model(tmp_path, "gpt2", None, n_positions=8)
    status, _, err = command("generate", "--model", tmp_path, "--prompt", "abcd")
    assert status == 0 and re.search(r"3 tokens in .* the model's length limit", err)
    assert "8 tokens, and the model holds 8" in refusal("generate", "--model", tmp_path, "--prompt", "abcdefg")
    assert "needs a chat template" in refusal("generate", "--model", tmp_path, "--prompt", "a", "--system", "b")


def test_stderr_names_the_path_and_a_failed_compilation_still_answers(answer, command, llama, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda *_, **__: lambda *_: 1 / 0)
    flags = ["generate", "--model", llama, "--prompt", "Hi", "--max-new-tokens", 12, "--device", "cpu"]
    assert "(path paged: the model is a llama on cpu)" in command(*flags).err
    status, out, err = command(*flags, "--enable-torch-compile")
    assert (status, out) == (0, answer("--prompt", "Hi"))
    assert "warning: the compiled step failed (ZeroDivisionError" in err


def test_a_generation_config_that_needs_a_logits_processor_is_obeyed(answer, command, llama, tmp_path):
    shutil.copytree(llama, tmp_path, dirs_exist_ok=True)
    usual = answer("--prompt", "Hi")
    banned = letter_tokenizer()(usual[0])["input_ids"]
    transformers.GenerationConfig(suppress_tokens=banned).save_pretrained(tmp_path)
    status, out, err = command("generate", "--model", tmp_path, "--prompt", "Hi", "--max-new-tokens", 12)
    assert status == 0 and usual[0] not in out and "(path paged: " in err


def test_an_encoder_decoder_generates_and_an_encoder_is_refused(command, tmp_path):
    flags = ["--prompt", "Hi", "--max-new-tokens", 3, "--torchao-config", "int8wo"]
    status, _, err = command("generate", "--model", language_model(tmp_path / "t5", "t5", None), *flags)
    assert status == 0 and "3 tokens in" in err
    status, _, err = command("generate", "--model", language_model(tmp_path / "bert", "bert", None), *flags)
    assert status == 1 and "use aoquant embed" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--prompt", "a", "--torchao-config", "int4w-128"], "Did you mean 'int4wo-128'?"),
        (["--prompt", "a", "--kernel", "marlon"], "The kernels are"),
        (["--prompt", "a", "--device", "cdua"], "unknown --device 'cdua'"),
        (["--prompt", "a", "--device", "cuda:99"], "cuda devices"),
        (["--prompt", "a", "--temperature", "nan"], "not a number of at least 0"),
        (["--prompt", "a", "--top-p", "90"], "not a number from 0 to 1"),
        (["--prompt", "a", "--max-new-tokens", "0"], "not a whole number of at least 1"),
        (["--prompt", "a", "--model", "./absent"], "there is no folder './absent'"),
        (["--prompt", " "], "the prompt is empty"),
        (["--prompt", "caf\udce9"], "wrong encoding"),
        (["--prompt-file", "absent.txt"], "absent.txt: No such file"),
        ([], "--prompt"),
    ],
)
def test_cheap_mistakes_are_refused_before_loading(refusal, llama, arguments, message):
    assert message in refusal("generate", "--model", llama, *arguments)


@pytest.mark.real
@pytest.mark.parametrize("string", ["int4wo-128", "int8wo", "fp8wo"])
def test_smollm2_answers_sensibly(answer, string):
    question = ["--prompt", "What is the capital of France?", "--torchao-config", string]
    assert "Paris" in answer(*question, model="HuggingFaceTB/SmolLM2-135M-Instruct")


def test_drafts_leave_the_answer_as_it_is_and_stderr_gives_the_tokens_a_step(answer, command, llama):
    flags = ["--model", llama, "--device", "cpu", "--max-new-tokens", 12, "--prompt", "Hi"]
    for drafter in ["--prompt-lookup-num-tokens", 3], ["--assistant-model", llama, "--num-assistant-tokens", 2]:
        status, out, err = command("generate", *flags, *drafter)
        assert (status, out) == (0, answer("--prompt", "Hi")) and re.search(r"\d\.\d\d tokens a step", err)
    assert "mtp: off, since the engine knows no MTP layer of llama" in command("generate", *flags, "--use-mtp").err
    assert "needs a drafter" in command("generate", *flags, "--num-assistant-tokens", 2).err
