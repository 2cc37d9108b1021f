from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

import aoquant
from aoquant import Decoder
from aoquant.engine import paths
from aoquant.engine.engine import Engine
from tests.engine.arguments import CASES, AheadRunner, Streamer, assert_same_output, letters
from tests.engine.batches import assert_as_transformers, lively, padded
from tests.tiny_models import outputs, tiny, tokens


@pytest.fixture
def model():
    return lively("llama")


@pytest.fixture(params=["paged", "ahead", "plain"])
def decoder(request, model, monkeypatch):
    if request.param == "ahead":
        monkeypatch.setattr(paths, "TorchRunner", AheadRunner)
    if request.param == "plain":
        model.register_forward_hook(lambda *_: None)
    decoder = Decoder(model, 32, compile=False)
    yield decoder
    assert decoder.path == request.param.replace("ahead", "paged")


@pytest.mark.parametrize("pad", [0, None])
def test_rows_end_at_their_own_end_tokens_and_stream_no_further(decoder, model, pad):
    free = decoder.generate(**padded(), max_new_tokens=12)[:, 13:]
    model.generation_config.update(eos_token_id=[int(free[0, 1]), int(free[1, 4]), int(free[2, 2])], pad_token_id=pad)
    ours, theirs = Streamer(), Streamer()
    found = decoder.generate(**padded(), max_new_tokens=12, streamer=ours)
    assert torch.equal(found, model.generate(**padded(), max_new_tokens=12, streamer=theirs))
    assert ours.pieces == theirs.pieces and found.shape[1] <= 18
    assert assert_as_transformers(decoder, model, min_new_tokens=6).shape[1] > 18
    assert torch.equal(decoder.generate(**padded(), max_new_tokens=12, eos_token_id=None)[:, 13:], free)


def test_every_form_of_a_batch_gives_each_prompts_own_answer(model):
    decoder, (ids, mask) = Decoder(model), padded().values()
    rows = [row[keep == 1].tolist() for row, keep in zip(ids, mask, strict=True)]
    options = {"max_new_tokens": 4, "repetition_penalty": 1.3}
    expected = [model.generate(torch.tensor([row]), **options)[0, -4:].tolist() for row in rows]
    right = torch.tensor([row + [-100] * (15 - len(row)) for row in rows])
    for given, keep in [(ids, mask), (ids, None), (ids.int().numpy(), mask.bool()), (rows, None), (right, right >= 0)]:
        found = decoder.generate(given, attention_mask=keep, **options)
        assert found[:, -4:].tolist() == expected
        assert torch.equal(found[:, :-4], right if given is right else ids)
    assert decoder.generate(rows[0], **options).tolist() == [rows[0] + expected[0]]


def test_the_generation_config_gives_the_defaults(model):
    decoder = Decoder(model, 16)
    greedy = decoder.generate(tokens())
    assert greedy.shape == (2, 16)
    options = {"temperature": 2.0, "top_k": 9, "repetition_penalty": 1.2, "max_new_tokens": 5}
    expected = decoder.generate(tokens(), seed=1, **options)
    model.generation_config.update(do_sample=True, **options)
    assert torch.equal(decoder.generate(tokens(), seed=1), expected)
    for options in ({"temperature": 0}, {"do_sample": False}, {"top_k": 1}):
        assert torch.equal(decoder.generate(tokens(), repetition_penalty=None, **options), greedy[:, :12])
    model.generation_config.update(max_new_tokens=2048)
    assert decoder.generate(tokens()).shape == (2, 16)
    model.generation_config.update(max_new_tokens=None, max_length=9, num_beams=3, return_dict_in_generate=True)
    with pytest.raises(ValueError, match="num_beams=3, which the model's generation config sets"):
        decoder.generate(tokens())
    assert decoder.generate(tokens(), no_repeat_ngram_size=0, num_beams=None, use_cache=True).shape == (2, 9)


@pytest.mark.parametrize(
    ("ids", "options", "message"),
    [
        ([5], {"num_beams": 4}, "num_beams=4"),
        ([5], {"stop_strings": ["a"]}, "tokenizer"),
        ([5], {"assistant_tokenizer": 1}, "assistant_tokenizer="),
        ([5], {"output_hidden_states": True}, "output_hidden_states=True"),
        ([5], {"generation_config": transformers.GenerationConfig(num_beams=2)}, "which generation_config sets"),
        ([5], {"generation_config": {"top_k": 2}}, "must be a transformers.GenerationConfig"),
        ([5, 6], {"token_type_ids": [0, 1]}, "only if all are 0"),
        ([5], {"num_return_sequences": 2}, "needs sampling"),
        ([5], {"num_return_sequences": 0}, "num_return_sequences must be a whole number"),
        ([5], {"min_p": 2}, "min_p must be a number from 0 to 1"),
        ([5], {"max_length": 33}, "holds 32"),
        ([5], {"temprature": 1}, "Did you mean temperature="),
        ([5] * 9, {"max_length": 9}, "max_length=9 counts them too"),
        ([5], {"temperature": float("nan")}, "temperature must be a number of at least 0"),
        ([5], {"top_p": 90}, "top_p must be a number from 0 to 1"),
        ([5], {"top_k": 0.5}, "top_k must be a whole number"),
        ([5], {"do_sample": "no"}, "do_sample must be"),
        ([5], {"max_new_tokens": 0}, "at least 1"),
        ([5], {"eos_token_id": "</s>"}, "eos_token_id must be a whole number"),
        ([5] * 30, {"max_new_tokens": 3}, "30 tokens and 3 new make 33, and this Decoder holds 32"),
        ([5] * 32, {}, "holds 32"),
        ([5, 160], {}, "token 160 is not among"),
        ([5, -1], {}, "token -1"),
        ([], {}, "prompt 1 .* is empty"),
        ([[5], []], {}, "prompt 2 .* is empty"),
        ([5.0], {}, "not whole numbers"),
        ("Hello", {}, "must be token ids"),
        (["Hello"], {}, "must be token ids"),
        (None, {}, "must be token ids"),
        ([[[5]]], {}, "wrong shape"),
        (transformers.BatchEncoding({"input_ids": [5]}), {}, r"generate\(\*\*inputs\)"),
        ([5, 6], {"attention_mask": [1]}, "attention_mask must hold"),
        ([5, 6], {"attention_mask": [0, 0]}, "all padding"),
    ],
)
def test_mistakes_are_refused_before_any_work(model, ids, options, message):
    model.register_forward_pre_hook(lambda *_: pytest.fail("the model ran"))
    with pytest.raises((ValueError, TypeError), match=message):
        Decoder(model, 32).generate(ids, **options)


@pytest.mark.parametrize("case", CASES)
def test_an_argument_does_what_it_does_in_transformers(model, case):
    assert_same_output(Decoder(model).generate, model.generate, case)


def test_the_host_sees_the_logits_on_every_path(decoder, model):
    assert_same_output(decoder.generate, model.generate, "scores")


def test_padding_on_the_right_does_not_come_between_a_prompt_and_its_processors(model):
    options = {"max_new_tokens": 6, "no_repeat_ngram_size": 1, "stop_strings": "zzz", "tokenizer": letters()}
    found = Decoder(model).generate([[5, 6, 7, -100]], attention_mask=[[1, 1, 1, 0]], **options)
    alone = model.generate(torch.tensor([[0, 5, 6, 7]]), **options)
    assert found.tolist() == [[5, 6, 7, -100, *alone[0, 4:].tolist()]]


def test_type_ids_of_zeros_change_nothing(model):
    zeros = torch.zeros_like(tokens())
    found = Decoder(model).generate(tokens(), token_type_ids=zeros, mm_token_type_ids=zeros.tolist(), max_new_tokens=3)
    assert torch.equal(found, model.generate(tokens(), max_new_tokens=3))


@pytest.mark.parametrize("host", [{}, {"typical_p": 0.99}], ids=["device", "host"])
def test_a_seed_repeats_a_run_whose_rows_all_differ(model, host):
    decoder, state = Decoder(model), torch.get_rng_state()
    options = {"max_new_tokens": 6, "temperature": 3.0, "num_return_sequences": 3, **host}
    found = decoder.generate(tokens(), seed=5, **options)
    assert torch.equal(found[:, :7], tokens().repeat_interleave(3, 0)) and len(found.unique(dim=0)) == 6
    assert torch.equal(decoder.generate(tokens(), seed=5, **options), found)
    assert not torch.equal(decoder.generate(tokens(), seed=6, **options), found)
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(5)
    assert torch.equal(decoder.generate(tokens(), **options), found)


@pytest.mark.parametrize("options", [{}, {"max_time": 99}, {"max_time": 99, "top_k": 3}], ids=str)
def test_logits_that_are_not_finite_are_an_error(model, options):
    model.lm_head.weight.data[9] = torch.nan
    with pytest.raises(RuntimeError, match="NaN or infinite logits"):
        Decoder(model).generate(tokens(), max_new_tokens=3, **options)


def test_a_long_list_passes_through_a_few_rows_at_a_time(model, monkeypatch):
    add, held = Engine.add, []

    def counting(engine, request):
        add(engine, request)
        held.append(len(engine.scheduler.waiting) + len(engine.scheduler.running))

    monkeypatch.setattr(Engine, "add", counting)
    ids, ours, theirs = tokens(300, 3), Streamer(), Streamer()
    options = {"max_new_tokens": 4, "eos_token_id": list(range(100, 160)), "pad_token_id": 100}
    found = Decoder(model).generate(ids.tolist(), streamer=ours, **options)
    assert torch.equal(found, model.generate(ids, streamer=theirs, **options)) and ours.pieces == theirs.pieces
    assert len(held) == 300 and max(held) <= 128


def test_a_column_is_streamed_as_soon_as_it_is_whole(model, monkeypatch):
    streamer, step, seen = Streamer(), Engine.step, []
    monkeypatch.setattr(Engine, "step", lambda engine: seen.append(len(streamer.pieces)) or step(engine))
    Decoder(model).generate(**padded(), max_new_tokens=4, streamer=streamer)
    assert seen == [1, 2, 3, 4]


def test_what_a_decoder_is_made_from(model):
    assert Decoder(model, max_length=4096).max_length == 512
    for arguments, message in [
        (["gpt2"], "aoquant.load"),
        ([tiny("bert")], "does not generate"),
        ([tiny("t5")], "Use model.generate"),
        ([model, 1], "max_length must be"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            Decoder(*arguments)


def test_an_interrupted_call_ends_its_stream_and_the_next_is_whole(decoder, model):
    class Impatient(Streamer):
        def put(self, tokens):
            super().put(tokens)
            if len(self.pieces) == 3:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        decoder.generate(**padded(), streamer=(streamer := Impatient()))
    assert streamer.pieces[-1] == "end"
    assert_as_transformers(decoder, model)


def test_threads_take_turns(decoder):
    def answer(length):
        return decoder.generate(tokens(1, length), max_new_tokens=6).tolist()

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(answer, [3, 5, 7])) == list(map(answer, [3, 5, 7]))


def test_the_model_still_runs_and_saves(tmp_path):
    model = aoquant.apply_quant(lively("qwen2_moe"), "int8wo")
    before, config = outputs(model), model.config.to_dict()
    Decoder(model, compile=False).generate(tokens(), max_new_tokens=3)
    assert torch.equal(outputs(model), before) and model.config.to_dict() == config
    aoquant.save(model, tmp_path)
    assert torch.equal(outputs(aoquant.load(tmp_path)), before)


@pytest.mark.real
def test_smollm2_answers_a_batch_of_chats():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model, tokenizer = aoquant.load(name, torchao_config="int8wo"), transformers.AutoTokenizer.from_pretrained(name)
    questions = ["What is the capital of France?", "Tell me, please: what is the capital of Japan?"]
    chats = [[{"role": "user", "content": question}] for question in questions]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    first, second = tokenizer.batch_decode(Decoder(model, compile=False).generate(**inputs, max_new_tokens=9))
    assert "Paris" in first and "Tokyo" in second
