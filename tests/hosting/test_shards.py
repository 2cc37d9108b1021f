"""Loading shard by shard through a loader like an engine's, from float tensors and from checkpoints."""

import json
import random
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

from aoquant import formats, hosting
from aoquant.core.rounding import round_to_nearest
from aoquant.core.scheme import parse
from aoquant.core.spec import Spec
from tests.kernels.cuda.cases import ACT_ORDER, own

INT4, INT8 = own("int4wo-128"), own("int8wo")


@pytest.fixture(autouse=True)
def exact_kernel(monkeypatch):
    from aoquant import kernels

    monkeypatch.setattr(kernels, "_PREFERENCE", [kernels.named("reference")])


def copy_in(param, loaded, first=0, rows=slice(None), columns=slice(None)):
    shard = loaded[rows, columns].contiguous()
    param.data.narrow(0, first, len(shard)).copy_(shard)
    return "done"


def loader(shape, config=None, load=copy_in, **more):
    return hosting.ShardLoader("layer.weight", shape, torch.float32, config, load, **more)


def give(shards, tensor, *args, **kwargs):
    return shards.parameter.weight_loader(shards.parameter, tensor, *args, **kwargs)


def values(shards):
    weight = shards.finish()
    return hosting.linear(torch.eye(weight.shape[1]), weight).T


def checkpoint(folder, weights, format="native", config=None, floats=None):
    writer = formats.plan(format, {name: Spec.of(each) for name, each in weights.items()}, torch.float16)
    tensors = {f"{name}.{key}": each for name in weights for key, each in writer.write(name, weights[name]).items()}
    save_file(tensors := tensors | (floats or {}), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": writer.config}))
    return dict(hosting.read_checkpoint(sorted(tensors.items()), str(folder), config, torch.float32))


@pytest.mark.parametrize("config", ["int4wo-128", "int4wo-32-sym", "int8wo", "nvfp4wo"])
def test_any_slice_has_the_whole_weights_values(config):
    rng, parts = random.Random(0), [torch.randn(48, 400) / 8, torch.randn(16, 400) / 500]
    wholes = [round_to_nearest(each, parse(config)).dequantize() for each in parts]
    for _ in range(6):
        rows, start = slice(rng.randrange(8), rng.randrange(9, 17)), rng.randrange(0, 200, 8)
        columns, height = slice(start, start + rng.randrange(8, 201, 8)), rows.stop - rows.start
        shards = loader((2 * height, columns.stop - start), config)
        assert give(shards, parts[1], height, rows, columns) == give(shards, parts[0], 0, rows, columns) == "done"
        assert values(shards).equal(torch.cat([each[rows, columns] for each in wholes]))


def test_no_float_layer_is_held_and_a_whole_one_is_packed_at_once():
    shards = loader((64, 256), "int4wo-128", output_dim=0)
    assert (shards.parameter.shape, shards.parameter.output_dim) == ((64, 256), 0)
    assert shards.parameter.untyped_storage().nbytes() == 4
    give(shards, torch.randn(64, 256))
    with pytest.raises(ValueError, match="already packed"):
        give(shards, torch.randn(64, 256))
    assert sum(each.nbytes for each in shards.finish().buffers()) < 64 * 256 * 0.6


@pytest.mark.parametrize(("format", "kind"), [("awq", INT4), ("gptq_v2", ACT_ORDER), ("compressed-tensors", INT8)])
@pytest.mark.filterwarnings("ignore:.*reads the checkpoint correctly")
def test_a_checkpoints_codes_are_cut_as_they_are(tmp_path, format, kind):
    weight = kind.weight(64, 384)
    weight = replace(weight, scales=weight.scales.bfloat16().half().to(weight.scales.dtype))
    tensors = checkpoint(tmp_path, {"proj": weight}, format, floats={"proj.bias": torch.ones(64)})
    assert list(tensors) == ["proj.bias", "proj.weight"]
    shards = loader((16, 192))
    give(shards, tensors["proj.weight"].chunk(2)[1], 0, slice(8, 24), slice(192, None))
    assert values(shards).equal(weight.dequantize()[40:56, 192:])
    assert "float" not in shards.finish().description
    # Code that does anything else with it gets its values.
    assert torch.empty(32, 384).copy_(tensors["proj.weight"][32:]).equal(weight.dequantize()[32:])
    with pytest.raises(NotImplementedError, match="in place"):
        tensors["proj.weight"].mul_(2)


def test_shards_of_different_schemes_or_none_are_multiplied_apart(tmp_path):
    weights, plain = {"q": INT4.weight(16, 128), "k": INT8.weight(16, 128)}, torch.randn(128, 16)
    tensors, shards = checkpoint(tmp_path, weights | {"t": (turned := INT8.weight(128, 16))}), loader((64, 128))
    for index, each in enumerate([tensors["q.weight"], tensors["k.weight"], plain.T, tensors["t.weight"].T]):
        give(shards, each, 16 * index)
    assert values(shards).equal(
        torch.cat([*(w.dequantize() for w in weights.values()), plain.T, turned.dequantize().T])
    )


def test_experts_arrive_in_any_order_or_all_at_once():
    stack, ids, x = torch.randn(3, 32, 64), torch.tensor([[2, 0, 1]]), torch.randn(1, 64)
    singly = loader(stack.shape, "int4wo-32", lambda param, loaded, index: param.data[index].copy_(loaded))
    at_once = loader(stack.shape, "int4wo-32", lambda param, loaded: param.data.copy_(loaded[..., 64:]))
    for index in 2, 0, 1:
        give(singly, stack[index], index)
    give(at_once, torch.cat([torch.randn_like(stack), stack], 2))
    down, shares = hosting.pack(torch.randn(3, 64, 16), "int8wo"), torch.rand(1, 3)
    expected = hosting.moe(x, ids, shares, hosting.pack(stack, "int4wo-32"), down)
    assert all(hosting.moe(x, ids, shares, each.finish(), down).equal(expected) for each in (singly, at_once))


def test_a_config_string_and_a_checkpoint(tmp_path):
    weight = INT8.weight(16, 128)
    with pytest.warns(UserWarning, match="rounded again"):
        tensors = checkpoint(tmp_path, {"proj": weight}, config="int4wo-32")
    give(shards := loader((16, 128), "int4wo-32"), tensors["proj.weight"])
    assert values(shards).equal(round_to_nearest(weight.dequantize(), parse("int4wo-32")).dequantize())
    with pytest.raises(ValueError, match="already int4wo-128"):
        checkpoint(tmp_path, {"proj": INT4.weight(16, 128)}, config="int4wo-32")
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(ValueError, match="--torchao-config"):
        list(hosting.read_checkpoint([], str(tmp_path), None, torch.float32))


@pytest.mark.parametrize(
    ("load", "problem"),
    [
        (lambda param, loaded: param.data.copy_(loaded.T), "transposes"),
        (lambda param, loaded: param.data.copy_(2 * loaded), "computes"),
        (lambda param, loaded: param.data.copy_(loaded.mul_(2)), "computes"),
        (lambda param, loaded: param.data.zero_(), "pads"),
        (lambda param, loaded: param.data.copy_(loaded[:1]), "computes"),
        (lambda param, loaded: param.data[:, :16].copy_(loaded[:, :16]), "some of its columns"),
        (lambda param, loaded: [param.data[:20].copy_(loaded[:20]), param.data[19:].copy_(loaded[19:])], "twice"),
        (lambda param, loaded: param.data[:20].copy_(loaded[:20]), "12 of its rows were not in the checkpoint"),
    ],
)
def test_a_loader_that_cannot_be_followed_is_an_error(load, problem):
    with pytest.raises(ValueError, match=f"cannot load layer.weight: .*{problem}"):
        give(shards := loader((32, 32), "int8wo", load), torch.randn(32, 32))
        shards.finish()


def test_dummy_weights_need_no_shards():
    assert values(loader((16, 64), "int4wo-32", dummy=True)).std() > 0


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8, torch.int32])
def test_codes_that_bypassed_read_checkpoint_are_not_taken_for_values(dtype):
    with pytest.raises(ValueError, match="codes without their scales"):
        give(loader((16, 128), "int4wo-128"), torch.ones(16, 128).to(dtype))
