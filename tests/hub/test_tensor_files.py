import json
import os

import pytest
import torch
import transformers
from safetensors.torch import save_file

import aoquant
from aoquant.hub import tensor_files
from tests.tiny_models import tiny


def test_reads_what_safetensors_wrote(tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_files, "_CHUNK", 7)
    dtypes = [torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.int32, torch.uint8, torch.bool]
    shapes = [(), (0, 3), (5,), (3, 4, 5)]
    tensors = {f"{dtype}{shape}": (torch.rand(shape) * 9).to(dtype) for dtype in dtypes for shape in shapes}
    save_file(tensors, tmp_path / "a.safetensors", {"note": "kept"})
    opened = tensor_files.Files([tmp_path / "a.safetensors"])
    assert opened.metadata == {"note": "kept"}
    for key, tensor in tensors.items():
        assert opened.read(key).dtype == tensor.dtype and torch.equal(opened.read(key).double(), tensor.double())
        assert torch.equal(opened.read(key, dtype=torch.float64), tensor.double())
        if tensor.ndim == 3:
            assert torch.equal(opened.read(key, index=2).double(), tensor[2].double())


@pytest.mark.parametrize("gap", [0, 512])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_boxes(tmp_path, monkeypatch, gap, dtype):
    monkeypatch.setattr(tensor_files, "_CHUNK", 1000)
    monkeypatch.setattr(tensor_files, "_GAP", gap)
    save_file({"a": (tensor := torch.randn(9, 7, 3))}, tmp_path / "a.safetensors")
    opened, everything = tensor_files.Files([tmp_path / "a.safetensors"]), slice(None)
    for box in ([slice(2, 5)], [slice(1, 9), slice(2, 3)], [everything, slice(1, 9)], [slice(3, 4), everything]):
        assert torch.equal(opened.read("a", dtype=dtype, box=box), tensor[*box].to(dtype))
        assert torch.equal(opened.read("a", dtype=dtype, index=8, box=box), tensor[8, *box].to(dtype))
    os.truncate(tmp_path / "a.safetensors", (tmp_path / "a.safetensors").stat().st_size - 4)
    with pytest.raises(ValueError, match="truncated while a"):
        opened.read("a", box=[everything, slice(5, 7)])


def test_a_file_cut_anywhere_is_refused(tmp_path):
    path = tmp_path / "a.safetensors"
    save_file({"first": torch.ones(4), "second": torch.ones(4)}, path)
    size, opened = path.stat().st_size, tensor_files.Files([path])
    for length in reversed(range(size)):
        os.truncate(path, length)
        lost = "end of second" if length >= size - 16 else "end of first" if length >= size - 32 else "its header"
        with pytest.raises(ValueError, match=rf"a\.safetensors is truncated.*{lost}"):
            tensor_files.Files([path])
    with pytest.raises(ValueError, match="truncated while second"):
        opened.read("second")


def write_index(folder, weight_map):
    (folder / tensor_files.INDEX).write_text(json.dumps({"weight_map": weight_map}))


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda folder, shard: shard.unlink(), r"00002-of-\d+\.safetensors is missing, and with it model\."),
        (lambda folder, shard: shard.write_text("version https://git-lfs"), "Git LFS pointer"),
        (lambda folder, shard: shard.write_bytes(b"\2\0\0\0\0\0\0\0[]"), "damaged header"),
        (lambda folder, shard: shard.write_bytes(min(folder.glob("*.safetensors")).read_bytes()), "is in both"),
        (lambda folder, shard: (folder / tensor_files.INDEX).unlink(), "has shards such as"),
        (lambda folder, shard: (folder / tensor_files.INDEX).write_text("{"), "not valid JSON"),
        (lambda folder, shard: write_index(folder, {"a": "../model.safetensors"}), "not a file in its folder"),
        (lambda folder, shard: (folder / "config.json").unlink(), "has no config.json"),
        (lambda folder, shard: (folder / "generation_config.json").write_text("{"), "generation_config.json is not"),
    ],
)
def test_damaged_folders(tmp_path, harm, message):
    tiny("llama").save_pretrained(tmp_path, max_shard_size="300KB")
    harm(tmp_path, sorted(tmp_path.glob("*.safetensors"))[1])
    with pytest.raises(ValueError, match=message):
        aoquant.load(tmp_path)


def test_no_pickle_is_opened(tmp_path, monkeypatch):
    model = tiny("llama")
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("the pickle was opened"))
    with pytest.raises(ValueError, match=r"pytorch_model\.bin is a pickle"):
        aoquant.load(tmp_path)
    with pytest.raises(ValueError, match=r"pytorch_model\.bin is a pickle"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=aoquant.AoQuantConfig("int8wo"))


def test_names_that_are_no_model(tmp_path):
    (tmp_path / "file").touch()
    for name, error, message in (
        (tmp_path / "absent", FileNotFoundError, "there is no folder"),
        ("", FileNotFoundError, "there is no folder"),
        (tmp_path / "file", NotADirectoryError, "Give the folder"),
        (torch.nn.Linear(1, 1), TypeError, "use apply_quant"),
    ):
        with pytest.raises(error, match=message):
            aoquant.load(name)
