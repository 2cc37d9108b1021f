"""The gated delta rule, from the normed residual stream to the input of the output projection.

Each value head has a state S of `[key_dim, value_dim]`, and each token does

    S = decay * S;    S += outer(k, beta * (v - k @ S));    out = q @ S
"""

from __future__ import annotations

import math
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from aoquant.engine.batch import Chunk
from aoquant.engine.spec import GatedDelta
from aoquant.engine.torch_runner.cache import resized
from aoquant.engine.torch_runner.ops import joined_linear, rms_norm, widened
from aoquant.engine.torch_runner.step import Step

_BLOCK = 64  # tokens that the chunked form takes at once
_L2_EPS = 1e-6


class _Tokens(NamedTuple):
    """Each is `[value heads, tokens, width]`."""

    q: Tensor
    k: Tensor
    v: Tensor
    beta: Tensor
    log_decay: Tensor

    def part(self, start: int, end: int) -> _Tokens:
        return self if end - start == self.q.shape[1] else _Tokens(*(each[:, start:end] for each in self))


class RecurrentMixer:
    def __init__(self, spec: GatedDelta, like: Tensor) -> None:
        self._spec, self._qkvz, self._gates = spec, joined_linear(spec.qkvz), joined_linear(spec.gates)
        keys, values = spec.num_key_heads * spec.key_dim, spec.num_value_heads * spec.value_dim
        self._widths = [keys, keys, values, values]
        self._states = widened(like).new_empty(0, spec.num_value_heads, spec.key_dim, spec.value_dim)
        self._histories = like.new_empty(0, spec.conv.shape[2] - 1, len(spec.conv))  # the convolution's last inputs

    def resize(self, num_slots: int) -> None:
        self._states, self._histories = resized(self._states, 0, num_slots), resized(self._histories, 0, num_slots)

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        spec = self._spec
        qkvz, gates = self._qkvz(x), self._gates(x)
        if spec.grouped:
            qkvz, gates = self._ungrouped(qkvz, self._widths), self._ungrouped(gates, [spec.num_value_heads] * 2)
        qkv, z = qkvz.split_with_sizes([len(spec.conv), self._widths[3]], 1)
        b, a = widened(gates).T[:, :, None].chunk(2)
        log_decay = -widened(spec.a_log).exp().view(-1, 1, 1) * functional.softplus(a + spec.dt_bias.view(-1, 1, 1))
        beta = b.sigmoid()
        outs = [
            out for chunk, rows in step.parts for out in self._run(chunk, qkv[rows], beta[:, rows], log_decay[:, rows])
        ]
        mixed = torch.cat(outs, 1).transpose(0, 1).reshape(-1, spec.value_dim).to(x.dtype)
        return (rms_norm(mixed, spec.norm).view(z.shape) * functional.silu(widened(z))).to(x.dtype)

    def _ungrouped(self, x: Tensor, widths: list[int]) -> Tensor:
        heads = self._spec.num_key_heads
        parts = x.unflatten(1, (heads, -1)).split_with_sizes([width // heads for width in widths], 2)
        return torch.cat([part.flatten(1) for part in parts], 1)

    def _run(self, chunk: Chunk, qkv: Tensor, beta: Tensor, log_decay: Tensor) -> list[Tensor]:
        """The outputs of one chunk, in parts. It goes on from the slot that it reads, and fills its others."""
        if chunk.read_slot is None:
            state, history = (each.new_zeros(each.shape[1:]) for each in (self._states, self._histories))
        else:
            state, history = self._states[chunk.read_slot], self._histories[chunk.read_slot]
        inputs = torch.cat([history, qkv])
        tokens = _Tokens(*self._convolved(inputs), beta, log_decay)
        slots = dict(enumerate(chunk.write_slots, chunk.count + 1 - len(chunk.write_slots)))  # by the tokens before
        outs = []
        for start, end in pairwise(sorted({*range(0, chunk.count, _BLOCK), *slots, chunk.count})):
            out, state = (_one_token if end - start == 1 else _block)(state, tokens.part(start, end))
            outs.append(out)
            if end in slots:
                self._states[slots[end]], self._histories[slots[end]] = state, inputs[end : end + len(history)]
        return outs

    def _convolved(self, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The queries, keys and values of each value head."""
        spec = self._spec
        taps, wide = widened(spec.conv[:, 0]).T, widened(inputs)
        count = len(inputs) - len(taps) + 1
        total = wide[:count] * taps[0]
        for shift in range(1, len(taps)):
            total.addcmul_(wide[shift : shift + count], taps[shift])
        qk, v = functional.silu(total, inplace=True).split_with_sizes([2 * self._widths[0], self._widths[2]], 1)
        qk = qk.unflatten(1, (-1, spec.key_dim)).transpose(0, 1)
        qk = qk * qk.square().sum(2, keepdim=True).add_(_L2_EPS).rsqrt_()
        q, k = qk.repeat_interleave(spec.num_value_heads // spec.num_key_heads, 0).chunk(2)
        return q * spec.key_dim**-0.5, k, v.unflatten(1, (-1, spec.value_dim)).transpose(0, 1)


def _one_token(state: Tensor, token: _Tokens) -> tuple[Tensor, Tensor]:
    q, k, v, beta, log_decay = token
    state = state * log_decay.exp()
    state.addcmul_(k.mT, beta * (v - k @ state))
    return q @ state, state


def _block(state: Tensor, tokens: _Tokens) -> tuple[Tensor, Tensor]:
    """Each token's update depends linearly on those before it, so one triangular solve gives them all."""
    q, k, v, beta, log_decay = tokens
    total = log_decay.cumsum(1)
    later = torch.ones(q.shape[1], q.shape[1], dtype=torch.bool, device=q.device).triu_(1)
    between, since_start = (total - total.mT).masked_fill_(later, -math.inf).exp_(), total.exp()
    wanted = beta * (v - since_start * (k @ state))
    updates = torch.linalg.solve_triangular(beta * (k @ k.mT) * between, wanted, upper=False, unitriangular=True)
    out = since_start * (q @ state) + (q @ k.mT * between) @ updates
    return out, since_start[:, -1:] * state + (k * between[:, -1:].mT).mT @ updates
