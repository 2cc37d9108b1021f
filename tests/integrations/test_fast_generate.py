"""`model.generate` on the engine, against transformers' own loop. On the CPU the plain-torch runner stands in."""

import copy
import gc
import inspect
import io
import pickle
import re
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import transformers

import aoquant
from aoquant import apply_quant, report
from aoquant.engine import fast_generate, graphs, paths
from aoquant.engine.driver import Driver
from aoquant.engine.engine import Engine
from aoquant.models import generate_state
from tests.engine.arguments import CASES, AheadRunner, Streamer, assert_same_output, letters
from tests.engine.batches import lively, padded
from tests.engine.fused.models import build
from tests.tiny_models import tokens


@pytest.fixture
def runners(monkeypatch):
    """Puts a stand-in for the fused runner on the CPU, and lists a weak reference to each."""
    made = []

    class StandIn(AheadRunner):
        path = "fused"

        def __init__(self, spec, *limits):
            super().__init__(spec, *limits[2:])
            made.append(weakref.ref(self))

    monkeypatch.setattr(graphs, "can_capture", lambda device: True)
    monkeypatch.setattr(paths.fused_model, "why_not", lambda *_: None)
    monkeypatch.setattr(paths, "FusedRunner", StandIn)
    monkeypatch.setattr(torch, "compile", lambda *_, **__: pytest.fail("it compiled"))
    return made


@pytest.fixture
def model(runners):
    return apply_quant(lively("llama"), "int8wo")


@pytest.fixture
def slow(model):
    return apply_quant(copy.deepcopy(model), "int8wo", fast_generate=False)


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def cache_of(output):
    return next(value for value in output.values() if isinstance(value, transformers.Cache))


def path(model):
    return report(model).generate_path


@pytest.mark.parametrize("case", CASES)
def test_an_argument_does_what_it_does_in_transformers_own_loop(model, slow, case):
    assert_same_output(model.generate, slow.generate, case)
    assert (path(model), path(slow)) == ("fused", "transformers")


@pytest.mark.parametrize(
    ("options", "on_device"),
    [
        ({}, True),
        ({"repetition_penalty": 1.5, "min_new_tokens": 5, "eos_token_id": list(range(80))}, True),
        ({"do_sample": True, "temperature": 0.7, "top_k": 1, "top_p": 0.5, "min_p": 0.1}, True),
        ({"do_sample": True, "top_p": 1e-6, "num_return_sequences": 2}, True),
        ({"logits_processor": [transformers.TemperatureLogitsWarper(9.0)]}, True),
        ({"stopping_criteria": [transformers.MaxLengthCriteria(9)]}, True),
        ({"logits_processor": [transformers.RepetitionPenaltyLogitsProcessor(9.0, 4)]}, False),
        ({"logits_processor": [transformers.MinLengthLogitsProcessor(11, list(range(80)))]}, False),
        ({"logits_processor": [transformers.TopKLogitsWarper(1, filter_value=99.0)]}, False),
        ({"logits_processor": [transformers.TopKLogitsWarper(1)], "do_sample": True, "temperature": 2.0}, False),
    ],
)
def test_the_device_samples_only_what_it_can_do_exactly(model, slow, options, on_device, monkeypatch):
    monkeypatch.delattr(Driver, "lockstep" if on_device else "sample")
    options = {"max_new_tokens": 6, "pad_token_id": 0, **options}
    assert torch.equal(model.generate(tokens(), **options), slow.generate(tokens(), **options))
    assert path(model) == "fused" and ("host" not in report(model).generate_reason) == on_device


def test_the_penalty_treats_padding_as_transformers_does(model, slow):
    inputs = padded()
    first = slow.generate(**inputs, max_new_tokens=1)[0, -1]
    inputs["input_ids"] = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, first)
    options = {**inputs, "max_new_tokens": 4, "repetition_penalty": 5.0}
    assert torch.equal(model.generate(**options), slow.generate(**options)) and path(model) == "fused"


def test_torchs_seed_repeats_a_run(model):
    def draw(seed):
        torch.manual_seed(seed)
        return model.generate(tokens(1), do_sample=True, temperature=3.0, num_return_sequences=3, max_new_tokens=5)

    assert torch.equal(draw(1), draw(1)) and len(torch.cat([draw(1), draw(2)]).unique(dim=0)) == 6


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (lambda model: {"past_key_values": transformers.DynamicCache()}, "passes a KV cache"),
        (lambda model: {"cache_implementation": "static"}, "cache_implementation='static'"),
        (lambda model: {"use_cache": False}, "use_cache=False"),
        (lambda model: {"num_beams": 2}, "beams"),
        (lambda model: {"prompt_lookup_num_tokens": 2, "past_key_values": transformers.DynamicCache()}, "past_key"),
        (lambda model: {"output_hidden_states": True}, "output_hidden_states"),
        (lambda model: {"generation_config": transformers.GenerationConfig(output_attentions=True)}, "attentions"),
        (lambda model: {"inputs_embeds": model.model.embed_tokens(tokens(1))}, "inputs_embeds"),
        (lambda model: {"position_ids": torch.arange(0, 14, 2)[None]}, "position_ids"),
        (lambda model: {"attention_mask": torch.tensor([[1, 1, 1, 1, 1, 0, 0]])}, "attention mask"),
        (lambda model: {"pad_token_id": int(tokens(1)[0, 3])}, "attention mask"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*past_key_values")
def test_what_the_engine_would_not_honour_runs_in_transformers_own_loop(model, slow, options, reason):
    model.generate(tokens(1), max_new_tokens=1)
    found = model.generate(tokens(1), max_new_tokens=4, **options(model))
    assert torch.equal(found, slow.generate(tokens(1), max_new_tokens=4, **options(slow)))
    assert path(model) == "transformers" and reason in report(model).generate_reason
    assert reason in " ".join(str(report(model)).split())


def test_a_token_outside_the_vocabulary_gets_transformers_error(model):
    with pytest.raises(IndexError):
        model.generate(torch.tensor([[5, 160]]), max_new_tokens=1)


def test_a_hook_runs_for_every_token_and_the_engine_returns_without_it(model):
    calls, expected = [], model.generate(tokens(), max_new_tokens=3)
    with model.model.norm.register_forward_hook(lambda *_: calls.append(1)):
        assert torch.equal(model.generate(tokens(), max_new_tokens=3), expected)
    assert len(calls) == 3 and "hook" in report(model).generate_reason
    assert torch.equal(model.generate(tokens(), max_new_tokens=3), expected) and path(model) == "fused"


def test_adapters_are_not_passed_over(model):
    peft = pytest.importorskip("peft")
    before = model.generate(tokens(), max_new_tokens=4)
    adapted = peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, lora_alpha=64)).eval()
    assert not torch.equal(adapted.generate(tokens(), max_new_tokens=4), before)
    assert path(adapted) == "transformers" and "adapters" in report(adapted).generate_reason
    assert torch.equal(adapted.unload().generate(tokens(), max_new_tokens=4), before)
    assert path(model) == "fused", report(model).generate_reason


def test_a_compiled_model_stays_compiled(model, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function: function)
    model.compile()
    model.generate(tokens(), max_new_tokens=2)
    assert path(model) == "transformers" and "compiled" in report(model).generate_reason


def test_a_processor_may_call_generate_and_keep_inference_tensors(model, slow):
    def answer(model):
        count = torch.zeros(())

        def looking_ahead(ids, scores):
            count.add_(1)
            return scores.scatter(1, model.generate(ids, max_new_tokens=2)[:, -1:], 99.0)

        return model.generate(tokens(), max_new_tokens=3, logits_processor=[looking_ahead]).tolist(), int(count)

    with torch.inference_mode():
        assert answer(model) == answer(slow)
    assert path(model) == "fused"


@pytest.mark.parametrize(("family", "config"), [("llama", {}), ("mistral", {"sliding_window": 6})])
@pytest.mark.parametrize("pages", [None, 3])
@pytest.mark.filterwarnings("ignore:.*past_key_values")
def test_the_cache_that_comes_back_can_be_passed_in_again(runners, family, config, pages, monkeypatch):
    monkeypatch.setattr(AheadRunner, "affordable_pages", lambda self: pages)
    model = apply_quant(lively(family, **config), "int8wo")
    out = model.generate(**padded(), max_new_tokens=6, return_dict_in_generate=True)
    cache = cache_of(out)
    assert path(model) == "fused" and cache.get_seq_length() == 18
    mask = torch.nn.functional.pad(padded()["attention_mask"], (0, 6), value=1)
    found = model.generate(out.sequences, attention_mask=mask, past_key_values=cache, max_new_tokens=5)
    assert torch.equal(found, model.generate(**padded(), max_new_tokens=11))


@pytest.mark.parametrize("case", ["eos", "scores"])
@pytest.mark.parametrize("good_steps", [0, 4])
def test_a_step_that_fails_warns_once_and_the_answer_is_whole(model, slow, case, good_steps, monkeypatch):
    steps, forward = iter(range(good_steps)), AheadRunner.forward
    monkeypatch.setattr(AheadRunner, "forward", lambda *args: (next(steps), forward(*args))[1])
    with pytest.warns(UserWarning, match="the fused step failed") as caught:
        assert_same_output(model.generate, slow.generate, case)
        assert path(model) == "transformers" and "StopIteration" in report(model).generate_reason
        assert_same_output(model.generate, slow.generate, case)
    assert len(caught) == 1


def test_with_no_memory_for_pages_transformers_loop_tries(model, slow, monkeypatch):
    monkeypatch.setattr(AheadRunner, "affordable_pages", lambda self: 0)
    assert_same_output(model.generate, slow.generate, "eos")
    assert "out of memory" in report(model).generate_reason


def run_out(*_):
    raise torch.OutOfMemoryError


def test_an_answer_that_outgrows_the_pages_goes_on_in_transformers_loop(model, slow, monkeypatch):
    monkeypatch.setattr(AheadRunner, "affordable_pages", lambda self: 1)
    ours, theirs = Streamer(), Streamer()
    found = model.generate(tokens(1), max_new_tokens=13, streamer=ours)
    assert torch.equal(found, slow.generate(tokens(1), max_new_tokens=13, streamer=theirs))
    assert ours.pieces == theirs.pieces and "out of memory" in report(model).generate_reason


def test_with_no_memory_to_copy_the_cache_it_is_computed_again(model, slow, monkeypatch):
    monkeypatch.setattr(AheadRunner, "read_kv", run_out)
    ours, theirs = (each.generate(tokens(), max_new_tokens=3, return_dict_in_generate=True) for each in (model, slow))
    assert torch.equal(ours.sequences, theirs.sequences)
    torch.testing.assert_close(cache_of(ours).layers[-1].keys, cache_of(theirs).layers[-1].keys, atol=1e-4, rtol=1e-4)


def test_a_processor_that_runs_out_of_memory_is_not_asked_twice(model):
    calls = []
    with pytest.raises(torch.OutOfMemoryError):
        model.generate(tokens(), max_new_tokens=2, logits_processor=[lambda ids, scores: run_out(calls.append(1))])
    assert calls == [1]


def test_an_embedding_that_is_wrapped_after_a_call_still_generates(model):
    expected = model.generate(tokens(), max_new_tokens=2)
    model.set_input_embeddings(torch.nn.Sequential(model.get_input_embeddings()))
    assert torch.equal(model.generate(tokens(), max_new_tokens=2), expected) and path(model) == "transformers"


@pytest.mark.parametrize("options", [{}, {"max_time": 99.0}, {"max_time": 99.0, "do_sample": True}], ids=str)
def test_logits_that_are_not_finite_are_an_error(model, options):
    model.lm_head.weight.data[9] = torch.nan
    with pytest.raises(RuntimeError, match="NaN or infinite logits"):
        model.generate(tokens(), max_new_tokens=3, **options)


def test_a_pipeline_takes_the_engine(model, slow, runners):
    ours, theirs = (transformers.pipeline("text-generation", each, tokenizer=letters()) for each in (model, slow))
    assert ours("Hello")[0]["generated_text"].startswith("Hello") and path(model) == "fused"
    assert "host" not in report(model).generate_reason
    options = {"do_sample": False, "max_new_tokens": 5, "batch_size": 2}
    assert ours(["Hello", "Hi"], **options) == theirs(["Hello", "Hi"], **options)
    assert path(model) == "fused" and len(runners) == 1


def test_threads_take_turns_at_one_engine(model, slow, runners):
    def answer(model, length):
        streamer = Streamer()
        return model.generate(tokens(1, length), max_new_tokens=6, streamer=streamer).tolist(), streamer.pieces

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(answer, [model] * 8, range(3, 11))) == [answer(slow, length) for length in range(3, 11)]
    assert len(runners) == 1


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.half(),
        lambda model: model.to("meta"),
        lambda model: torch.nn.Sequential(model).bfloat16(),
        aoquant.dequantize,
        lambda model: aoquant.dequantize(model.model.layers[0]),
        lambda model: apply_quant(model, "int8wo", include="lm_head"),
        lambda model: apply_quant(model, None, fast_generate=False),
    ],
)
def test_a_change_of_weights_frees_the_engine_at_once(model, runners, change, no_collector):
    model.generate(tokens(), max_new_tokens=2)
    model.to("cpu").float().generate(tokens(), max_new_tokens=2)
    assert len(runners) == 1 and runners[0]() is not None
    change(model)
    assert runners[0]() is None


@pytest.mark.parametrize("options", [{}, {"return_dict_in_generate": True}, {"use_cache": False}], ids=str)
def test_deleting_the_model_frees_everything_at_once(runners, options, no_collector):
    model = apply_quant(lively("llama"), "int8wo")
    model.generate(tokens(), max_new_tokens=2)
    model.generate(tokens(), max_new_tokens=2, **options)
    held = [*runners, *map(weakref.ref, (model, model.lm_head.weight, model.model.layers[0].mlp.up_proj.weight))]
    del model
    assert [each() for each in held] == [None] * 4


def test_a_model_that_refers_to_itself_is_still_collected(runners):
    model = apply_quant(lively("llama"), "int8wo")
    model.run = model.generate
    model.run(tokens(), max_new_tokens=2)
    del model
    gc.collect()
    assert runners[0]() is None


def test_copies_pickles_and_saves_keep_the_choice_and_hold_no_engine(model, slow, tmp_path):
    expected, names = slow.generate(tokens(), max_new_tokens=3), set(vars(model))
    model.generate(tokens(), max_new_tokens=3)
    assert set(vars(model)) == names
    torch.save(model, file := io.BytesIO())
    model.save_pretrained(tmp_path)
    off = aoquant.AoQuantConfig(fast_generate=False)
    for other, loop in [
        (copy.deepcopy(model), "fused"),
        (torch.load(io.BytesIO(file.getvalue()), weights_only=False), "fused"),
        (pickle.loads(pickle.dumps(slow)), "transformers"),
        (aoquant.load(tmp_path), "fused"),
        (aoquant.load(tmp_path, fast_generate=False), "transformers"),
        (apply_quant(aoquant.load(tmp_path, fast_generate=False), "int8wo"), "transformers"),
        (apply_quant(copy.deepcopy(slow), "int8wo", fast_generate=True), "fused"),
    ]:
        assert path(other) is None
        assert torch.equal(other.generate(tokens(), max_new_tokens=3), expected) and path(other) == loop
    lively("llama").save_pretrained(tmp_path / "float")
    for config, loop in [(aoquant.AoQuantConfig("int8wo"), "fused"), (off, "transformers")]:
        other = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "float", quantization_config=config)
        other.generate(tokens(), max_new_tokens=1)
        assert path(other) == loop


def test_other_models_and_the_signature_are_as_they_were(model, runners):
    other = lively("llama")
    other.generate(tokens(), max_new_tokens=2)
    assert path(other) is None and not runners
    assert "streamer" in inspect.signature(model.generate).parameters and "stopping_criteria" in model.generate.__doc__


def test_on_the_cpu_the_report_says_why_not():
    model = apply_quant(lively("llama"), "int8wo")
    model.generate(tokens(), max_new_tokens=2)
    assert report(model).to_dict()["generate_path"] == "transformers" and "GPU" in report(model).generate_reason


def test_the_choice_must_be_true_or_false():
    for call in (lambda **it: apply_quant(lively("llama"), "int8wo", **it), aoquant.AoQuantConfig):
        with pytest.raises(TypeError, match="fast_generate must be True or False"):
            call(fast_generate="no")


@pytest.mark.parametrize(
    "marlin_device",
    [pytest.param("emulated", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)],
    indirect=True,
)
def test_the_fused_step_gives_the_models_tokens_and_cache_and_is_freed(fused_device, monkeypatch, no_collector):
    if fused_device.type == "cpu":  # few sizes of step, since the emulator compiles each
        monkeypatch.setattr(fast_generate, "Engine", partial(Engine, max_num_seqs=2, max_batch_tokens=16))
    model = build("llama", fused_device)
    mask = torch.tensor([[0, 0, 1, 1, 1], [1] * 5], device=fused_device)
    inputs = {"input_ids": tokens(2, 5).to(fused_device), "attention_mask": mask, "max_new_tokens": 2}
    found = model.generate(**inputs)
    assert path(model) == "fused", report(model).generate_reason
    out = model.generate(**inputs, return_dict_in_generate=True)
    assert path(model) == "fused" and torch.equal(out.sequences, found)

    mask = torch.nn.functional.pad(mask, (0, 1), value=1)
    with torch.no_grad():
        own = model(found[:, :-1], attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0))
    logits = own.logits[:, 4:]
    assert (logits.amax(2) - logits.gather(2, found[:, 5:, None])[..., 0]).max() < 0.03  # the first choice, or a tie
    ours, theirs = (
        torch.stack([each for layer in cache_of(result).layers for each in (layer.keys, layer.values)]).float()
        * mask[:, None, :, None]
        for result in (out, own)
    )
    assert (ours - theirs).norm() < 0.01 * theirs.norm()

    held = weakref.ref(generate_state.ENGINES[model].engine.runner), weakref.ref(model.lm_head.weight)
    del model
    assert [each() for each in held] == [None, None]


@pytest.mark.gpu
def test_a_pipeline_takes_the_fused_step_and_gives_all_memory_back(no_collector):
    def run():
        model = build("llama", "cuda", dtype=torch.bfloat16)
        transformers.pipeline("text-generation", model, tokenizer=letters())("Hello")
        assert path(model) == "fused", report(model).generate_reason
        return model

    run()  # libraries keep workspaces from their first use
    gc.collect()
    before = torch.cuda.memory_allocated()
    model = run().cpu()
    assert torch.cuda.memory_allocated() == before
    model.cuda().generate(tokens().cuda(), max_new_tokens=2)
    del model
    assert torch.cuda.memory_allocated() == before


@pytest.mark.filterwarnings("error:.*without drafts")
@pytest.mark.parametrize("where", ["call", "config", "model's config", "position"])
def test_a_drafter_runs_on_the_engine_also_for_a_batch(model, slow, where):
    inputs, lookup = padded(), {"prompt_lookup_num_tokens": 3}
    options = {"max_new_tokens": 12, "num_assistant_tokens_schedule": "constant", "pad_token_id": 0}
    expected = slow.generate(**inputs, **options)
    if where == "config":
        config = transformers.GenerationConfig(**options, **lookup)
        found = model.generate(**inputs, generation_config=config)
        assert config.prompt_lookup_num_tokens == 3
    elif where == "position":
        found = model.generate(inputs.pop("input_ids"), *[None] * 5, slow, **inputs, **options)
    else:
        vars(model.generation_config).update(lookup if where != "call" else {})
        found = model.generate(**inputs, **options, **(lookup if where == "call" else {}))
    assert torch.equal(found, expected) and path(model) == "fused"
    assert re.search(r"tokens a step, \d+ of [1-9]\d* drafts", report(model).generate_reason)


def test_drafts_that_the_engine_cannot_verify_are_reported(model, slow):
    options = {"max_new_tokens": 4, "no_repeat_ngram_size": 2}
    with pytest.warns(UserWarning, match="without drafts, since .* need the host"):
        found = model.generate(tokens(), prompt_lookup_num_tokens=3, **options)
    assert torch.equal(found, slow.generate(tokens(), **options)) and "lookup: off" in report(model).generate_reason
    slow.generate(tokens(1), max_new_tokens=4, prompt_lookup_num_tokens=3)
    assert (path(slow), report(slow).generate_reason) == ("transformers", "fast_generate=False was given")
