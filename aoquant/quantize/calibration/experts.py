"""Calibrating a module of fused experts: each on the tokens that are routed to it, weighted by their shares."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from aoquant.core.rounding import round_to_nearest
from aoquant.core.scheme import Scheme
from aoquant.core.weight import Weight
from aoquant.nn.moe import first_name
from aoquant.quantize.calibration.methods import Moments, choose_scales, round_stack

_CHUNK = {"cpu": 1 << 23}  # elements of the experts that are solved side by side
# Times GPTQ's damping, for the fit to the float model. Tokens with large shares rule an expert's sums, so it has far
# fewer to learn from than their count says.
_RIDGE = 16


@dataclass(frozen=True)
class Routing:
    inputs: Tensor  # [T, K]
    ids: Tensor  # [T, top_k]
    shares: Tensor  # [T, top_k]
    float_inputs: Tensor | None  # the same tokens in the float model, if the experts are to be fitted to it
    importance: Tensor | None = None  # [T, 1]: how much an error in each token's output counts, if not all alike


def calibrate(
    module: Any, method: str, schemes: Mapping[str, Scheme], routing: Routing
) -> tuple[dict[str, list[Weight]], list[int]]:
    """Each parameter's experts, whose values the working copy `module` then holds, and those that saw no token."""
    stacks = {name: _stack(module, name) for name in (first_name(module), "down_proj")}
    used = set(routing.ids[routing.shares != 0].unique().tolist())
    seen, unseen = ([e for e in range(len(module.down_proj)) if (e in used) == wanted] for wanted in (True, False))
    found = {name: {e: round_to_nearest(stacks[name][e], scheme) for e in unseen} for name, scheme in schemes.items()}
    largest = max(max(stack.shape[1:]) * stack.shape[2] for stack in stacks.values())
    size = max(1, _CHUNK.get(module.down_proj.device.type, 1 << 27) // largest)
    for start in range(0, len(seen), size):
        chunk = seen[start : start + size]
        for name, weight in _calibrate_some(module, method, schemes, routing, chunk).items():
            found[name] |= {expert: weight.expert(index) for index, expert in enumerate(chunk)}
    return {name: [weights[e] for e in sorted(weights)] for name, weights in found.items()}, unseen


def _calibrate_some(
    module: Any, method: str, schemes: Mapping[str, Scheme], routing: Routing, chunk: list[int]
) -> dict[str, Weight]:
    up, down = _stack(module, first_name(module)), _stack(module, "down_proj")
    folds = method != "gptq" and len(schemes) == 2 and _is_linear_in_up(module)
    tokens, wanted, found = {}, {}, {}
    for expert in chunk:
        rows, slots = (routing.ids == expert).nonzero(as_tuple=True)
        inputs, shares = routing.inputs[rows].to(up.device), routing.shares[rows, slots].to(up).unsqueeze(1)
        # A few tokens may have hidden states thousands of times the others'. Counted in full, their gaps would be
        # learnt by heart, through channels that every other token uses. The inputs are normed, and need no such care.
        counted = shares if routing.importance is None else shares * routing.importance[rows].to(up)
        tokens[expert] = inputs, shares, counted
        if method != "gptq":
            source = inputs if routing.float_inputs is None else routing.float_inputs[rows].to(up.device)
            wanted[expert] = _hidden(module, expert, source) * counted
        if folds:
            channels = torch.arange(down.shape[2], device=down.device)
            moments = Moments.of(wanted[expert], full=method == "awq")
            scales = choose_scales(method, down[expert], schemes["down_proj"], channels, moments)
            up[expert, -len(scales) :] /= scales.unsqueeze(1)
            down[expert] *= scales
            wanted[expert] /= scales

    def finish(name: str, inputs: list[Tensor], shortfall: Tensor | None = None) -> None:
        stack, seen = _stack(module, name), list(map(Moments.of, inputs))
        found[name] = round_stack(method, stack[chunk], schemes[name], seen, shortfall, _RIDGE)
        stack[chunk] = found[name].dequantize()

    if first_name(module) in schemes:
        finish(first_name(module), [inputs * shares for inputs, shares, _ in tokens.values()])
    if "down_proj" in schemes:
        hidden = {expert: _hidden(module, expert, inputs) * counted for expert, (inputs, _, counted) in tokens.items()}
        gaps = (down[expert] @ ((wanted[expert] - states).T @ states) for expert, states in hidden.items())
        finish("down_proj", list(hidden.values()), torch.stack(list(gaps)) if method == "best" else None)
    return found


def _stack(module: Any, name: str) -> Tensor:
    """A view as `[E, N, K]`."""
    return getattr(module, name).mT if module.is_transposed else getattr(module, name)


def _hidden(module: Any, expert: int, inputs: Tensor) -> Tensor:
    name = first_name(module)
    outputs = inputs @ _stack(module, name)[expert].T
    if module.has_bias:
        outputs += getattr(module, f"{name}_bias")[expert]
    return module._apply_gate(outputs) if module.has_gate else module.act_fn(outputs)


def _is_linear_in_up(module: Any) -> bool:
    """Whether scaling the second half of the first projection's rows scales the hidden states alike, at any size."""
    if not module.has_gate or module.has_bias:
        return False
    width = _stack(module, "down_proj").shape[2]
    outputs = torch.randn(8, 2 * width, generator=torch.Generator().manual_seed(0), device="cpu").to(module.down_proj)
    scaled = torch.cat([outputs[:, :width], outputs[:, width:] * 4096], 1)
    return torch.allclose(module._apply_gate(scaled), module._apply_gate(outputs) * 4096, rtol=1e-5, atol=0)
