"""A save that lands during a load gives the old model, the new one or an error, and never a mix."""

import itertools
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

import aoquant
from aoquant.checkpoint.convert import convert
from aoquant.checkpoint.load import hf_quantizer, loader
from aoquant.hub import repo, tensor_files
from tests.tiny_models import outputs, tiny

CHANGED = "changed while the checkpoint was being read"
READERS = {
    "load": lambda folder: aoquant.load(folder),
    "from_pretrained": lambda folder: transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=aoquant.AoQuantConfig("int8wo")
    ),
    "quantize": lambda folder: convert(folder, folder.parent / "out", torchao_config="int8wo"),
}


@pytest.fixture(scope="module")
def models():
    """Of the same shapes, so that any mix of their configs and shards would load."""
    return [tiny("llama", num_hidden_layers=1, rms_norm_eps=eps) for eps in (1e-6, 1e-2)]


@pytest.mark.parametrize(
    ("reader", "owner", "function", "call"),
    [
        ("load", loader, "read_config", 1),
        ("load", repo, "weights", 1),
        ("load", tensor_files.Files, "_read_header", 2),
        ("load", tensor_files.Files, "read", 5),
        ("from_pretrained", hf_quantizer.Quantizer, "update_device_map", 1),
        ("from_pretrained", tensor_files.Files, "read", 5),
        ("quantize", tensor_files.Files, "read", 1),
        ("quantize", tensor_files.Files, "read", 5),
    ],
)
@pytest.mark.parametrize("save", [aoquant.save, transformers.PreTrainedModel.save_pretrained])
def test_a_save_at_each_step(tmp_path, monkeypatch, models, reader, owner, function, call, save):
    folder, calls, original = tmp_path / "model", itertools.count(1), getattr(owner, function)
    save(models[0], folder, max_shard_size="200KB")

    def interrupted(*args, **kwargs):
        if next(calls) == call:
            with ThreadPoolExecutor(1) as pool:
                pool.submit(save, models[1], folder, max_shard_size="200KB").result()
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, function, interrupted)
    with pytest.raises(ValueError, match=CHANGED):
        READERS[reader](folder)
    assert not (tmp_path / "out").exists()


def test_loads_beside_a_thread_that_keeps_saving(tmp_path, models):
    aoquant.save(models[0], tmp_path, max_shard_size="200KB")
    expected, done = [outputs(model) for model in models], threading.Event()

    def keep_saving():
        for model in itertools.cycle(models):
            aoquant.save(model, tmp_path, max_shard_size="200KB")
            if done.wait(0.05):
                return

    with ThreadPoolExecutor(1) as pool:
        saving = pool.submit(keep_saving)
        try:
            for _ in range(20):
                try:
                    found = outputs(aoquant.load(tmp_path))
                except ValueError as error:
                    assert CHANGED in str(error) or "a save into" in str(error)
                else:
                    assert any(torch.equal(found, each) for each in expected)
        finally:
            done.set()
        saving.result()
    assert any(torch.equal(outputs(aoquant.load(tmp_path)), each) for each in expected)


def test_other_files_may_change(tmp_path, monkeypatch, models):
    models[0].save_pretrained(tmp_path)
    read = tensor_files.Files.read

    def busy(*args):
        (tmp_path / "results.json").write_text("{}")
        shutil.copyfile(tmp_path / "model.safetensors", tmp_path / "adapter_model.safetensors")
        return read(*args)

    monkeypatch.setattr(tensor_files.Files, "read", busy)
    assert torch.equal(outputs(aoquant.load(tmp_path)), outputs(models[0]))


def test_a_config_that_the_caller_edited_and_saved_is_not_stale(tmp_path, models):
    models[0].save_pretrained(tmp_path)
    settings = aoquant.AoQuantConfig("int8wo")
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    config.rms_norm_eps = 0.5
    config.save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, config=config, quantization_config=settings)
    assert model.config.rms_norm_eps == 0.5


def test_a_save_that_was_killed_among_its_renames(tmp_path, models):
    workspace = tmp_path / ".aoquant-saving"
    for model, name in zip(models, ("old", "new"), strict=True):
        model.save_pretrained(workspace / name)
    with pytest.raises(ValueError, match=r"cut short.*get the old checkpoint back"):
        aoquant.load(tmp_path)
