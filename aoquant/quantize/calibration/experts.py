"""Calibration of fused MoE experts, each on the tokens that are routed to it, weighted by their top-k weights."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from aoquant.core.rounding import round_to_nearest
from aoquant.core.scheme import Scheme
from aoquant.core.weight import Weight
from aoquant.nn.moe import activate, first_name
from aoquant.quantize.calibration.methods import InputStats, choose_scales, quantize_stack
from aoquant.quantize.calibration.user_method import UserMethod

_CHUNK = {"cpu": 1 << 23}  # elements of the experts that are solved side by side
# Times GPTQ's damping, for the fit to the float model. Tokens with large top-k weights dominate an expert's Hessian,
# so its effective sample size is far below its token count.
_RIDGE = 16


@dataclass(frozen=True)
class Routing:
    inputs: Tensor  # [T, K]
    topk_ids: Tensor  # [T, top_k]
    topk_weights: Tensor  # [T, top_k]
    float_inputs: Tensor | None  # the same tokens in the float model, if the experts are to be fitted to it
    importance: Tensor | None = None  # [T, 1]: how much an error in each token's output counts, if not all alike


def calibrate(
    module: Any, method: str | UserMethod, schemes: Mapping[str, Scheme], routing: Routing
) -> tuple[dict[str, list[Weight]], list[int]]:
    """Each parameter's quantized experts, and the experts that saw no token. `module` gets the dequantized values."""
    stacks = {name: _stack(module, name) for name in (first_name(module), "down_proj")}
    used = set(routing.topk_ids[routing.topk_weights != 0].unique().tolist())
    seen, unseen = ([e for e in range(len(module.down_proj)) if (e in used) == flag] for flag in (True, False))
    found = {name: {e: round_to_nearest(stacks[name][e], scheme) for e in unseen} for name, scheme in schemes.items()}
    largest = max(max(stack.shape[1:]) * stack.shape[2] for stack in stacks.values())
    size = max(1, _CHUNK.get(module.down_proj.device.type, 1 << 27) // largest)
    for start in range(0, len(seen), size):
        chunk = seen[start : start + size]
        for name, weight in _calibrate_chunk(module, method, schemes, routing, chunk).items():
            found[name] |= {expert: weight.expert(index) for index, expert in enumerate(chunk)}
    return {name: [weights[e] for e in sorted(weights)] for name, weights in found.items()}, unseen


def _calibrate_chunk(
    module: Any, method: str | UserMethod, schemes: Mapping[str, Scheme], routing: Routing, chunk: list[int]
) -> dict[str, Weight]:
    up, down = _stack(module, first_name(module)), _stack(module, "down_proj")
    rescales = method in ("awq", "best")
    folds = rescales and len(schemes) == 2 and _is_linear_in_up(module)
    tokens, targets, found = {}, {}, {}
    for expert in chunk:
        rows, slots = (routing.topk_ids == expert).nonzero(as_tuple=True)
        inputs, topk_weights = routing.inputs[rows].to(up.device), routing.topk_weights[rows, slots].to(up).unsqueeze(1)
        # A few tokens have massive activations. At full weight their errors would be overfitted, through channels
        # that every other token uses. The inputs come from a norm, and need no such care.
        weights = topk_weights if routing.importance is None else topk_weights * routing.importance[rows].to(up)
        tokens[expert] = inputs, topk_weights, weights
        if rescales:
            source = inputs if routing.float_inputs is None else routing.float_inputs[rows].to(up.device)
            targets[expert] = _hidden(module, expert, source) * weights
        if folds:
            assert isinstance(method, str)
            channels = torch.arange(down.shape[2], device=down.device)
            moments = InputStats.of(targets[expert], full=method == "awq")
            scales = choose_scales(method, down[expert], schemes["down_proj"], channels, moments)
            up[expert, -len(scales) :] /= scales.unsqueeze(1)
            down[expert] *= scales
            targets[expert] /= scales

    def finish(name: str, inputs: list[Tensor], cross_term: Tensor | None = None) -> None:
        stack, stats = _stack(module, name), list(map(InputStats.of, inputs))
        if isinstance(method, UserMethod):
            pairs = zip(chunk, stats, strict=True)
            found[name] = Weight.stack([method.quantize(name, stack[e], schemes[name], each, e) for e, each in pairs])
        else:
            found[name] = quantize_stack(method, stack[chunk], schemes[name], stats, cross_term, _RIDGE)
        stack[chunk] = found[name].dequantize()

    if first_name(module) in schemes:
        finish(first_name(module), [inputs * topk_weights for inputs, topk_weights, _ in tokens.values()])
    if "down_proj" in schemes:
        hidden = {expert: _hidden(module, expert, inputs) * weights for expert, (inputs, _, weights) in tokens.items()}
        cross = (down[expert] @ ((targets[expert] - states).T @ states) for expert, states in hidden.items())
        finish("down_proj", list(hidden.values()), torch.stack(list(cross)) if method == "best" else None)
    return found


def _stack(module: Any, name: str) -> Tensor:
    """The experts' matrices, as an `[E, N, K]` view."""
    return getattr(module, name).mT if module.is_transposed else getattr(module, name)


def _hidden(module: Any, expert: int, inputs: Tensor) -> Tensor:
    name = first_name(module)
    outputs = inputs @ _stack(module, name)[expert].T
    if module.has_bias:
        outputs += getattr(module, f"{name}_bias")[expert]
    return activate(module, outputs)


def _is_linear_in_up(module: Any) -> bool:
    """Whether the gated activation is linear in up_proj's output, so that AWQ scales can be folded into it."""
    if not module.has_gate or module.has_bias:
        return False
    size = _stack(module, "down_proj").shape[2]
    outputs = torch.randn(8, 2 * size, generator=torch.Generator().manual_seed(0), device="cpu").to(module.down_proj)
    scaled = torch.cat([outputs[:, :size], outputs[:, size:] * 4096], 1)
    return torch.allclose(activate(module, scaled), activate(module, outputs) * 4096, rtol=1e-5, atol=0)
