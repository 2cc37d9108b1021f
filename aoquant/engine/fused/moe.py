"""A layer's MLP or experts as kernels, from the residual stream and its norm to the new residual stream.

Both are called with an `ending`: a `Residual` whose norm, scale and scalar say how the output joins the stream.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from aoquant.engine.fused.projection import Projection, on_marlin
from aoquant.engine.spec import Mlp, Moe
from aoquant.kernels.base import Packed
from aoquant.kernels.cuda.gemm.matmul import PLAIN, FusedInputs
from aoquant.kernels.cuda.gemm.packing import TILE_K, TILE_N, Layout
from aoquant.kernels.cuda.moe.experts import ExpertsForm, SwigluExperts, pack_shared_expert
from aoquant.kernels.cuda.moe.route import MoeRoute, choose
from aoquant.kernels.cuda.norm.rms_norm import Norm, NormForm, Residual, add_rms_norm, add_rms_norms
from aoquant.kernels.cuda.router import Routed, Router, is_plain
from aoquant.models.hooks import is_split
from aoquant.nn import moe
from aoquant.nn.tensor import QuantTensor


class DenseMlp:
    def __init__(self, spec: Mlp) -> None:
        hidden_size, self.activation = spec.down.weight.shape[0], spec.activation
        self.gate_up, self.down = Projection(spec.gate_up, hidden_size), Projection([spec.down], hidden_size)

    def __call__(self, residual: Residual, norm: Norm, ending: Residual) -> Residual:
        residual, hidden = self.gate_up.gated_after_norm(residual, norm, self.activation)
        return self.down.onto(ending._replace(base=residual.base), hidden)


class SparseMlp:
    """Routed experts, and the shared one. Experts that marlin's two matmuls cannot take run as `nn.moe` runs them."""

    def __init__(self, spec: Moe, route: MoeRoute) -> None:
        self._spec, self._route, experts = spec, route, spec.experts
        self._shared = DenseMlp(spec.shared) if spec.shared else None
        self._split = spec.module is not None and is_split(spec.module)
        stacks, dtype = (experts.gate_up_proj, experts.down_proj), experts.down_proj.dtype
        marlins = [on_marlin(each, experts.is_transposed) for each in stacks]
        # Other kernels' experts read the routing on the host.
        self.may_wait = any(type(each) is QuantTensor and not own for each, own in zip(stacks, marlins, strict=True))
        gate = spec.shared_gate
        plain_gate = gate.weight if gate and gate.bias is None and is_plain(gate.weight, dtype) else None
        self._other_gate = gate if plain_gate is None else None
        self._router = Router(**spec.router._asdict(), shared_gate=plain_gate)
        self._biases = (experts.gate_up_proj_bias, experts.down_proj_bias) if experts.has_bias else (None, None)
        self._fused = (
            all(marlins)
            and stacks[0].out_features % (2 * TILE_N) == 0
            and all(bias is None or bias.dtype == dtype for bias in self._biases)
            and not is_split(experts)
        )
        self._form = ExpertsForm(spec.activation, not experts.is_concatenated, experts.has_bias)
        self._shared_slots = 0
        if self._fused and spec.shared and not self._other_gate and self._router.kernels_choose(dtype):
            self._shared_slots = _shared_slots(spec, spec.shared)
        self._shared_packed = pack_shared_expert(*_three(spec.shared)) if self._shared_slots else (b"", b"")

    def __call__(self, residual: Residual, norm: Norm, ending: Residual) -> Residual:
        spec, shared = self._spec, self._shared
        if self._split:
            assert spec.module is not None
            residual, x = add_rms_norm(residual, norm)
            return ending._replace(base=residual.base).plus(spec.module(x[None])[0].contiguous())
        if spec.norms and shared and not self._route.is_one_kernel(residual.base, self._router):
            residual, x, (own, for_router) = add_rms_norms(residual, norm, spec.norms[0], spec.router.norm)
            assert own is not None
            dense = shared.down(shared.gate_up.gated(x, shared.activation))[0].contiguous()
            ending = ending._replace(base=residual.base).plus(dense, norm=spec.norms[1])
            routed = choose(own, own if for_router is None else for_router, self._router)
            return self._onto(ending, own, routed, 0, spec.norms[2])
        if spec.norms:
            if shared:
                residual, hidden = shared.gate_up.gated_after_norm(residual, norm, shared.activation)
                ending = ending.plus(shared.down(hidden)[0].contiguous(), norm=spec.norms[1])
            return self._experts_alone(residual, spec.norms[0], ending, 0, spec.norms[2])
        if not shared:
            return self._experts_alone(residual, norm, ending, 0)
        if self._shared_slots and self._matmuls(residual.base, shared_slots=self._shared_slots):
            return self._experts_alone(residual, norm, ending, self._shared_slots)
        residual, x, routed = self._route(residual, norm, self._router)
        weights = self._other_gate(x).float().sigmoid().flatten() if self._other_gate else routed.shared_weights
        ending = shared.down.onto(
            ending._replace(base=residual.base), shared.gate_up.gated(x, shared.activation), weights
        )
        return self._onto(ending, x, routed, 0)

    def _experts_alone(
        self, residual: Residual, norm: Norm, ending: Residual, shared_slots: int, output_norm: Norm | None = None
    ) -> Residual:
        """Routing and the experts, where nothing else reads x. One token's first matmul does the routing itself."""
        base, router = residual.base, self._router._replace(shared_slots=shared_slots)
        if len(base) == 1 and self._route.is_one_kernel(base, router):
            form = {"norm": NormForm.of(residual, norm), "router": router.form, "shared_slots": shared_slots}
            matmuls = self._matmuls(base, **form, **_adding(ending, output_norm))
            if matmuls and (board := self._route.board(*matmuls.board_shape)) is not None:
                (total, pending), (routed, routing) = residual.pack(norm), router.pack(base)
                prologue = FusedInputs(pending=pending, routing=routing, board=board)
                return self._run(matmuls, ending._replace(base=total.base), base, routed, output_norm, prologue)
        residual, x, routed = self._route(residual, norm, router)
        return self._onto(ending._replace(base=residual.base), x, routed, shared_slots, output_norm)

    def _onto(
        self, residual: Residual, x: Tensor, routed: Routed, shared_slots: int, output_norm: Norm | None = None
    ) -> Residual:
        if matmuls := self._matmuls(x, shared_slots=shared_slots, **_adding(residual, output_norm)):
            return self._run(matmuls, residual, x, routed, output_norm)
        assert not shared_slots
        experts, inputs = self._spec.experts, (x, routed.topk_ids, routed.topk_weights)
        y = experts(*inputs) if is_split(experts) else moe.forward(experts, *inputs)
        return residual.plus(y.contiguous(), norm=output_norm)

    def _matmuls(self, x: Tensor, **form: Any) -> SwigluExperts | None:
        if not self._fused:
            return None
        gate_up, down = self._spec.experts.gate_up_proj, self._spec.experts.down_proj
        ids = torch.Size([len(x), self._router.top_k + form["shared_slots"]])
        whole = self._form._replace(keeps_slots=True, **form)
        return down.plan.kernel.swiglu(gate_up.key, down.key, down.experts, ids, True, x.dtype, x.get_device(), whole)

    def _run(
        self,
        matmuls: SwigluExperts,
        residual: Residual,
        x: Tensor,
        routed: Routed,
        norm: Norm | None,
        prologue: FusedInputs = PLAIN,
    ) -> Residual:
        (ids, weights, _), experts = routed, self._spec.experts
        base = residual.base if matmuls.down.problem.residual else None
        packed = experts.gate_up_proj.packed, experts.down_proj.packed
        routes = matmuls.gate_up.sort(ids)
        y = matmuls(x, ids, routes, weights, *packed, base, self._shared_packed, self._biases, prologue)
        return residual.plus(y, norm=norm) if base is None else residual._replace(base=y)


def _adding(residual: Residual, output_norm: Norm | None) -> dict[str, Any]:
    """The fields of `ExpertsForm` with which the second matmul adds the residual, if no norm stands between them."""
    return {"residual": True, "scale": residual.scale} if residual.takes_sums and not output_norm else {}


def _shared_slots(spec: Moe, shared: Mlp) -> int:
    """Into how many routed experts a shared one can be cut where it lies, so that their kernels run it too."""
    experts, layers = spec.experts, [*shared.gate_up, shared.down]
    weights: list[Any] = [layer.weight for layer in layers]
    if not all(map(on_marlin, weights)) or any(layer.bias is not None or is_split(layer) for layer in layers):
        return 0
    if experts.has_bias or not experts.is_concatenated or spec.norms or shared.activation is not spec.activation:
        return 0
    width, stacks = experts.down_proj.in_features, [experts.gate_up_proj] * len(shared.gate_up) + [experts.down_proj]
    slots, rest = divmod(weights[-1].in_features, width)
    pairs = [(Layout.of(weight.spec), Layout.of(stack.spec)) for weight, stack in zip(weights, stacks, strict=True)]
    alike = all(a.config == b.config and not (a.row_major or a.spec.reordered or b.spec.reordered) for a, b in pairs)
    return slots if alike and not rest and (slots == 1 or width % TILE_K == 0) else 0


def _three(mlp: Any) -> Sequence[Packed]:
    """The gate, the up projection and the down projection, where the first two may be halves of one weight."""
    packed: list[Packed] = [layer.weight.packed for layer in (*mlp.gate_up, mlp.down)]
    if len(packed) == 2:
        codes, scales = packed[0].codes.chunk(2), packed[0].scales
        packed[:1] = [Packed(codes[i], None if scales is None else scales.chunk(2)[i], None, None) for i in range(2)]
    return packed
