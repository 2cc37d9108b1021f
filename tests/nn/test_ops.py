import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.utils import counters
from torch._functorch.aot_autograd import make_boxed_func
from transformers.pytorch_utils import Conv1D

import aoquant
from aoquant.core.scheme import parse
from aoquant.nn import functional, layer, ops
from tests.nn.test_moe import assert_right, build, routed
from tests.spy import DEVICES, quantized, quantized_linear, spy_fixture  # noqa: F401
from tests.tiny_models import outputs, tiny, tokens
from tests.weights import assert_product

ROWS = (1, 2, 3, 17, 300)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled_with_log(module, dynamic):
    """The compiled module, and for each graph that Inductor would be given, the names of our ops in it."""
    graphs = []

    def log(graph, inputs):
        names = [str(node.target).split(".") for node in graph.graph.nodes]
        graphs.append([name[1] for name in names if name[0] == "aoquant"])
        return make_boxed_func(graph)

    return torch.compile(module, backend=aot_autograd(fw_compiler=log), fullgraph=True, dynamic=dynamic), graphs


def test_the_ops_keep_torchs_rules():
    def arguments(*shape, **how):
        weight, _ = quantized(*shape, **how)
        return *weight.packed, weight.key

    x, ids, shares = routed()
    x.requires_grad_()
    stack = arguments(64, 64, experts=(5,))
    for op, inputs in (
        (ops.linear, (x, torch.randn(24, requires_grad=True), *arguments())),
        (ops.experts, (x, ids, torch.randn(5, 64, requires_grad=True), *stack)),
        (ops.swiglu_experts, (x, ids, shares.requires_grad_(), *stack, *arguments(64, 32, experts=(5,)))),
    ):
        assert set(torch.library.opcheck(op, (*inputs, "reference")).values()) == {"SUCCESS"}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("string", ["int4wo-32", "int8dq", "fp8wo"])
def test_gradients_reach_the_input_and_the_bias(device, string):
    module, matrix = quantized_linear(scheme=parse(string), dtype=torch.bfloat16, kernel=None, device=device)
    x = torch.randn(2, 3, 64, dtype=torch.bfloat16, device=device, requires_grad=True)
    push = torch.randn(2, 3, 24, dtype=torch.bfloat16, device=device)
    module(x).backward(push)
    assert_product(x.grad, push, matrix.T)
    torch.testing.assert_close(module.bias.grad, push.double().sum((0, 1)).bfloat16())


CPU_CASES = [("cpu", "reference", string) for string in ("int4wo-32", "int8dq", "fp8wo", "fp8dq", "fp8dq-per_tensor")]
CPU_CASES += [("cpu", "cpu", string) for string in ("int4wo-32", "int8wo", "int8dq")]
GPU_CASES = [("cuda", "marlin", string) for string in ("int4wo-32", "int8dq", "fp8dq")]
GPU_CASES += [("cuda", "tinygemm", "int4wo-32"), ("cuda", "scaled_mm", "fp8dq")]
KERNEL_CASES = [*CPU_CASES, *(pytest.param(*case, marks=pytest.mark.gpu) for case in GPU_CASES)]


@pytest.mark.parametrize(("device", "kernel", "string"), KERNEL_CASES)
def test_each_kernel_gives_gradients_and_a_result_that_can_be_added_to(device, kernel, string):
    how = {"scheme": parse(string), "dtype": torch.bfloat16, "kernel": kernel, "device": device}
    (module, matrix), (stack, matrices) = quantized_linear(64, 128, **how), quantized(64, 128, experts=(3,), **how)
    x = torch.randn(3, 2, 128, dtype=torch.bfloat16, device=device, requires_grad=True)
    push = torch.randn(3, 2, 64, dtype=torch.bfloat16, device=device)
    ids = torch.tensor([[2, 0]] * 3, device=device)
    out = module(x)
    out += 1
    assert_product(torch.autograd.grad(out, x, push)[0], push, matrix.T)
    out = functional.experts(x, ids, stack)
    out += 1
    (found,) = torch.autograd.grad(out, x, push)
    for choice, expert in enumerate((2, 0)):
        assert_product(found[:, choice], push[:, choice], matrices[expert].T)


@pytest.mark.parametrize("device", DEVICES)
def test_the_fused_block_gives_gradients_on_the_best_kernel(device):
    module, expected = build(kernels=[None, None], dtype=torch.bfloat16, device=device)
    x, ids, shares = routed(3, torch.bfloat16, device)
    leaves, push = (x.requires_grad_(), shares.requires_grad_()), torch.randn_like(x)
    found, wanted = (torch.autograd.grad((run(x, ids, shares) * push).sum(), leaves) for run in (module, expected))
    for mine, theirs in zip(found, wanted, strict=True):
        assert_right(mine.bfloat16(), theirs)


def test_a_layer_keeps_only_its_packed_weight_for_the_backward_pass():
    module, _ = quantized_linear()
    module.bias, kept = None, []
    x = torch.randn(3, 64, requires_grad=True) * 2
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        out = module(x)
    assert [tensor.data_ptr() for tensor in kept] == [tensor.data_ptr() for tensor in module.weight.packed[:3]]
    alive = weakref.ref(x)
    del x
    assert alive() is None and out.requires_grad


def test_a_gradient_for_the_bias_alone(spy):
    module, _ = quantized_linear(kernel="spy")
    module(torch.randn(3, 64)).sum().backward()
    assert module.bias.grad.tolist() == [3] * 24


def test_a_second_derivative_is_refused_and_not_dropped():
    module, _ = quantized_linear()
    x = torch.randn(3, 64, requires_grad=True)
    (slope,) = torch.autograd.grad(module(x).square().sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="first derivatives only"):
        slope.sum().backward()


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral", "gpt_oss", "llama4_text"])
def test_the_embedding_gets_the_float_models_gradient(spy, family):
    model, floats = aoquant.apply_quant(tiny(family), "int4wo-32", kernel="spy"), tiny(family)
    floats.load_state_dict(model.state_dict())
    for each in (model, floats):
        each(tokens(), labels=tokens()).loss.backward()
    torch.testing.assert_close(*(each.get_input_embeddings().weight.grad for each in (model, floats)))


def test_an_adapter_learns_beside_a_quantized_layer_and_is_not_added_to_it_unasked():
    (first, lower), (second, upper) = quantized_linear(64, 64), quantized_linear()
    x, a, b = torch.randn(3, 64), torch.randn(4, 64, requires_grad=True), torch.randn(64, 4, requires_grad=True)
    out = second(first(x) + x @ a.T @ b.T)
    expected = F.linear(F.linear(x, lower.float() + b @ a, first.bias), upper.float(), second.bias)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), (a, b)) for y in (out, expected)))
    with pytest.raises(NotImplementedError, match=r"aoquant\.dequantize"):
        first.weight.data += b @ a


class Dense(nn.Module):
    """Every way in which models multiply by a matrix."""

    def __init__(self):
        super().__init__()
        self.linear, self.conv, self.direct = quantized_linear(64, 64)[0], Conv1D(64, 64), quantized_linear(64, 64)[0]
        layer.install(self.conv, "weight", quantized(64, 64, transposed=True)[0])
        layer.install(self, "stack", quantized(64, 64, transposed=True, experts=(3,))[0])

    def forward(self, x):
        x = F.linear(self.conv(self.linear(x)), self.direct.weight) @ self.direct.weight.T
        return torch.bmm((x @ self.stack[1]).expand(3, -1, -1), self.stack)


@pytest.mark.parametrize("dynamic", [True, None])
def test_dense_layers_compile_to_one_call_each_in_two_graphs(dynamic):
    module = Dense()
    compiled, graphs = compiled_with_log(module, dynamic)
    with torch.no_grad():
        for rows in ROWS:
            x = torch.randn(rows, 64)
            assert torch.equal(compiled(x), module(x))
    assert graphs == [["linear"] * 5 + ["experts"]] * 2


@pytest.mark.parametrize(
    ("kind", "down", "wanted"),
    [("swiglu", None, ["swiglu_experts"]), ("interleaved", None, ["experts"] * 2), ("normed", "float", ["experts"])],
)
def test_experts_compile_in_two_graphs(kind, down, wanted):
    module, expected = build(kind, [None, down])
    compiled, graphs = compiled_with_log(module, dynamic=True)
    with torch.no_grad():
        for rows in ROWS:
            inputs = [tensor.contiguous() for tensor in routed(rows)]
            assert_right(compiled(*inputs), expected(*inputs))
    assert graphs == [wanted] * 2


def test_compiled_gradients_under_autocast():
    dense, (block, _) = Dense(), build()
    x, ids, shares = routed()
    leaves = x.requires_grad_(), shares.requires_grad_(), dense.linear.bias

    def loss():
        with torch.autocast("cpu", torch.bfloat16):
            return dense(block(x, ids, shares)).float().square().sum()

    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(*(torch.autograd.grad(run(), leaves) for run in (compiled, loss)))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_compiled_layer_follows_its_weight(spy, mode):
    module, _ = quantized_linear()
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
    x = torch.randn(3, 64)
    with mode():
        compiled(x)
    # The last two differ from the one before in nothing but the kernel, and then the meaning of the codes.
    for string, kernel in (("int4wo-32", "reference"), ("int8wo", "reference"), ("int8wo", "spy"), ("fp8wo", "spy")):
        module.weight.data, matrix = quantized(scheme=parse(string), kernel=kernel)
        with mode():
            assert_product(compiled(x), x, matrix, module.bias)
    module.bfloat16()
    with mode():
        assert_product(compiled(x.bfloat16()), x.bfloat16(), matrix, module.bias)


@pytest.mark.parametrize("device", DEVICES)
def test_inductors_caches_tell_schemes_of_one_layout_apart(device):
    """Unlike a quantized layer's, the graph of `F.linear` names neither scheme nor kernel when it is looked up."""
    x = torch.randn(3, 64, dtype=torch.bfloat16, device=device)
    kernel = "marlin" if device == "cuda" else "reference"
    with torch._inductor.utils.fresh_cache(), torch.no_grad():
        for string, hits in (("int8wo", 0), ("fp8wo", 0), ("int8wo", 1)):
            torch.compiler.reset()
            counters.clear()
            module, matrix = quantized_linear(scheme=parse(string), dtype=x.dtype, kernel=kernel, device=device)
            compiled = torch.compile(lambda x, layer: F.linear(x, layer.weight, layer.bias), fullgraph=True)
            assert_product(compiled(x, module), x, matrix, module.bias)
            assert counters["inductor"]["fxgraph_cache_hit"] == hits


@pytest.mark.parametrize("device", DEVICES)
def test_experts_through_inductor(device):
    module, expected = build(kernels=[None, None], dtype=torch.bfloat16, device=device)
    compiled = torch.compile(module, fullgraph=True, mode="reduce-overhead" if device == "cuda" else None)
    for _ in range(4):
        inputs = [tensor.contiguous() for tensor in routed(3, torch.bfloat16, device)]
        with torch.no_grad():
            assert_right(compiled(*inputs), expected(*inputs))


def assert_whole_model_compiles(family, backend):
    # transformers' own cache compiles again for a prompt that is longer than the window.
    window = {"sliding_window": 512} if family == "gpt_oss" else {}
    model = aoquant.apply_quant(tiny(family, **window), "int4wo-32", kernel="reference")
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    for length in ROWS:
        with torch.compiler.set_stance("default" if length <= 2 else "fail_on_recompile"):
            torch.testing.assert_close(outputs(compiled, tokens(1, length)), outputs(model, tokens(1, length)))
    assert outputs(model.bfloat16()).dtype == torch.bfloat16


def test_a_whole_model_compiles_in_two_graphs():
    assert_whole_model_compiles("mixtral", "eager")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen2_moe", "deepseek_v3", "gpt_oss", "llama4_text"])
def test_each_kind_of_model_compiles_in_two_graphs(family):
    assert_whole_model_compiles(family, "inductor" if family == "qwen2_moe" else "aot_eager")
