"""A quantized model in lm-evaluation-harness, which is not among the test dependencies: `pip install lm-eval`."""

import json

import pytest
import torch

import aoquant
from tests.pretrained import language_model, letter_tokenizer

QUESTIONS = [("Two and two are", ["four", "five"]), ("The sky is", ["green", "blue"])]


@pytest.mark.slow
@pytest.mark.parametrize("config", ["int4wo-64", "auto-5bit"])
def test_the_harness_scores_and_generates_with_the_quantized_weights(config, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    lm_eval = pytest.importorskip("lm_eval")
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    records = (json.dumps({"question": question, "choices": choices, "answer": 0}) for question, choices in QUESTIONS)
    (tmp_path / "data.jsonl").write_text("\n".join(records))
    source = {"data_files": {"test": str(tmp_path / "data.jsonl")}, "cache_dir": str(tmp_path / "cache")}
    common = {"dataset_path": "json", "dataset_kwargs": source, "test_split": "test", "doc_to_text": "question"}
    tasks = {
        "pick": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "answer"},
        "write": {"doc_to_target": "{{choices[0]}}", "generation_kwargs": {"until": ["\n"], "max_gen_toks": 4}},
    }
    for name, task in tasks.items():
        metric = {"metric": "acc" if name == "pick" else "exact_match", "aggregation": "mean", "higher_is_better": True}
        (tmp_path / f"{name}.yaml").write_text(json.dumps({"task": name, "metric_list": [metric], **common, **task}))

    folder = language_model(tmp_path / "model", tie_word_embeddings=True, initializer_range=0.1)
    model, tokenizer = aoquant.load(folder, torchao_config=config, kernel="reference"), letter_tokenizer()
    plan = aoquant.report(model).plan
    manager = TaskManager(include_path=str(tmp_path), include_defaults=False)
    harness = HFLM(model, tokenizer=tokenizer, batch_size=2)
    samples = lm_eval.simple_evaluate(harness, tasks=list(tasks), task_manager=manager)["samples"]

    assert aoquant.report(model).plan == plan
    for (question, choices), picked, written in zip(QUESTIONS, samples["pick"], samples["write"], strict=True):
        for choice, (score, _) in zip(choices, picked["filtered_resps"], strict=True):
            ids = torch.tensor([tokenizer(f"{question} {choice}")["input_ids"]])
            logs = model(ids).logits[0, :-1].log_softmax(1).gather(1, ids[0, 1:, None])
            assert score == pytest.approx(logs[len(question) - 1 :].sum().item(), abs=1e-3)
        prompt = torch.tensor([tokenizer(question)["input_ids"]])
        answer = model.generate(prompt, max_new_tokens=4, do_sample=False)[0, len(question) :]
        assert written["filtered_resps"] == [tokenizer.decode(answer, skip_special_tokens=True)]
