"""What each rank runs. Every rank has the same seed, and so builds the same whole model to compare with."""

import copy
import re
import warnings
from types import MethodType

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.functional import rms_norm

import aoquant
from aoquant import ColumnParallelLinear, RowParallelLinear, shard
from aoquant.core.scheme import parse
from aoquant.nn.tensor import QuantTensor
from tests.checkpoint.checkpoints import assert_close, quantized
from tests.parallel.world import ROOT
from tests.tiny_models import outputs, tiny, tokens
from tests.weights import exact, random_weight


def _matrix(string, rows, columns, reordered):
    if string is None:
        return (matrix := torch.randn(rows, columns)), matrix.double()
    return (weight := random_weight(parse(string), rows, columns, reordered=reordered)), exact(weight)


def column_layer(group, string, reordered):
    weights, values = zip(*(_matrix(string, rows, 256, reordered) for rows in (320, 80, 80)), strict=True)
    biases, x = [torch.randn(320), None, torch.randn(80)], torch.randn(2, 40, 256)
    expected = [x.double() @ v.T + (0 if b is None else b) for v, b in zip(values, biases, strict=True)]
    options = {"group": group, "pieces": 5, "dtype": torch.float32}
    assert_close(ColumnParallelLinear(weights, biases, gather_output=True, **options)(x), torch.cat(expected, -1))
    own = torch.arange(5).tensor_split(group.size())[group.rank()]
    column = ColumnParallelLinear(weights, biases, **options)
    for part, whole in zip(column(x).split(column.output_sizes, -1), expected, strict=True):
        assert_close(part, whole.unflatten(-1, (5, -1))[..., own, :].flatten(-2))


def row_layer(group, string, reordered):
    for width, pieces in ((1408, None), (640, None), (128, None), (200, 5)):
        (weight, values), bias, x = _matrix(string, 48, width, reordered), torch.randn(48), torch.randn(80, width)
        row = RowParallelLinear(weight, bias, group=group, pieces=pieces, dtype=torch.float32)
        assert_close(row(x[:, row.input_range]), x.double() @ values.T + bias)


def layer_refusals(group):
    weight, matrix = random_weight(parse("int8wo"), 64, 64), torch.randn(96, 96)
    for message, build in {
        "sizes that work are 1 to 2": lambda: ColumnParallelLinear(weight, group=group, dtype=torch.float32),
        "2 pieces cannot be split across 3": lambda: RowParallelLinear(matrix, group=group, pieces=2),
        "do not divide into 5 equal": lambda: RowParallelLinear(matrix, group=group, pieces=5),
        "Give dtype=": lambda: RowParallelLinear(weight, group=group),
        "whole bias": lambda: RowParallelLinear(matrix, torch.zeros(1), group=group),
        "2 matrices and 1 biases": lambda: ColumnParallelLinear([matrix, matrix], matrix[0], group=group),
        "one input": lambda: ColumnParallelLinear([matrix, matrix[:, :8]], group=group),
        "but got 96": lambda: RowParallelLinear(matrix, group=group)(matrix),
    }.items():
        with pytest.raises(ValueError, match=message):
            build()
    for gather_output in (False, True):
        with torch.enable_grad(), pytest.raises(NotImplementedError, match="no gradients"):
            column = ColumnParallelLinear(matrix, group=group, gather_output=gather_output)
            column(torch.randn(96, requires_grad=True)).sum().backward()


def traced_layers(group):
    (up, up_values), (down, down_values) = (_matrix("int4wo-32", 128, 128, True) for _ in range(2))
    options = {"group": group, "dtype": torch.float32}
    layers = torch.nn.Sequential(
        ColumnParallelLinear(up, **options),
        RowParallelLinear(down, **options),
        ColumnParallelLinear(up, gather_output=True, **options),
    )
    x = torch.randn(80, 128)
    out = torch.compile(layers, fullgraph=True, backend="aot_eager")(x)
    assert_close(out, x.double() @ up_values.T @ down_values.T @ up_values.T)


def documented_example(group):
    example = re.search(r"## Layers.*?```python\n(.*?)```", (ROOT / "docs/parallel.md").read_text(), re.S)[1]
    with pytest.MonkeyPatch.context() as patch:  # these ranks have their group already, and go on using it
        patch.setattr(dist, "init_process_group", lambda backend: None)
        patch.setattr(dist, "destroy_process_group", lambda: None)
        exec(example, {})


def _pair(group, family, string, ep_size=1, **config):
    # The CPU kernel rounds a few rows to bfloat16, which would hide small faults.
    whole = aoquant.apply_quant(tiny(family, **config), string, kernel=string and "reference")
    return whole, shard(copy.deepcopy(whole), group, ep_size=ep_size)


def same_logits(group, family, string, ep_size, config):
    whole, part = _pair(group, family, string, ep_size, **config)
    sums = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "all_reduce", lambda *a, real=dist.all_reduce, **k: sums.append(real(*a, **k)))
        assert_close(outputs(part), outputs(whole))
    assert len(sums) == 2 * whole.config.num_hidden_layers
    for name, parameter in part.named_parameters():
        if re.search("(?<!_a)_proj(.weight)?$", name):
            assert isinstance(parameter, QuantTensor) == bool(string)
            assert parameter.numel() < whole.get_parameter(name).numel()


def same_tokens(group, family, ep_size):
    whole, part = _pair(group, family, "int4wo-32", ep_size)
    options = {"max_new_tokens": 5, "do_sample": False}
    expected = whole.generate(tokens(), **options)
    assert torch.equal(part.generate(tokens(), **options), expected)
    assert torch.equal(aoquant.Decoder(part).generate(tokens(), **options), expected)
    part.set_attn_implementation("eager")
    assert_close(outputs(part), outputs(whole))


def compiled_decoder(group, family, ep_size):
    whole, part = _pair(group, family, "int4wo-32", ep_size, num_hidden_layers=1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "compile", lambda f, real=torch.compile, **_: real(f, fullgraph=True, backend="aot_eager"))
        decoder = aoquant.Decoder(part, 32, compile=True)
        out = decoder.generate(tokens(), max_new_tokens=4)
    assert decoder.path == "compiled", decoder.reason
    assert torch.equal(out, whole.generate(tokens(), max_new_tokens=4))


def sampled(group):
    model = tiny("llama")
    torch.manual_seed(group.rank())
    shard(model, DeviceMesh.from_group(group, "cpu"))
    return model.generate(tokens(), max_new_tokens=8, do_sample=True).tolist()


def alone_in_a_graph(group, device):
    """The first rank decodes in a group of its own. On a CPU, which has no graphs, this only tries the test."""
    on_gpu = device != "cpu"
    own = dist.new_group([0], backend="nccl" if on_gpu else "gloo")
    if group.rank():
        return
    whole = aoquant.apply_quant(tiny("llama", torch.bfloat16).to(device), "int4wo-128")
    decoder, capturing = aoquant.Decoder(shard(copy.deepcopy(whole), own), 32, compile=False), []

    def all_reduce(*args, real=dist.all_reduce, **options):
        capturing.append(not on_gpu or torch.cuda.is_current_stream_capturing())
        return real(*args, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "all_reduce", all_reduce)
        decoder.generate(tokens(1), max_new_tokens=6, eos_token_id=[])
        assert any(capturing)
        capturing.clear()
        out = decoder.generate(tokens(1), max_new_tokens=6, eos_token_id=[])
    assert decoder.path == ("fused" if on_gpu else "paged"), decoder.reason
    assert len(capturing) == (0 if on_gpu else 2 * 2 * 6)  # two sums in each of two layers, which a graph replays
    # Rounding may tip a near tie, so each token need only be about the whole model's best.
    logits = outputs(whole, out[:, :-1])[0, -6:].float()
    assert (logits.amax(1) - logits.gather(1, out[0, -6:, None])[:, 0] <= 0.1 * logits.std()).all()


def own_kernels(group, string, family="qwen2_moe", ep_size=1, device="cpu"):
    # Every expert is chosen, so that rounding cannot change the routing.
    whole = aoquant.apply_quant(tiny(family, torch.bfloat16, num_experts_per_tok=4).to(device), string)
    part = shard(copy.deepcopy(whole), group, ep_size=ep_size)
    assert_close(outputs(part), outputs(whole))
    report = aoquant.report(part)
    assert {weight.kernel for weight in report.weights} == {"cpu" if device == "cpu" else "marlin", None}
    assert ("round differently" in str(report)) == ("dq" in string)


def model_refusals(group, folder):
    narrow = {"intermediate_size": 64}
    adapted = tiny("llama")
    adapted.model.layers[1].mlp.up_proj.lora_A = torch.nn.Linear(128, 4)
    for model, ep_size, message in [
        (tiny("llama", num_attention_heads=2), 1, "self_attn has 2 heads.* tp_size that work are 1 to 2"),
        (tiny("llama", **narrow), 1, "mlp has intermediate size 64.* 1 to 2"),
        (tiny("mixtral", **narrow), 1, "4 experts of intermediate size 64.* ep_size that work are 2, 4"),
        (tiny("mixtral"), 3, "ep_size that work are 1, 2, 4"),
        (tiny("llama"), 2, "no experts"),
        (tiny("gpt2"), 1, "GPT2LMHeadModel cannot be split.* device_map"),
        (adapted, 1, "layers.1.mlp.up_proj.lora_A"),
    ]:
        before = outputs(model)
        with pytest.raises(ValueError, match=message):
            shard(model, group, ep_size=ep_size)
        assert torch.equal(outputs(model), before)
    model = shard(tiny("llama"), group)
    for misuse in (
        lambda: shard(model, group),
        lambda: aoquant.apply_quant(model, "int8wo"),
        lambda: aoquant.save(model, folder),
        lambda: model.save_pretrained(folder),
    ):
        with pytest.raises(ValueError, match="one rank's shards"):
            misuse()
    with torch.enable_grad(), pytest.raises(NotImplementedError, match="no gradients"):
        model(tokens()).logits.sum().backward()


def loaded(group, folder, string, ep_size, expected):
    options = {"torchao_config": string, "kernel": "reference", "device_map": "cpu"}
    part = aoquant.load(folder, tp_size=group.size(), ep_size=ep_size, **options)
    whole = aoquant.load(folder, **options)
    assert_close(outputs(part), outputs(whole) if expected is None else torch.tensor(expected))
    # Splitting in memory must come to the very same slices.
    shard(whole, group, ep_size=ep_size)
    assert quantized(part).keys() == quantized(whole).keys()
    assert all(tensor.unpack().same_as(whole.get_parameter(name).unpack()) for name, tensor in quantized(part).items())
    assert torch.equal(outputs(part), outputs(whole))
    return " ".join(aoquant.report(part).notes)


def loaded_bytes(group, folder, string):
    """What this rank holds of the split layers, over its even share. Storage counts, as a view would hide the rest."""

    def held(model):
        inner = [each for tensor in quantized(model).values() for each in tensor.packed if each is not None]
        return sum(each.untyped_storage().nbytes() for each in inner)

    part = aoquant.load(folder, torchao_config=string, tp_size=group.size(), device_map="cpu")
    return held(part) * group.size() / held(aoquant.load(folder, torchao_config=string))


def loaded_on_its_own_kernel(group, folder, device):
    part = aoquant.load(folder, tp_size=group.size(), device_map=device)
    assert {tensor.kernel for tensor in quantized(part).values()} == {"cpu" if device == "cpu" else "marlin"}
    assert_close(outputs(part), outputs(aoquant.load(folder, device_map=device, kernel="reference")))


def compiled_exchange(group, folder):
    part = aoquant.load(folder, tp_size=group.size(), device_map="cpu", kernel="reference")
    layer = part.model.layers[0].self_attn.o_proj
    x = torch.randn(3, part.model.layers[0].self_attn.q_proj.out_features)
    assert hasattr(layer, "stored_inputs")
    assert_close(torch.compile(lambda x: layer(x), fullgraph=True, backend="aot_eager")(x), layer(x))


def patched(group, fault):
    """A model whose own code does what a split cannot follow. Returns the warnings, notes and number of sums."""
    whole = tiny("qwen2_moe", num_hidden_layers=1, hidden_size=256)
    layer = whole.model.layers[0]
    change = {
        "norm over all heads": lambda x, _: rms_norm(x, x.shape[-1:]),
        "factor for each input": lambda x, _: x * torch.arange(x.shape[-1]),
        "reads a matrix": lambda x, attention: x + attention.q_proj.weight.mean(),
        "norm after the experts": None,
    }[fault]
    module = layer.self_attn if change else layer.mlp

    def forward(self, *args, **options):
        if change is None:
            return rms_norm(out := type(self).forward(self, *args, **options), out.shape[-1:])
        with self.o_proj.register_forward_pre_hook(lambda _, x: change(x[0], self)):
            return type(self).forward(self, *args, **options)

    module.forward = MethodType(forward, module)
    expected, sums = outputs(whole), []
    with warnings.catch_warnings(record=True) as caught, pytest.MonkeyPatch.context() as patch:
        warnings.simplefilter("always")
        shard(whole, group)
        patch.setattr(dist, "all_reduce", lambda *a, real=dist.all_reduce, **k: sums.append(real(*a, **k)))
        assert_close(outputs(whole), expected)
    return " ".join(str(warning.message) for warning in caught), " ".join(aoquant.report(whole).notes), len(sums)


def real_logits(group, name, string, ep_size):
    options = {"torchao_config": string, "kernel": "reference", "device_map": "cpu", "dtype": "float32"}
    part, ids = aoquant.load(name, tp_size=group.size(), ep_size=ep_size, **options), tokens(1, 12)
    out = outputs(part, ids)
    if group.rank() == 0:
        expected = outputs(aoquant.load(name, **options), ids)
        assert_close(out, expected)
        return ((out - expected).norm() / expected.norm()).item()


def load_refusals(group, llama, gpt2):
    for folder, options, message in [
        (llama, {"tp_size": 2}, "needs 2 processes, and there are 3"),
        (llama, {}, "2 heads.* 1 to 2"),
        (llama, {"device_map": "balanced"}, "this rank's device"),
        (gpt2, {}, "GPT2LMHeadModel cannot be split"),
    ]:
        with pytest.raises(ValueError, match=message):
            aoquant.load(folder, **{"tp_size": 3, "device_map": "cpu"} | options)
