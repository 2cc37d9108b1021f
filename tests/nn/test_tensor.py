import copy
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from aoquant import kernels
from aoquant.core.scheme import STRINGS, parse
from aoquant.nn.tensor import QuantTensor
from tests.spy import INT4, quantized, quantized_linear, spy_fixture  # noqa: F401
from tests.weights import assert_product, exact, random_weight


@pytest.mark.parametrize("experts", [(), (3,)])
@pytest.mark.parametrize("transposed", [False, True])
def test_it_looks_like_the_float_parameter(transposed, experts):
    weight, matrix = quantized(dtype=torch.bfloat16, transposed=transposed, experts=experts)
    values = (matrix.mT if transposed else matrix).to(torch.bfloat16)
    assert (weight.shape, weight.dtype, weight.device) == (values.shape, values.dtype, values.device)
    assert torch.equal(weight.dequantize(), values) and weight.dequantize().is_contiguous()
    assert weight.packed_bytes == matrix.numel() // 2 + matrix.numel() // 32 * 3
    assert "int4wo-32" in repr(weight)


def test_experts_are_packed_one_at_a_time():
    alive, most = weakref.WeakSet(), []

    def arriving():
        for _ in range(6):
            weight = random_weight(INT4, 8, 64)
            alive.add(weight)
            most.append(len(alive))
            yield weight

    assert QuantTensor.from_experts(arriving(), 6, torch.float32).shape == (6, 8, 64)
    assert max(most) <= 2


@pytest.mark.parametrize(
    ("rows", "message"),
    [([8], "but there are 1"), ([8, 8, 8], "more than the 2"), ([8, 9], "matrix 1 is"), ([], "at least one")],
)
def test_experts_must_be_as_announced(rows, message):
    with pytest.raises(ValueError, match=message):
        QuantTensor.from_experts((random_weight(INT4, n, 64) for n in rows), 2, torch.float32)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("string", ["int4wo-32", "int8wo", "fp8wo"])
def test_to_dtype_changes_what_the_layer_computes_in(string, dtype):
    module, matrix = quantized_linear(scheme=parse(string), kernel=None)
    before, parameter = module.weight.unpack(), module.weight
    module.to(dtype)
    x = torch.randn(3, 64, dtype=dtype)
    assert module.weight is parameter and module.weight.dtype == module(x).dtype == dtype
    assert module.weight.unpack().same_as(before)
    assert_product(module(x), x, matrix, module.bias)


def test_a_forced_kernel_is_kept_where_it_can_run_and_missed_where_it_cannot(spy):
    weight, matrices = quantized(kernel="spy", experts=(3,))
    assert (weight.bfloat16().kernel, weight.bfloat16().notes) == ("spy", [])
    half = weight.half()
    assert half.kernel != "spy" and half.notes[0] == "spy was asked for, but it has no float16"
    back = half.float()
    assert (back.kernel, back.notes) == ("spy", [])
    assert torch.equal(exact(half.unpack()), matrices) and torch.equal(exact(back.unpack()), matrices)


def test_a_kernel_that_was_not_forced_is_chosen_again(spy, monkeypatch):
    monkeypatch.setattr(kernels, "_PREFERENCE", [spy, kernels.KERNELS["reference"]])
    weight, _ = quantized(dtype=torch.float16, kernel=None)
    assert (weight.kernel, weight.notes) == ("reference", ["not spy: it has no float16"])
    assert (weight.float().kernel, weight.float().notes) == ("spy", [])


@pytest.mark.parametrize("duplicate", [torch.clone, copy.deepcopy, torch.Tensor.bfloat16, torch.Tensor.half])
def test_copies_share_no_memory(spy, duplicate):
    weight, matrix = quantized(kernel="spy")
    twin = duplicate(weight)
    assert spy.calls.count("written") == 1 + (twin.kernel == "spy")
    weight.copy_(quantized()[0])
    assert torch.equal(exact(twin.unpack()), matrix)


def test_deepcopy_keeps_shared_weights_shared_and_their_attributes():
    model = nn.ModuleList([quantized_linear()[0], quantized_linear()[0]])
    model[1].weight = model[0].weight
    model[0].weight.label = ["mine"]
    twin = copy.deepcopy(model)
    assert twin[0].weight is twin[1].weight is not model[0].weight
    assert isinstance(twin[0].weight, nn.Parameter) and twin[0].weight.label == ["mine"]


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("source_kernel", ["spy", "reference", None])
@pytest.mark.parametrize("target_kernel", ["spy", "reference", None])
def test_load_state_dict_across_kernels(spy, target_kernel, source_kernel, assign):
    source, matrix = quantized_linear(kernel=source_kernel)
    target, _ = quantized_linear(kernel=target_kernel)
    kernel, address = target.weight.kernel, target.weight.codes.data_ptr()
    spy.calls.clear()
    target.load_state_dict(source.state_dict(), assign=assign)
    if not assign:
        assert (target.weight.kernel, target.weight.codes.data_ptr()) == (kernel, address)
        assert spy.calls == ["written"] * (kernel == "spy")
    x = torch.randn(3, 64)
    assert_product(target(x), x, matrix, source.bias)


def test_copying_into_one_expert_changes_the_stack(spy):
    stack, matrices = quantized(experts=(3,), kernel="spy")
    stack[1], matrices[1] = quantized()
    assert torch.equal(exact(stack.unpack()), matrices)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (lambda: torch.randn(64, 64), "quantize again"),
        (lambda: quantized(64, 64, scheme=parse("int8wo"))[0], "int8wo .* into int4wo-32 .* assign=True"),
        (lambda: quantized(64, 64, scale_dtype=torch.float16)[0], "torch.float16 scales"),
        (lambda: quantized(64, 64, reordered=True)[0], "reordered"),
        (lambda: quantized(64, 64, transposed=True)[0], "transposed"),
        (lambda: quantized(64, 64)[0].to("meta"), "meta device"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_and_leaves_the_weight_whole(source, message):
    module, matrix = quantized_linear(64, 64)
    with pytest.raises(RuntimeError, match=f'(?s)"weight".*{message}'):
        module.load_state_dict({"weight": source()}, strict=False)
    assert torch.equal(exact(module.weight.unpack()), matrix)


def test_a_repack_that_fails_midway_leaves_the_weight_whole(spy, monkeypatch):
    stack, matrices = quantized(experts=(3,), kernel="spy")
    source, _ = quantized(experts=(3,))
    packs = iter([spy.pack(source.unpack(0))])
    monkeypatch.setattr(spy, "pack", lambda weight: next(packs, None) or torch.empty(2**62, dtype=torch.uint8))
    with pytest.raises(RuntimeError, match="allocate"):
        stack.copy_(source)
    assert torch.equal(exact(stack.unpack()), matrices)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("assign", [False, True])
def test_a_quantized_state_in_a_float_layer(assign):
    source, matrix = quantized_linear()
    target = nn.Linear(64, 24)
    target.load_state_dict(source.state_dict(), assign=assign)
    x = torch.randn(3, 64)
    assert_product(target(x), x, matrix, source.bias)
    assert isinstance(target.weight, QuantTensor) == assign


def test_a_float_state_assigned_to_a_quantized_layer():
    source, (target, _) = nn.Linear(64, 24), quantized_linear()
    target.load_state_dict(source.state_dict(), assign=True)
    x = torch.randn(3, 64)
    assert torch.equal(target(x), source(x)) and repr(target) == repr(source)


def test_through_the_meta_device_and_back(spy):
    module, matrix = quantized_linear(kernel="spy")
    state, size = copy.deepcopy(module.state_dict()), module.weight.packed_bytes
    module.to("meta")
    assert module.weight.is_meta and module.weight.packed_bytes == size
    assert module(torch.empty(3, 64, device="meta")).shape == (3, 24)
    with pytest.raises(NotImplementedError, match="to_empty"):
        module.weight.to("cpu")
    module.to_empty(device="cpu").load_state_dict(state)
    x = torch.randn(3, 64)
    assert_product(module(x), x, matrix, module.bias)
    assert module.weight.kernel == "spy"


@pytest.mark.parametrize("made_inside", [False, True])
def test_inference_mode(made_inside):
    with torch.inference_mode(made_inside):
        module, _ = quantized_linear()
    source, matrix = quantized_linear()
    x = torch.randn(3, 64, dtype=torch.bfloat16)
    with torch.inference_mode():
        module.load_state_dict(source.state_dict())
        module = copy.deepcopy(module).to(torch.bfloat16)
        assert_product(module(x), x, matrix, module.bias)
    with torch.no_grad():
        assert_product(F.linear(x, module.state_dict()["weight"].t().t()), x, matrix)


@pytest.mark.gpu
@pytest.mark.parametrize("string", ["int4wo-128", "int4wo-per_row", "int8wo", "fp8wo"])
@pytest.mark.parametrize("experts", [(), (3,)])
def test_moving_between_devices_repacks(string, experts):
    on_cpu, matrix = quantized(72, 320, scheme=STRINGS[string], dtype=torch.bfloat16, kernel=None, experts=experts)
    on_gpu = on_cpu.to("cuda")
    assert (on_gpu.kernel, on_gpu.device) == ("marlin", torch.device("cuda", torch.cuda.current_device()))
    x = torch.randn(3, 320, dtype=torch.bfloat16, device="cuda")
    assert_product(F.linear(x, on_gpu[1] if experts else on_gpu), x, (matrix[1] if experts else matrix).cuda())
    back = on_gpu.cpu()
    assert back.kernel == on_cpu.kernel and back.unpack().same_as(on_cpu.unpack())
    other, _ = quantized(72, 320, scheme=STRINGS[string], dtype=torch.bfloat16, kernel=None, experts=experts)
    assert on_gpu.copy_(other).unpack().same_as(other.unpack())


@pytest.mark.gpu
def test_a_forced_kernel_returns_with_its_device():
    module, matrix = quantized_linear(dtype=torch.bfloat16, kernel="marlin", device="cuda")
    assert "marlin was asked for" in module.cpu().weight.notes[0]
    x = torch.randn(3, 64, dtype=torch.bfloat16, device="cuda")
    assert_product(module.cuda()(x), x, matrix, module.bias)
    assert module.weight.kernel == "marlin"
