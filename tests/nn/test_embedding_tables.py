"""Quantized embedding tables, from each kernel's rows to a checkpoint."""

import copy
import io
import json
import re

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import aoquant
from aoquant.core.scheme import STRINGS
from aoquant.core.spec import Spec
from aoquant.kernels import KERNELS
from aoquant.kernels.base import Packed
from aoquant.nn.tensor import QuantTensor
from tests.kernels import fake_cuda
from tests.kernels.test_contract import FROM_CHECKPOINTS, OWN, REFUSES
from tests.spy import DEVICES
from tests.tiny_models import outputs, tiny, tokens
from tests.weights import exact, random_weight


class Largest(TorchDispatchMode):
    """The size of the largest tensor that is made, views aside."""

    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        if isinstance(out, torch.Tensor) and not func.is_view:
            self.elements = max(self.elements, out.numel())
        return out


@pytest.mark.parametrize("name", KERNELS)
def test_every_kernel_picks_exact_rows_and_touches_no_others(name, monkeypatch):
    fake_cuda.pretend(monkeypatch)
    kernel = KERNELS[name]
    for number, scheme in enumerate(OWN + FROM_CHECKPOINTS):
        if REFUSES.get(name, lambda _: False)(scheme):
            continue
        for shape, odd in (((203, 577), number % 2), ((130, 256), 1 - number % 2)):
            weight = random_weight(scheme, *shape, scale_dtype=torch.float16 if odd else None, reordered=odd)
            packed, spec, ids = kernel.pack(weight), Spec.of(weight), torch.randperm(shape[0]).repeat(2)
            assert kernel.rows(packed, spec, ids).same_as(weight.rows(ids)), (scheme, shape)
            with Largest() as largest:
                assert kernel.rows(packed, spec, ids[:1]).same_as(weight.rows(ids[:1]))
            assert 0 < largest.elements <= 2 * shape[1]


@pytest.mark.parametrize(("name", "string"), [(name, "int4wo-64") for name in ("marlin", "tinygemm", "reference")])
def test_picking_rows_reads_no_value_on_the_host(name, string, monkeypatch):
    fake_cuda.pretend(monkeypatch)
    weight = random_weight(STRINGS[string], 40, 256)
    packed = Packed._make(None if part is None else part.to("meta") for part in KERNELS[name].pack(weight))
    rows = KERNELS[name].rows(packed, Spec.of(weight), torch.zeros(3, dtype=torch.long, device="meta"))
    assert rows.dequantize().shape == (3, 256)


def table(string="int4wo-32", device="cpu", dtype=torch.bfloat16):
    weight = random_weight(STRINGS[string], 50, 96, device=device)
    return QuantTensor.from_weight(weight, dtype), exact(weight).to(dtype)


@pytest.mark.parametrize("device", DEVICES)
def test_a_lookup_gives_the_float_rows(device):
    weight, values = table(device=device)
    for shape in [(), (0,), (2, 0), (5,), (2, 3, 4)]:
        for dtype in (torch.int32, torch.int64):
            ids = torch.randint(50, shape, dtype=dtype, device=device)
            assert torch.equal(nn.functional.embedding(ids, weight, padding_idx=0), values[ids])
    with torch.inference_mode():
        assert torch.equal(torch.embedding(weight, ids.mT), values[ids.mT])


@pytest.mark.gpu
@pytest.mark.parametrize("string", ["int4wo-128", "int8wo"])
def test_a_lookup_is_captured_in_a_cuda_graph(string):
    weight, values = table(string, "cuda")
    ids, graph = torch.zeros(2, dtype=torch.long, device="cuda"), torch.cuda.CUDAGraph()
    nn.functional.embedding(ids, weight)
    with torch.cuda.graph(graph):
        out = nn.functional.embedding(ids, weight)
    ids.copy_(torch.tensor([49, 17]))
    graph.replay()
    assert torch.equal(out, values[ids])


def test_bad_lookups_are_refused():
    weight, _ = table()
    for row in (-1, 50):  # the kernel's padding has a row 50
        with pytest.raises(IndexError, match="table of 50 rows"):
            nn.functional.embedding(torch.tensor([3, row]), weight)
    with pytest.raises(RuntimeError, match="int32 or int64"):
        nn.functional.embedding(torch.tensor([3.0]), weight)
    with pytest.raises(NotImplementedError, match="rows of one matrix"):
        nn.functional.embedding(torch.tensor([3]), weight.T)


def test_a_lookup_compiles_whole():
    module, ids = aoquant.apply_quant(nn.Sequential(nn.Embedding(50, 64)), {"0": "int4wo-32"}), torch.tensor([[4, 49]])
    assert torch.equal(torch.compile(module, backend="aot_eager", fullgraph=True)(ids), module(ids))


def test_a_table_that_its_module_reads_or_rewrites_stays_float():
    class Sliced(nn.Embedding):
        def forward(self, length):
            return self.weight[:length]

    for module, reason in ((Sliced(8, 32), "reads the weight"), (nn.Embedding(8, 32, max_norm=1), "embedding table")):
        with pytest.raises(ValueError, match=reason):
            aoquant.apply_quant(nn.Sequential(module), {"0": "int8wo"})


def is_one_tensor(model):
    weight = model.get_input_embeddings().weight
    return isinstance(weight, QuantTensor) and model.get_output_embeddings().weight is weight


@pytest.mark.parametrize(("family", "name"), [("llama", "embed_tokens"), ("gemma", "embed_tokens"), ("gpt2", "wte")])
def test_a_tied_pair_stays_one_tensor_through_copies_and_checkpoints(family, name, tmp_path):
    plan, model = {"*": "int4wo-64", name: "int8wo"}, tiny(family, tie_word_embeddings=True)
    model.save_pretrained(tmp_path / "float")
    expected = outputs(aoquant.apply_quant(model, plan))
    with pytest.warns(UserWarning, match="load this checkpoint with aoquant.load"):
        aoquant.save(model, tmp_path / "out")
    torch.save(model, pickled := io.BytesIO())
    pickled.seek(0)
    twins = [copy.deepcopy(model), torch.load(pickled, weights_only=False), aoquant.load(tmp_path / "out")]
    for twin in [model, *twins, aoquant.load(tmp_path / "float", torchao_config=plan)]:
        assert is_one_tensor(twin) and torch.equal(outputs(twin), expected)
        assert aoquant.report(twin).bytes_after == aoquant.report(model).bytes_after
    assert is_one_tensor(twins[0].to(torch.bfloat16))

    groups = json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]["config_groups"]
    (target,) = groups["group_1"]["targets"]
    assert re.match(target.removeprefix("re:"), f"{model.base_model_prefix}.{name}")
    aoquant.dequantize(model)
    assert model.get_input_embeddings().weight is model.get_output_embeddings().weight
    torch.testing.assert_close(outputs(model), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
def test_the_decoder_runs_a_quantized_table_among_mixed_schemes(device):
    model = tiny("llama", torch.bfloat16 if device == "cuda" else torch.float32, tie_word_embeddings=True).to(device)
    plan = {"embed_tokens": "int8wo", "layers.0.mlp": "int4wo-32", "layers.1.self_attn": None, "*": "int4wo-64"}
    aoquant.apply_quant(model, plan)
    ids = aoquant.Decoder(model, 32).generate(tokens(1).to(device), max_new_tokens=6, do_sample=False, eos_token_id=[])
    logits = outputs(model, ids)[0, -7:-1].float()
    assert (logits.amax(1) - logits.gather(1, ids[0, -6:, None]).squeeze(1)).max() < 0.02


def test_a_table_is_not_parted_from_a_head_that_must_stay_float():
    model = tiny("llama", tie_word_embeddings=True)
    aoquant.apply_quant(model, "int8wo", include="embed_tokens", exclude="lm_head")
    assert aoquant.report(model).weights[0].reason == "tied to lm_head.weight, which stays float"


def test_formats_without_tables_refuse_one(tmp_path):
    model = aoquant.apply_quant(tiny("llama", torch.float16), "int4wo-128", include="embed_tokens")
    for format in ("awq", "gptq"):
        with pytest.raises(ValueError, match="embed_tokens, a quantized embedding table"):
            aoquant.save(model, tmp_path / "out", format=format)
    assert not (tmp_path / "out").exists()
