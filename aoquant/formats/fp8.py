"""The FP8 reader: e4m3 weights with per-tensor, per-channel or block-wise scales."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from aoquant.core.scheme import Scheme
from aoquant.core.weight import Weight
from aoquant.formats import groups, known_keys, module_names
from aoquant.formats.base import Format
from aoquant.formats.module_tensors import ModuleTensors
from aoquant.formats.quant_config import Settings

_E4M3 = ("e4m3", "e4m3fn", "float8_e4m3", "float8_e4m3fn", "fp8")


class Fp8(Format):
    method = "fp8"
    suffixes = frozenset({"weight", "weight_scale", "weight_scale_inv"})
    harmless = known_keys.FP8
    has_dynamic = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        for key in ("fmt", "format", "expert_dtype"):
            if (found := settings.word(key, default="e4m3")) not in _E4M3:
                raise settings.error(f"FP8 checkpoints are read with {key} e4m3, not {found}")
        # Only GPTQModel writes these two keys. Its weight_scale_inv really is an inverse: 448 / amax.
        if (scope := settings.word("weight_scale_method")) not in ("", "tensor", "row", "block"):
            raise settings.error(f"weight_scale_method must be tensor, row or block, not {scope!r:.60}")
        semantics = settings.word("weight_scale_semantics", default="inverse" if scope else "")
        if semantics not in ("", "inverse"):
            raise settings.error(f"weight_scale_semantics is read only as 'inverse', not {semantics!r:.60}")
        self.inverse = bool(semantics)
        activations = settings.word("activation_scheme", default="dynamic")
        if activations not in ("dynamic", "static"):
            raise settings.error(f"activation_scheme must be dynamic or static, not {activations!r}")
        block = settings.block("weight_block_size")
        self.block = None if scope in ("tensor", "row") else block
        self.dynamic = activations == "dynamic" and not self.block and "activation_scale_ub" not in settings
        if self.inverse and "activation_scheme" not in settings:
            self.dynamic = False  # GPTQModel's FP8 is weight-only
        elif not self.dynamic:
            kind = "static" if activations == "static" else "block-wise" if self.block else "clipped"
            self._note_weight_only(f"{kind} fp8")

    def split(self, key: str) -> tuple[str, str]:
        module, suffix = module_names.split_stacked(key) or super().split(key)
        return module, {"scale_inv": "weight_scale_inv"}.get(suffix, suffix)

    def _shape(self, stored: ModuleTensors) -> Sequence[int]:
        return stored.peek("weight").shape

    def _read(self, stored: ModuleTensors, shape: tuple[int, ...]) -> Weight:
        *experts, n, _ = shape
        layout = f"an FP8 weight of shape {list(shape)}"
        codes = stored.take("weight", shape, (torch.float8_e4m3fn,), layout).view(torch.uint8)
        # Both names mean a multiplier, unless the config says otherwise.
        usual, other = ("weight_scale_inv", "weight_scale") if self.block else ("weight_scale", "weight_scale_inv")
        suffix = other if other in stored and usual not in stored else usual
        if self.block:
            rows, columns = self.block
            blocks = (*experts, groups.count(n, rows), groups.count(shape[-1], columns))
            scales = self._scales(stored, suffix, blocks, f"{layout} in blocks of {rows} by {columns}")
            return Weight(Scheme("fp8", columns), codes, groups.repeat_rows(scales, rows, n))
        per_tensor = stored.peek(suffix).numel() == (experts[0] if experts else 1)
        expected = groups.channelwise_shape(stored.peek(suffix), shape, per_tensor)
        scales = self._scales(stored, suffix, expected, f"{layout} with no weight_block_size in the config")
        scales = groups.repeat_rows(scales.reshape(*experts, -1, 1), n if per_tensor else 1, n)
        scheme = Scheme("fp8", activation="fp8", per_tensor=per_tensor) if self.dynamic else Scheme("fp8")
        return Weight(scheme, codes, scales)

    def _scales(self, stored: ModuleTensors, suffix: str, shape: Sequence[int], layout: str) -> Tensor:
        scales = groups.read_scales(stored, suffix, shape, layout)
        if not self.inverse:
            return scales
        if suffix != "weight_scale_inv":
            raise stored.error(suffix, "is a factor by its name, but the config's weight_scale_semantics is 'inverse'")
        if not (factors := scales.float().reciprocal()).isfinite().all():
            raise stored.error(suffix, "holds a zero, which no weight can be divided by. The checkpoint is damaged.")
        return factors
