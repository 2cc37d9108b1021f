import copy
import gc
import io
import sys
import weakref

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from aoquant import apply_quant, dequantize, report
from aoquant.core.scheme import STRINGS
from aoquant.quantize import apply
from tests.quantize.applying import distance, quantized, reasons, with_rounded_weights
from tests.spy import DEVICES
from tests.tiny_models import FAMILIES, outputs, tiny
from tests.weights import DISTINCT, exact

gaps_expected = pytest.mark.filterwarnings("ignore:.*cannot be quantized")


# The fastest kernel may round float32 activations to bfloat16. A wrong code or axis costs far more than that.
@pytest.mark.parametrize(("string", "kernel", "allowed"), [("int4wo-128", None, 1e-2), ("fp8wo", "reference", 1e-5)])
@pytest.mark.parametrize("family", [*FAMILIES, "granitemoe", "falcon", "jetmoe", "mamba2"])
def test_each_family_equals_its_float_twin(family, string, kernel, allowed):
    original = tiny(family)
    model = copy.deepcopy(original)
    assert apply_quant(model, string, kernel=kernel) is model
    stays = ("embed", "wte", "wpe", "shared.", "relative_attention", "lm_head", "router", "gate.", ".wo.", "conv1d")
    matrices = {name for name, p in original.named_parameters() if p.ndim > 1 and not name.endswith("bias")}
    assert quantized(model) == {name for name in matrices if not any(part in name for part in stays)}
    expected = outputs(with_rounded_weights(original, model))
    assert distance(outputs(model), expected) < allowed
    assert distance(outputs(dequantize(model)), expected) < 1e-5
    assert not quantized(model)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_oss"])
def test_half_precision_models(family, dtype, device):
    # With every expert chosen, a rounding error cannot change the routing.
    original = tiny(family, dtype, **({"num_experts_per_tok": 4} if family == "gpt_oss" else {})).to(device)
    model = apply_quant(copy.deepcopy(original), "int4wo-128")
    out = outputs(model)
    assert out.dtype == dtype
    assert distance(out, outputs(with_rounded_weights(original.float(), model))) < 4 * torch.finfo(dtype).eps


@pytest.mark.parametrize("string", DISTINCT)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_a_bare_layer_with_awkward_weights_and_inputs(string, dtype):
    layer = nn.Linear(577, 72, dtype=dtype).requires_grad_(False)
    layer.weight[3], layer.weight[4], layer.bias[3] = 0, 0.03, 0
    x = torch.randn(577, 5, dtype=dtype).T
    x[2] = 0
    expected = layer(x)
    out = apply_quant(layer, string)(x)
    assert layer.weight.spec.scheme == STRINGS[string]
    assert out.dtype == dtype
    limits = {"int4": 0.1, "iq4": 0.1, "nf4": 0.11, "nvfp4": 0.12, "fp4": 0.15, "fp8": 0.06, "int8": 0.02}
    assert distance(out, expected) < limits[STRINGS[string].element]
    assert not out[:, 3].any()
    assert torch.equal(out[2], layer.bias)
    assert layer(x[:0]).shape == (0, 72)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("string", ["int4wo-128", "int8wo", "fp8wo"])
@pytest.mark.parametrize(("largest", "inputs"), [(65504, 1e-3), (2e-6, 1e3), (0.05, 10)])
def test_float16_at_both_ends_of_its_range(string, largest, inputs, device):
    layer = nn.Linear(4096, 64, bias=False, dtype=torch.float16, device=device).requires_grad_(False)
    layer.weight.copy_(torch.rand(64, 4096).sub(0.5) * 2 * largest)[:, 0] = largest
    matrix = layer.weight.double()
    apply_quant(layer, string)
    allowed = {"int4wo-128": 0.08, "int8wo": 0.02, "fp8wo": 0.04}[string]
    assert distance(exact(layer.weight.unpack()), matrix) < allowed
    for rows in (3, 40):
        x = (torch.randn(rows, 4096, device=device) * inputs).half()
        # The error of 192 results strays from the weights' by about 7%.
        assert distance(layer(x), x.double() @ matrix.T) < 1.15 * allowed


@pytest.mark.parametrize("config", [None, "", " None ", {"*": None}])
def test_no_scheme_changes_nothing(config):
    model = nn.Sequential(nn.Linear(8, 8))
    assert apply_quant(model, config) is model
    assert not quantized(model)


@pytest.mark.parametrize(
    "config", [{"*": "int8wo", "down_proj": "int4wo-32"}, {"down_proj": None, "*": "int8wo"}, {"down_proj": "fp8wo"}]
)
def test_a_mapping_mixes_schemes_even_inside_fused_experts(config):
    original = tiny("qwen2_moe")
    model = apply_quant(copy.deepcopy(original), config)
    schemes = {weight.name: weight.scheme for weight in report(model).weights}
    assert schemes["model.layers.1.mlp.experts.down_proj"] == config["down_proj"]
    assert schemes["model.layers.1.mlp.experts.gate_up_proj"] == config.get("*")
    assert distance(outputs(model), outputs(with_rounded_weights(original, model))) < 1e-5


@gaps_expected
@pytest.mark.parametrize(
    ("family", "name", "reason"),
    [
        ("mamba", "backbone.layers.0.mixer.dt_proj.weight", "MambaMixer reads the weight directly"),
        ("dbrx", "transformer.blocks.0.ffn.experts.mlp.w1", "DbrxExpertGLU uses it in its own way"),
        ("t5", "encoder.block.0.layer.1.DenseReluDense.wo.weight", "keep it in float32"),
        ("llava", "model.multi_modal_projector.linear_1.weight", "tower"),
    ],
)
def test_what_stays_float_has_a_reason_and_the_rest_runs(family, name, reason):
    original = tiny(family)
    model = apply_quant(copy.deepcopy(original), "int4wo-32")
    assert reason in reasons(model)[name]
    assert distance(outputs(model), outputs(with_rounded_weights(original, model))) < 1e-5


def test_a_model_that_mostly_stays_float_gets_a_warning():
    with pytest.warns(UserWarning, match=r"7\d% of the weights cannot be quantized, such as .*experts"):
        apply_quant(tiny("dbrx"), "int8wo")


def test_a_tower_of_ragged_width_on_request():
    original = tiny("llava")
    model = apply_quant(copy.deepcopy(original), "int4wo-32", include=["vision_tower"])
    assert sum("vision_tower" in name for name in quantized(model)) == 12
    image = torch.randn(1, 3, 16, 16)
    twin = with_rounded_weights(original, model)
    assert distance(model.model.vision_tower(image)[0].detach(), twin.model.vision_tower(image)[0].detach()) < 1e-5


@gaps_expected
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@torch.no_grad()
def test_torchs_own_transformer_and_its_fast_path():
    original = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 128, batch_first=True), 2).eval()
    model = apply_quant(copy.deepcopy(original), "int8wo")
    assert quantized(model) == {
        f"layers.{i}.{name}.weight" for i in (0, 1) for name in ("linear1", "linear2", "self_attn.out_proj")
    }
    assert all("MultiheadAttention" in reason for reason in reasons(model).values())
    x, padding = torch.randn(2, 5, 64), torch.arange(5) >= torch.tensor([[5], [3]])
    twin = with_rounded_weights(original, model)
    assert distance(model(x), twin(x)) < 1e-5
    padded = [each(x, src_key_padding_mask=padding)[~padding] for each in (model, twin)]
    assert distance(*padded) < 1e-5


@gaps_expected
@pytest.mark.parametrize("key_width", [32, 48])
def test_torchs_own_attention(key_width):
    original = nn.MultiheadAttention(32, 2, kdim=key_width, vdim=key_width, batch_first=True).eval()
    model = apply_quant(copy.deepcopy(original), "int4wo-32")
    assert quantized(model) == {"out_proj.weight"}
    x = torch.randn(2, 5, 32)
    keys = x if key_width == 32 else torch.randn(2, 3, 48)
    with torch.no_grad():
        assert distance(model(x, keys, keys)[0], with_rounded_weights(original, model)(x, keys, keys)[0]) < 1e-5


@gaps_expected
def test_weights_that_are_not_plain_parameters():
    from torch.nn.utils import parametrizations, prune

    pruned = prune.l1_unstructured(nn.Linear(16, 16), "weight", 0.5)
    model = nn.Sequential(parametrizations.weight_norm(nn.Linear(16, 16)), pruned, nn.LazyLinear(16), nn.Linear(16, 16))
    apply_quant(model, "int8wo")
    assert quantized(model) == {"3.weight"}
    assert "parametrized" in reasons(model)["0.parametrizations.weight.original1"]
    assert "lazy" in reasons(model)["2.weight"]
    assert "1.weight_orig" in reasons(model)
    assert model(torch.randn(2, 16)).shape == (2, 16)


def test_a_list_of_expert_modules():
    experts = nn.ModuleList(nn.Sequential(nn.Linear(32, 64), nn.Linear(64, 32)) for _ in range(3))
    model = apply_quant(nn.ModuleDict({"gate": nn.Linear(32, 3), "experts": experts}), "int4wo-32")
    assert quantized(model) == {f"experts.{i}.{j}.weight" for i in range(3) for j in range(2)}


def test_a_shared_weight_stays_one_tensor():
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
    model[1].weight = model[0].weight
    apply_quant(model, "int8wo")
    assert quantized(model) == {"0.weight", "1.weight"}
    assert model[1].weight is model[0].weight
    dequantize(model)
    assert not quantized(model)
    assert model[1].weight is model[0].weight


def test_a_tied_head_stays_tied_unless_asked_for():
    model = apply_quant(tiny("gemma"), "int8wo")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    before, expected = report(model), outputs(model)
    after = report(apply_quant(model, "int8wo", include="lm_head"))
    assert "lm_head.weight" in quantized(model)
    assert distance(outputs(model), expected) < 0.02
    assert after.bytes_before == before.bytes_before
    assert after.bytes_after > before.bytes_after
    assert "adds memory" in str(after)


def test_a_second_call_can_give_other_layers_another_scheme():
    model = apply_quant(tiny("llama"), {"mlp": "int4wo"}, exclude="layers.0.mlp")
    apply_quant(model, {"self_attn": "int8wo"})
    assert {weight.scheme for weight in report(model).weights} == {None, "int4wo-128", "int8wo"}


def test_another_kernel_for_the_same_scheme_keeps_the_codes():
    model = apply_quant(tiny("gpt_oss", torch.bfloat16), "int4wo")
    before = {name: model.get_parameter(name).unpack() for name in quantized(model)}
    assert "reference" not in {weight.kernel for weight in report(model).weights}
    apply_quant(model, "int4wo", kernel="Reference")
    assert {weight.kernel for weight in report(model).weights} == {None, "reference"}
    assert all(model.get_parameter(name).unpack().same_as(weight) for name, weight in before.items())


@pytest.mark.parametrize("failure", [KeyboardInterrupt, torch.OutOfMemoryError])
def test_stopping_midway_leaves_a_working_model_and_a_true_report(failure, monkeypatch):
    original = tiny("mixtral")
    model, whole = copy.deepcopy(original), apply_quant(copy.deepcopy(original), "int4wo")
    quantize, last = apply.quantize, model.model.layers[0].mlp.experts.down_proj

    def failing(weight, *args, **kwargs):
        if weight is last:
            raise failure
        return quantize(weight, *args, **kwargs)

    with monkeypatch.context() as patch, pytest.raises(failure):
        patch.setattr(apply, "quantize", failing)
        apply_quant(model, "int4wo")
    assert "model.layers.0.mlp.experts.gate_up_proj" in quantized(model)
    stopped = {name for name, reason in reasons(model).items() if "stopped" in reason}
    assert stopped == quantized(whole) - quantized(model) != set()
    assert distance(outputs(model), outputs(with_rounded_weights(original, model))) < 1e-5
    assert report(apply_quant(model, "int4wo")).to_dict() == report(whole).to_dict()
    assert torch.equal(outputs(model), outputs(whole))


def test_each_old_weight_is_freed_before_the_next_is_rounded(monkeypatch):
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(8)))
    old = [weakref.ref(layer.weight.untyped_storage()) for layer in model]
    quantize, alive = apply.quantize, []

    def counting(*args, **kwargs):
        alive.append(sum(reference() is not None for reference in old))
        return quantize(*args, **kwargs)

    monkeypatch.setattr(apply, "quantize", counting)
    gc.disable()
    try:
        apply_quant(model, "int4wo")
        assert not any(reference() is not None for reference in old)
    finally:
        gc.enable()
    assert alive == [8, 7, 6, 5, 4, 3, 2, 1]


class PeakBytes(TorchDispatchMode):
    """The most that tensors made under it held at one time."""

    def __init__(self, model):
        super().__init__()
        self.known = weakref.WeakSet(parameter.untyped_storage() for parameter in model.parameters())
        self.made, self.peak = weakref.WeakSet(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **kwargs or {})
        if type(out) is torch.Tensor and not out.is_meta and out.untyped_storage() not in self.known:
            self.made.add(out.untyped_storage())
            self.peak = max(self.peak, sum(storage.nbytes() for storage in self.made))
        return out


@pytest.mark.parametrize("string", ["int4wo", "int8wo", "fp8wo"])
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_extra_memory_is_a_few_copies_of_one_expert(family, string):
    model = tiny(family, torch.bfloat16, num_local_experts=32, num_hidden_layers=1)
    expert = model.model.layers[0].mlp.experts.gate_up_proj[0].nbytes
    with PeakBytes(model) as memory:
        apply_quant(model, {"gate_up_proj": string})
    packed = sum(weight.bytes_after for weight in report(model).weights if weight.scheme)
    assert packed < memory.peak < packed + 8 * expert


@pytest.mark.parametrize(("long", "terminal"), [(True, True), (False, True), (True, False)])
def test_only_long_work_on_a_terminal_shows_a_bar(long, terminal, monkeypatch):
    screen = io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    monkeypatch.setattr("aoquant.utils.progress._DELAY_SECONDS", 0 if long else 1000)
    apply_quant(nn.Linear(8, 8), "int8wo")
    assert ("Quantizing" in screen.getvalue()) == (long and terminal)


def test_under_inference_mode():
    with torch.inference_mode():
        model = apply_quant(tiny("gpt2"), "int8wo")
        assert distance(outputs(model), outputs(dequantize(model))) < 1e-5


@pytest.mark.real
def test_all_of_gpt2s_blocks_are_quantized():
    import transformers

    name = "openai-community/gpt2"
    model = apply_quant(transformers.AutoModelForCausalLM.from_pretrained(name), "int4wo-128")
    assert len(quantized(model)) == 48
    assert set(reasons(model)) == {"transformer.wte.weight", "transformer.wpe.weight", "lm_head.weight"}
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    logits = outputs(model, tokenizer("Monday, Tuesday, Wednesday,", return_tensors="pt").input_ids)
    assert tokenizer.decode(logits[0, -1].argmax()) == " Thursday"


@pytest.mark.real
def test_a_sentence_transformer():
    library = pytest.importorskip("sentence_transformers")
    model = library.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    texts = ["The cat sat on the mat.", "Interest rates rose again in March."]
    expected = model.encode(texts, convert_to_tensor=True)
    apply_quant(model, "int8wo")
    assert len(quantized(model)) == 6 * 6 + 1
    assert torch.cosine_similarity(model.encode(texts, convert_to_tensor=True), expected).min() > 0.999


@pytest.mark.real
@pytest.mark.slow
def test_granite_moe_shrinks_and_answers():
    import transformers

    name = "ibm-granite/granite-3.1-1b-a400m-instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    float_bytes = sum(parameter.nbytes for parameter in model.parameters())
    sizes = report(apply_quant(model, "int4wo-128"))
    assert sizes.bytes_before == float_bytes
    assert sizes.bytes_after <= 0.31 * float_bytes
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    chat = [{"role": "user", "content": "Why is the sky blue?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    answer = tokenizer.decode(model.generate(**prompt, max_new_tokens=48)[0, prompt.input_ids.shape[1] :])
    print(sizes, answer, sep="\n")
    assert "scatter" in answer
