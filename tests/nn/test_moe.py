import copy
import gc
import pickle
import weakref

import accelerate.hooks
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.integrations.moe import use_experts_implementation

import aoquant
from aoquant.nn import layer, moe
from tests.spy import DEVICES, captured, quantized, spy_fixture  # noqa: F401
from tests.tiny_models import outputs, tiny, tokens

COUNT, WIDTH, HIDDEN = 5, 64, 32
KINDS = {
    "swiglu": {},
    "transposed": {"is_transposed": True},
    "gelu": {"activation": F.gelu},
    "gateless": {"has_gate": False},
    "biased": {"has_bias": True},
    "interleaved": {"is_concatenated": False, "is_transposed": True, "has_bias": True},
    "clamped": {"limit": 0.3},
    "normed": {"has_post_expert_norm": True},
}


@use_experts_implementation
class Experts(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.num_experts, self.act_fn = COUNT, nn.SiLU()

    def forward(self, hidden_states, top_k_index, top_k_weights):
        raise AssertionError("the module's own forward was called")

    def _apply_post_expert_norm(self, rows, ids):
        return F.rms_norm(rows, [WIDTH], eps=1e-3) + self.norm_bias[ids]


class OwnGate(Experts):
    def _apply_gate(self, rows):
        gate, up = rows.chunk(2, -1) if self.is_concatenated else (rows[..., ::2], rows[..., 1::2])
        return F.silu(gate.clamp(max=self.limit)) * up


class Doubled(Experts):
    def forward(self, *arguments):
        return 2 * super().forward(*arguments)


def build(kind="swiglu", kernels=("reference", "reference"), dtype=torch.float32, device="cpu", cls=None):
    """A module whose weights are on `kernels` ("float" for not quantized), and its function in float64."""
    flags = KINDS[kind]
    cls = cls or (OwnGate if kind in ("interleaved", "clamped") else Experts)
    module = cls(transformers.PretrainedConfig(experts_implementation="eager"))
    vars(module).update({"limit": torch.inf} | flags)
    activation = flags.get("activation", F.silu)
    if "activation" in flags:
        module.act_fn = nn.GELU()
    module.norm_bias = nn.Parameter(torch.randn(COUNT, WIDTH, dtype=dtype, device=device))
    first = ("gate_up_proj", 2 * HIDDEN, WIDTH) if module.has_gate else ("up_proj", HIDDEN, WIDTH)
    stages = []
    for (name, *shape), kernel in zip((first, ("down_proj", WIDTH, HIDDEN)), kernels, strict=True):
        how = {"experts": (COUNT,), "transposed": module.is_transposed, "dtype": dtype, "device": device}
        weight, matrices = quantized(*shape, kernel=None if kernel == "float" else kernel, **how)
        if kernel == "float":
            setattr(module, name, nn.Parameter(weight.dequantize()))
        else:
            layer.install(module, name, weight)
        bias = torch.randn(COUNT, shape[0], dtype=dtype, device=device) * module.has_bias
        setattr(module, f"{name}_bias", nn.Parameter(bias))
        stages.append((matrices, getattr(module, f"{name}_bias")))

    def expected(x, ids, shares):
        out = 0 * x.double()
        for expert in range(COUNT):
            rows = x.double() @ stages[0][0][expert].T + stages[0][1][expert]
            if module.has_gate:
                gate, up = (rows[:, ::2], rows[:, 1::2]) if kind == "interleaved" else rows.split(HIDDEN, 1)
                rows = activation(gate.clamp(max=module.limit)) * up
            else:
                rows = activation(rows)
            rows = rows @ stages[1][0][expert].T + stages[1][1][expert]
            if kind == "normed":
                rows = rows / (rows.square().mean(1, keepdim=True) + 1e-3).sqrt() + module.norm_bias[expert]
            out = out + rows * (shares * (ids == expert)).sum(1, keepdim=True)
        return out

    return module, expected


def routed(count=7, dtype=torch.float32, device="cpu"):
    """Tokens with two choices each. The id `COUNT` names no expert, as under expert parallelism."""
    ids = torch.rand(count, COUNT + 1, device=device).argsort()[:, :2]
    return torch.randn(count, WIDTH, dtype=dtype, device=device), ids, torch.rand(count, 2, device=device)


def assert_right(out, expected):
    """Five or so roundings lie between input and output. A wrong expert is an error the size of the output."""
    size = expected.abs().max().item() if expected.numel() else 0
    torch.testing.assert_close(out.double(), expected.double(), rtol=0, atol=8 * torch.finfo(out.dtype).eps * size)


@pytest.mark.parametrize("kernels", ["spy spy", "spy reference", "spy float", "float spy"])
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_experts(spy, kind, kernels):
    module, expected = build(kind, kernels.split())
    fused = kernels == "spy spy" and kind in ("swiglu", "transposed")
    for count in (0, 1, 7, 40):
        inputs = routed(count)
        spy.calls.clear()
        with torch.no_grad():
            assert_right(module(*inputs), expected(*inputs))
        assert spy.calls == (["swiglu_experts"] if fused else ["experts"] * kernels.count("spy"))


@pytest.mark.parametrize("kernels", ["spy spy", "float spy"])
@pytest.mark.parametrize("kind", ["swiglu", "interleaved", "normed"])
def test_gradients_reach_tokens_shares_and_float_parameters(spy, kind, kernels):
    module, expected = build(kind, kernels.split())
    x, ids, shares = routed()
    leaves = [x.requires_grad_(), shares.requires_grad_()]
    leaves += [module.gate_up_proj_bias, module.down_proj_bias] * module.has_bias
    push = torch.randn(7, WIDTH)
    found, wanted = (torch.autograd.grad((run(x, ids, shares) * push).sum(), leaves) for run in (module, expected))
    for mine, theirs in zip(found, wanted, strict=True):
        assert_right(mine, theirs)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["swiglu", "transposed"])
def test_low_rank_factors_act_as_if_added_to_the_weight(device, kind):
    module, expected = build(kind, [None, None], torch.bfloat16, device)
    x, ids, shares = routed(3, torch.bfloat16, device)
    shapes = module.down_proj.shape[1], 4, module.down_proj.shape[2]
    left, right = (torch.randn(COUNT, *shape).to(x).requires_grad_() for shape in (shapes[:2], shapes[1:]))
    with moe.adapted(module, "down_proj", [(left, right, 0.1)]):
        out = module(x, ids, shares)
    first, down = (weight.dequantize().double() for weight in (module.gate_up_proj, module.down_proj))
    down = down + 0.1 * left.double() @ right.double()
    first, down = (first, down) if kind == "transposed" else (first.mT, down.mT)
    gate, up = (x.double() @ first).chunk(2, -1)
    portions = (shares * (ids == torch.arange(COUNT, device=device).view(-1, 1, 1))).sum(2, keepdim=True)
    wanted = ((F.silu(gate) * up) @ down * portions).sum(0)
    assert_right(out, wanted)
    for mine, theirs in zip(*(torch.autograd.grad(y.sum(), (left, right)) for y in (out, wanted)), strict=True):
        assert_right(mine, theirs)
    assert_right(module(x, ids, shares), expected(x, ids, shares))


def test_a_gradient_for_the_shares_alone(spy):
    module, expected = build(kernels=["spy", "spy"])
    x, ids, shares = routed()
    shares.requires_grad_()
    assert_right(*(torch.autograd.grad(run(x, ids, shares).sum(), shares)[0] for run in (module, expected)))


@pytest.mark.parametrize("seed", range(8))
def test_a_float_weight_under_lopsided_routing(seed):
    torch.manual_seed(seed)
    module, expected = build("biased", ["reference", "float"])
    x, _, shares = routed(3 + 5 * seed)
    ids = torch.multinomial(torch.rand(COUNT) ** 8 + 1e-6, shares.numel(), replacement=True).view_as(shares)
    assert_right(module(x, ids, shares), expected(x, ids, shares))


@pytest.mark.parametrize("kernels", ["reference reference", "reference float"])
@pytest.mark.parametrize("kind", ["swiglu", "interleaved", "normed"])
def test_nothing_outside_the_kernel_reads_the_routing(kind, kernels):
    module, _ = build(kind, kernels.split())
    waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            # Indexing is tagged for the sake of masks.
            by_numbers = func is torch.ops.aten.index.Tensor and args[1][0].dtype == torch.int64
            assert by_numbers or not waits & set(func.tags), func
            return func(*args, **(kwargs or {}))

    inputs = routed()
    with Watch():
        module(*inputs)


@pytest.mark.parametrize("kind", ["swiglu", "biased"])
def test_float32_tokens_and_autocast(kind):
    module, expected = build(kind, dtype=torch.bfloat16)
    inputs = routed()
    assert module(*inputs).dtype == torch.float32
    assert_right(module(*inputs).bfloat16(), expected(*inputs))
    module.float()
    with torch.autocast("cpu", torch.bfloat16):
        assert_right(module(*inputs).bfloat16(), expected(*inputs))


def test_a_gate_that_is_set_on_one_module():
    (module, expected), inputs = build(), routed()
    module._apply_gate = lambda rows: -Experts._apply_gate(module, rows)
    assert_right(module(*inputs), -expected(*inputs))


def test_keywords():
    module, expected = build()
    x, ids, shares = routed()
    assert_right(module(x, top_k_weights=shares, top_k_index=ids), expected(x, ids, shares))


@pytest.mark.parametrize("implementation", ["grouped_mm", "batched_mm"])
def test_a_subclass_keeps_its_own_forward(implementation):
    module, expected = build(cls=Doubled)
    module.config._experts_implementation = implementation
    x, ids, shares = routed()
    ids = ids % COUNT
    assert_right(module(x, ids, shares), 2 * expected(x, ids, shares))


def test_a_square_weight_quantized_along_the_wrong_axis():
    module, _ = build()
    layer.install(module, "gate_up_proj", quantized(64, 64, experts=(COUNT,), transposed=True)[0])
    with pytest.raises(ValueError, match=r"gate_up_proj must be .* transposed=False"):
        module(*routed())


def test_copies_run_their_own_weights(spy):
    module, expected = build(kernels=["spy", "spy"])
    twins = copy.deepcopy(module), pickle.loads(pickle.dumps(module))
    module.load_state_dict(build()[0].state_dict())
    inputs = routed()
    for twin in twins:
        spy.calls.clear()
        assert_right(twin(*inputs), expected(*inputs))
        assert spy.calls == ["swiglu_experts"]


@pytest.mark.parametrize("removed", [False, True])
def test_accelerates_hook_before_install_and_before_restore(spy, removed):
    module, _ = build(kernels=["float", "float"])
    source, expected = build(kernels=["spy", "spy"])
    accelerate.hooks.add_hook_to_module(module, accelerate.hooks.AlignDevicesHook("cpu"))
    if removed:
        accelerate.hooks.remove_hook_from_module(module)
    for name in ("gate_up_proj", "down_proj"):
        layer.install(module, name, getattr(source, name))
    inputs = routed()
    assert_right(module(*inputs), expected(*inputs))
    layer.restore(module, "gate_up_proj")
    assert_right(module(*inputs), expected(*inputs))
    layer.restore(module, "down_proj")
    assert type(module) is Experts
    with pytest.raises(AssertionError, match="own forward"):
        module(*inputs)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "batched_mm"])
def test_a_partly_quantized_model_that_shares_its_config(spy, family, implementation):
    model = tiny(family)
    model.set_experts_implementation(implementation)
    floats = type(model)(model.config).eval()
    aoquant.apply_quant(model, {"layers.0.mlp.experts": "int4wo-32"}, kernel="spy")
    floats.load_state_dict(model.state_dict())
    assert floats.config is model.config and model.config._experts_implementation == implementation
    torch.testing.assert_close(outputs(model), outputs(floats))
    spy.calls.clear()
    generated = [each.generate(tokens(), min_new_tokens=3, max_new_tokens=3) for each in (model, floats)]
    assert torch.equal(*generated)
    assert spy.calls == (["swiglu_experts"] if family == "mixtral" else ["experts"] * 2) * 3


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "batched_mm"])
def test_a_quantized_state_assigned_to_a_float_model(family, implementation):
    model, target = aoquant.apply_quant(tiny(family), "int4wo-32", kernel="reference"), tiny(family)
    target.set_experts_implementation(implementation)
    target.load_state_dict(model.state_dict(), assign=True)
    torch.testing.assert_close(outputs(target), outputs(model))


def test_a_deleted_model_is_freed_without_the_collector():
    model = aoquant.apply_quant(tiny("mixtral"), "int4wo-32")
    outputs(model)
    block = model.model.layers[0]
    alive = [weakref.ref(weight.codes) for weight in (block.mlp.experts.down_proj, block.self_attn.q_proj.weight)]
    gc.collect()
    gc.disable()
    try:
        del model, block
        assert [ref() for ref in alive] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("kind", "down"), [("swiglu", None), ("interleaved", None), ("swiglu", "float")])
def test_a_captured_block_follows_new_tokens_and_routing(device, kind, down):
    module, expected = build(kind, [None, down], torch.bfloat16, device)
    inputs = [tensor.contiguous() for tensor in routed(3, torch.bfloat16, device)]
    replay = captured(lambda: module(*inputs), device)
    for _ in range(3):
        for buffer, fresh in zip(inputs, routed(3, torch.bfloat16, device), strict=True):
            buffer.copy_(fresh)
        assert_right(replay(), expected(*inputs))
