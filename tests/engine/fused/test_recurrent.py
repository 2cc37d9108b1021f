"""The fused gated delta rule against a float64 recurrence, token by token, and against transformers' own modules."""

import random
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import silu, softplus

from aoquant.engine import families
from aoquant.engine.fused import recurrent
from aoquant.engine.fused.recurrent import Run
from aoquant.engine.spec import GatedDelta
from aoquant.kernels.cuda.norm.rms_norm import Norm, Residual, add_rms_norm
from aoquant.kernels.cuda.recurrent.delta import MAX_PENDING
from aoquant.nn import layer
from aoquant.nn.tensor import QuantTensor
from tests.engine.families import tiny
from tests.kernels.cuda.cases import own

OFFSET = 512  # bytes of other layers before and after this one's part of a slot


class Shape(NamedTuple):
    key_heads: int = 2
    group: int = 2
    key_dim: int = 32
    value_dim: int = 32
    hidden: int = 72
    dtype: torch.dtype = torch.bfloat16
    grouped: bool = False
    float32: bool = False  # A_log, dt_bias and the gated norm
    plus_one: bool = True


TINY = Shape()
ODD = Shape(1, 3, 64, 32, 520, torch.float16, grouped=True, float32=True, plus_one=False)
WIDE = Shape(1, 1, 128, 128, dtype=torch.float16)
REAL = [Shape(16, 2, 128, 128, 2048), Shape(16, 3, 128, 128, 5120, torch.float16, grouped=True, float32=True)]


def make_spec(shape, device):
    def linear(width):
        made = nn.Linear(shape.hidden, width, False, device, shape.dtype).requires_grad_(False)
        made.weight.normal_(0, shape.hidden**-0.5)
        return made

    heads, own_dtype = shape.key_heads * shape.group, torch.float32 if shape.float32 else shape.dtype
    keys, values = shape.key_heads * shape.key_dim, heads * shape.value_dim
    qkvz = (linear(2 * keys + 2 * values),) if shape.grouped else (linear(2 * keys + values), linear(values))
    gates = (linear(2 * heads),) if shape.grouped else (linear(heads), linear(heads))
    conv = (torch.randn(2 * keys + values, 1, 4, device=device) / 2).to(shape.dtype)
    a_log = torch.linspace(-5, 1, heads, device=device).to(own_dtype)  # from a memory of hundreds of tokens to none
    dt_bias, weight = (torch.randn(size, device=device).to(own_dtype) for size in (heads, shape.value_dim))
    sizes = shape.key_heads, heads, shape.key_dim, shape.value_dim
    return GatedDelta(qkvz, gates, conv, a_log, dt_bias, Norm(weight, 1e-6), qkvz[0], *sizes, shape.grouped)


def apart(spec, whole, widths):
    """`[tokens, key heads * width]` for each of the widths."""
    if spec.grouped:
        return [part.flatten(1) for part in whole.unflatten(1, (spec.num_key_heads, -1)).split(widths, 2)]
    return whole.split([spec.num_key_heads * width for width in widths], 1)


def recurrence(spec, qkvz, gates, state, history):
    """For each token: its output, the size that the output's errors go by, and the state and history after it."""
    group = spec.num_value_heads // spec.num_key_heads
    *qkv, z = apart(spec, qkvz, [spec.key_dim] * 2 + [group * spec.value_dim] * 2)
    b, a = apart(spec, gates, [group] * 2)
    decays = (-spec.a_log.double().exp() * softplus(a + spec.dt_bias.double())).exp()
    for x, gate, beta, decay in zip(torch.cat(qkv, 1), silu(z), b.sigmoid(), decays, strict=True):
        window = torch.cat([history, x[:, None]], 1)
        q, k, v = silu((window * spec.conv[:, 0].double()).sum(1)).split([each.shape[1] for each in qkv])
        q, k = (each.view(-1, 1, spec.key_dim).repeat_interleave(group, 0) for each in (q, k))
        q, k = (each / (each.square().sum(2, keepdim=True) + 1e-6).sqrt() for each in (q, k))
        state, history = state * decay[:, None, None], window[:, 1:]
        state = state + k.mT @ (beta[:, None, None] * (v.view(-1, 1, spec.value_dim) - k @ state))
        output = (q @ state)[:, 0] / spec.key_dim**0.5
        scale = (output.square().mean(1, keepdim=True) + spec.norm.eps).rsqrt()
        factors = scale * spec.norm.weight.double() * gate.view(-1, spec.value_dim)
        usual = state.norm(dim=1) / spec.key_dim  # the output of a query in a random direction
        yield output * factors, ((output.abs() + usual) * factors).norm(dim=1), state, history


class Bench:
    """A mixer and some slots, which begin as NaN. Each step is checked from the states that the slots really hold."""

    def __init__(self, shape, device, spec=None, num_slots=12):
        self.spec, self.device, self.shape = spec or make_spec(shape, device), device, shape
        weight = torch.randn(shape.hidden, device=device) / 4 + (not shape.plus_one)
        self.norm = Norm(weight.to(shape.dtype), 1e-5, shape.plus_one)
        assert recurrent.why_not(self.spec) is None
        assert recurrent.state_bytes(self.spec) % 256 == 0
        size = num_slots, recurrent.state_bytes(self.spec) + 2 * OFFSET
        self.slots = torch.full(size, 255, dtype=torch.uint8, device=device)
        self.mixer = recurrent.Mixer(self.spec, recurrent.Kernels(self.norm.weight), OFFSET)

    def randn(self, rows):
        return 3 * torch.randn(rows, self.shape.hidden, device=self.device, dtype=self.shape.dtype)

    def run(self, runs, residual, num_runs=0, drafts=False):
        """Runs name slots by their numbers here, and None is zeros."""
        address = {None: 0} | {index: slot.data_ptr() for index, slot in enumerate(self.slots)}
        runs = [Run(first, count, address[read], [*map(address.get, writes)]) for first, count, read, writes in runs]
        words = np.full(recurrent.table_words(len(residual.base), num_runs), -7, np.int64)
        recurrent.fill_table(words, runs, len(residual.base), num_runs)
        return self.mixer(residual, self.norm, torch.from_numpy(words).to(self.device), num_runs, drafts)

    def stored(self, slots, index):
        part = torch.zeros_like(slots[0]) if index is None else slots[index]
        return [each.double() for each in recurrent.read(self.spec, part[OFFSET:-OFFSET])]

    def check(self, runs, num_tokens, num_runs=0, drafts=False, x=None, pending=False):
        residual, before = Residual(self.randn(num_tokens) if x is None else x), self.slots.clone()
        padding = sorted(set(range(num_tokens)) - {first + i for first, count, *_ in runs for i in range(count)})
        residual.base[padding] = torch.nan
        residual = residual.plus(self.randn(num_tokens)) if pending else residual
        added, y = self.run(runs, residual, num_runs, drafts)
        total, x = add_rms_norm(residual, self.norm)
        torch.testing.assert_close(added.base, total.base, rtol=0, atol=0, equal_nan=True)
        layers = self.spec.qkvz, self.spec.gates
        qkvz, gates = (torch.cat([each(x) for each in some], 1).double() for some in layers)
        if not num_runs and type(self.spec.gates[0].weight) is nn.Parameter:  # then they are never rounded
            weight = self.norm.weight.double() + self.norm.plus_one
            x = nn.functional.rms_norm(total.base.double(), [self.shape.hidden], weight, self.norm.eps)
            gates = x @ torch.cat([each.weight for each in self.spec.gates]).double().T
        eps, untouched = torch.finfo(y.dtype).eps, torch.ones_like(before, dtype=torch.bool)
        for first, count, read, writes in runs:
            # Chunks round q, k, v, T, P, the state and two results. Token by token, only the output is rounded.
            rows, chunked = slice(first, first + count), num_runs and count > 1
            tokens = recurrence(self.spec, qkvz[rows], gates[rows], *self.stored(before, read))
            for token, (output, size, state, history) in enumerate(tokens):
                error = (y[first + token].view_as(output) - output).norm(dim=1)
                assert (error <= (4 if chunked else 0.6) * eps * size + 1e-6).all(), (first, token, error / size / eps)
                if (index := token - count + len(writes)) >= 0:
                    found_state, found_history = self.stored(self.slots, writes[index])
                    error = (found_state - state).norm(dim=(1, 2)) / state.norm(dim=(1, 2))
                    assert (error <= (2 * eps if chunked else 2e-5)).all(), (first, token, error / eps)
                    assert found_history.equal(history)
                    untouched[writes[index], OFFSET:-OFFSET] = False
        assert not y[padding].any()
        assert not ((self.slots != before) & untouched).any()


def check_every_kind_of_step(bench):
    bench.check([(0, 70, None, [0]), (70, 1, None, [1]), (71, 2, None, [2]), (74, 32, None, [3])], 112, 6)
    bench.check([(0, 1, 1, [1]), (1, 2, 0, [4]), (3, 33, 0, [5]), (36, 3, 2, [2]), (39, 2, 3, [3])], 41, 5)
    bench.check([(0, 1, 5, [5])], 1)
    bench.check([(0, 1, 4, [4]), (1, 1, None, [6]), (3, 1, 3, [7])], 4, pending=True)
    bench.check([(0, 8, 4, range(4, 12)), (8, 1, 0, [0]), (9, 3, 1, [2, 3, 1])], 14, drafts=True)
    bench.check([(0, 5, 11, [0, 1])], 5, drafts=True)


@pytest.mark.parametrize("shape", [TINY, *(pytest.param(each, marks=pytest.mark.slow) for each in (ODD, WIDE))])
def test_every_kind_of_step(marlin_device, shape):
    check_every_kind_of_step(Bench(shape, marlin_device))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", REAL)
def test_real_sizes(shape):
    bench = Bench(shape, torch.device("cuda", 0), num_slots=40)
    check_every_kind_of_step(bench)
    bench.check([(0, 700, 0, [0]), *((700 + i, 1, 1, [2 + i]) for i in range(37))], 768, 64)
    bench.check([(i, 1, i, [i]) for i in range(39)], 40)


def test_random_ragged_steps(marlin_device):
    bench, rng, filled = Bench(TINY, marlin_device), random.Random(0), set()
    for _ in range(4):
        runs, first = [], 0
        for slot in rng.sample(range(5), rng.randint(1, 4)):
            runs.append(
                (first, rng.choice([1, 2, 3, 7, 8, 9, 31, 32, 33, 65]), slot if slot in filled else None, [slot])
            )
            filled.add(slot)
            first += runs[-1][1]
        bench.check(runs, first + rng.randrange(3), len(runs) + rng.choice([0, 40]))


def test_any_number_of_pending_updates_is_read_by_every_kind_of_step(marlin_device):
    bench = Bench(TINY, marlin_device)
    for step in range(2 * MAX_PENDING + 1):
        bench.check([(0, 1, 0 if step else None, [0])], 1)
        bench.slots[1:3] = bench.slots[0]
        bench.check([(0, 2, 1, [1]), (2, 1, 0, [3])], 3, 2)
        bench.check([(0, 2, 2, [2, 4])], 2, drafts=True)


def test_a_table_of_zeros_is_all_padding(marlin_device):
    bench = Bench(TINY, marlin_device)
    bench.check([], 3)
    bench.check([], 3, 2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.slow)], ids=str)
def test_repeated_keys_with_no_decay_or_a_strong_one(marlin_device, dtype):
    """With beta near 1, the powers of a chunk's matrix overflow fp16, and so would the inverse of its decays."""
    bench = Bench(TINY._replace(dtype=dtype), marlin_device)
    x = bench.randn(1).repeat(100, 1)
    x[::17] = bench.randn(6)
    bench.spec.a_log.copy_(torch.tensor([-30, -3, 4, 10]))
    b, a = (each.weight for each in bench.spec.gates)
    b += x[1] * (8 / x[1].float().norm() / TINY.hidden**0.5)
    a *= 20
    bench.check([(0, 100, None, [0])], 100, 1, x=x)
    bench.check([(0, 8, 0, range(8))], 8, drafts=True, x=x[12:20])


def test_quantized_gates(marlin_device):
    spec = make_spec(TINY, marlin_device)
    for gate in spec.gates:
        weight = own("int8wo").weight(*gate.weight.shape, device=marlin_device)
        layer.install(gate, "weight", QuantTensor.from_weight(weight, TINY.dtype, kernel="marlin"))
    bench = Bench(TINY, marlin_device, spec)
    bench.check([(0, 1, None, [0]), (1, 1, None, [1])], 2)


@pytest.mark.parametrize("name", ["qwen3_5", pytest.param("qwen3_next", marks=pytest.mark.slow)])
def test_it_matches_transformers(marlin_device, name):
    model = tiny.build(name, torch.float16).to(marlin_device).requires_grad_(False)
    block, own_layer = families.decoder_of(model).layers[0], families.read(model).layers[0]
    bench = Bench(Shape(hidden=len(own_layer.mixer_norm.weight), dtype=torch.float16), marlin_device, own_layer.mixer)
    bench.norm, x = own_layer.mixer_norm, bench.randn(45)
    steps = [
        bench.run([(0, 35, None, [0])], Residual(x[:35]), 1),
        bench.run([(0, 5, 0, [1])], Residual(x[35:40]), 1),
        bench.run([(0, 4, 1, [2, 3, 4, 5])], Residual(x[40:44]), drafts=True),
        bench.run([(0, 1, 5, [5])], Residual(x[44:])),
    ]
    block.float()
    found = block.linear_attn.out_proj(torch.cat([y for _, y in steps]).float())
    expected = block.linear_attn(block.input_layernorm(x.float()[None]))[0]
    assert ((found - expected).norm(dim=1) <= 8 * torch.finfo(torch.float16).eps * expected.norm(dim=1)).all()


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda spec: {"key_dim": 48}, "heads of 32, 64 or 128"),
        (lambda spec: {"num_value_heads": 3}, "same number of value heads"),
        (lambda spec: {"conv": spec.conv[..., :3]}, "convolution of 4"),
        (lambda spec: {"conv": spec.conv.float()}, "convolution in torch.bfloat16"),
        (lambda spec: {"a_log": spec.a_log.half()}, "A_log"),
        (lambda spec: {"norm": spec.norm._replace(plus_one=True)}, "plain weight"),
        (lambda spec: {"qkvz": spec.qkvz[:1]}, "widths"),
        (lambda spec: {"grouped": True}, "widths"),
    ],
)
def test_what_the_kernels_lack_is_refused(change, reason):
    spec = make_spec(TINY, "meta")
    assert recurrent.why_not(spec) is None
    assert reason in recurrent.why_not(spec._replace(**change(spec)))
