"""A Llama-like model as a run of launches. At a few rows a dense block is five of them:

norm + q, k, v  ─▶  rotary + cache + attention  ─▶  o + residual  ─▶  norm + gate, up + SiLU  ─▶  down + residual
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from aoquant import kernels
from aoquant.core.scheme import Scheme
from aoquant.core.spec import Spec
from aoquant.engine import anatomy
from aoquant.engine.fused.block import Block
from aoquant.engine.fused.projection import Projection
from aoquant.kernels.cuda.attention import attention
from aoquant.kernels.cuda.attention.attention import AttentionKernels, Layer
from aoquant.kernels.cuda.gemm.packing import TILE_N
from aoquant.kernels.cuda.marlin import Marlin
from aoquant.kernels.cuda.moe.route import MoeRoute
from aoquant.kernels.cuda.norm.rms_norm import Norm, Residual, add_rms_norm
from aoquant.nn.tensor import QuantTensor

_ANY_WEIGHT = Spec(Scheme("int8"), TILE_N, 128, torch.float32)


def why_not(model: Any) -> str | None:
    """Why `FusedModel` cannot stand in for this model, which is on one device. None if it can.

    All ranks of a split model must get the same answer, so nothing here depends on the size of a slice.
    """
    if reason := anatomy.why_not(model) or kernels.objection(_marlin(), _ANY_WEIGHT, model.device, model.dtype):
        return reason
    parts = anatomy.read(model)
    width, head_width = len(parts.norm[0]), parts.blocks[0].attention.width
    if width % 8 or head_width % 8 or head_width > attention.WIDEST_HEAD:
        return (
            f"it needs widths that 8 divides and heads of at most {attention.WIDEST_HEAD}, not {width} and {head_width}"
        )
    moes = [block.mlp for block in parts.blocks if isinstance(block.mlp, anatomy.Moe)]
    stacks = {id(weight) for moe in moes for weight in moe.experts.parameters()}
    for name, weight in model.named_parameters():
        if weight.dtype != model.dtype:
            return f"{name} is in {weight.dtype}, unlike the rest"
        if type(weight) is QuantTensor:
            continue
        if type(weight) is not nn.Parameter or id(weight) in stacks:
            return f"{name} is not quantized by aoquant, and runs faster compiled"
        if not weight.is_contiguous() or weight.data_ptr() % 16:
            return f"{name} is not contiguous and aligned in memory"
    return None


def _marlin() -> Marlin:
    marlin = kernels.named("marlin")
    assert isinstance(marlin, Marlin)
    return marlin


class FusedModel:
    """Reads the model's own weights where they lie, and so is valid until one of them is replaced or moved."""

    def __init__(self, model: Any, max_length: int) -> None:
        self._parts = parts = anatomy.read(model)
        self._like, self._columns = parts.norm[0], max_length
        self.gpu = gpu = _marlin().describe(self._like.get_device())
        route = MoeRoute(self._like.device)
        self._attention = AttentionKernels(gpu, parts.turns(max_length))
        self._projections: list[Projection] = []
        self._blocks = [Block(block, route, self._projection) for block in parts.blocks]
        self._layers: list[Layer] = []

    def _projection(self, *layers: nn.Linear) -> Projection:
        self._projections.append(Projection(layers))
        return self._projections[-1]

    def has_room(self, rows: int) -> bool:
        return bool(self._layers) and len(self._layers[0].cache) >= rows

    def make_room(self, rows: int) -> None:
        """Replace the cache by an empty one."""
        self._layers = []  # frees the old one first
        self._layers = [
            Layer(b.heads, b.head_norms, self._like.new_empty(rows, 2, b.heads.keys, self._columns, b.heads.width))
            for b in self._blocks
        ]

    def check_orders(self) -> None:
        if pairs := [pair for each in self._projections for pair in each.same_orders]:
            firsts, others = (torch.cat(orders, 1) for orders in zip(*pairs, strict=True))
            if not firsts.equal(others):
                raise RuntimeError("the weights were overwritten with other column orders; make a new Decoder")

    def prefill(self, ids: Tensor, starts: Tensor) -> Tensor:
        """Fill the cache from `[B, L]` ids that are padded on the left, and give the `[B, V]` next logits."""
        self.check_orders()
        return self.read(ids, starts, starts.new_full([1], ids.shape[1] - 1), bool(starts.any()))

    def read(self, ids: Tensor, starts: Tensor, last: Tensor, padded: bool) -> Tensor:
        """The same with no wait for the device, and for the logits after column `last`."""
        rows, length = ids.shape
        windows = {block.heads.window for block in self._blocks}
        masks = {size: attention.prompt_mask(starts, length, size, padded) for size in windows}
        stream = self._run(ids, lambda at, inputs: self._attention.prefill(at, inputs, starts, masks[at.heads.window]))

        def pick(tensor: Tensor) -> Tensor:
            return tensor.unflatten(0, (rows, length)).index_select(1, last).squeeze(1)

        shares = None if stream.pending_weights is None else pick(stream.pending_weights)
        return self._logits(Residual(pick(stream.base), tuple(map(pick, stream.pending)), shares))

    def __call__(self, tokens: Tensor, column: Tensor, starts: Tensor) -> Tensor:
        """Write `[B, 1]` tokens at `column`, and give the next logits. Calling it twice does no harm."""
        return self._logits(self._run(tokens, lambda at, inputs: self._attention.attend(at, inputs, starts, column)))

    def _run(self, ids: Tensor, attend: Callable[[Layer, Sequence[Tensor]], Tensor]) -> Residual:
        stream = Residual(self._parts.embed(ids).flatten(0, 1).contiguous())
        for block, layer in zip(self._blocks, self._layers, strict=True):
            stream, inputs = block.inputs.after_norm(stream, block.attention_norm)
            stream = block.mlp(block.output.onto(stream, attend(layer, inputs)), block.mlp_norm)
        return stream

    def _logits(self, stream: Residual) -> Tensor:
        return self._parts.head(add_rms_norm(stream, Norm(*self._parts.norm))[1])
