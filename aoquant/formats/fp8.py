"""FP8 checkpoints: e4m3 weights with one scale for the matrix, for each row, or for each block."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from aoquant.formats import groups, names
from aoquant.formats.base import Format
from aoquant.formats.settings import Settings
from aoquant.formats.stored import Stored
from aoquant.scheme import Scheme
from aoquant.weight import Weight


class Fp8(Format):
    method = "fp8"
    suffixes = frozenset({"weight", "weight_scale", "weight_scale_inv"})

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        for key, known in (("fmt", "e4m3"), ("expert_dtype", "fp8")):
            if (found := settings.word(key, default=known)) != known:
                raise settings.error(f"FP8 checkpoints are read with {key} {known}, not {found}")
        activations = settings.word("activation_scheme", default="dynamic")
        if activations not in ("dynamic", "static"):
            raise settings.error(f"activation_scheme must be dynamic or static, not {activations!r}")
        self.block = settings.block("weight_block_size")
        self.dynamic = activations == "dynamic" and not self.block and "activation_scale_ub" not in settings
        if not self.dynamic:
            kind = "static" if activations == "static" else "block-wise" if self.block else "clipped"
            self._note_weight_only(f"{kind} fp8")

    def split(self, key: str) -> tuple[str, str]:
        module, suffix = names.split_stacked(key) or super().split(key)
        return module, {"scale_inv": "weight_scale_inv"}.get(suffix, suffix)

    def _shape(self, stored: Stored) -> Sequence[int]:
        return stored.peek("weight").shape

    def _read(self, stored: Stored, shape: tuple[int, ...]) -> Weight:
        *experts, n, _ = shape
        layout = f"an FP8 weight of shape {list(shape)}"
        codes = stored.take("weight", shape, (torch.float8_e4m3fn,), layout).view(torch.uint8)
        # Both names mean a factor.
        usual, other = ("weight_scale_inv", "weight_scale") if self.block else ("weight_scale", "weight_scale_inv")
        suffix = other if other in stored and usual not in stored else usual
        if self.block:
            rows, columns = self.block
            blocks = (*experts, groups.count(n, rows), groups.count(shape[-1], columns))
            scales = groups.read_scales(stored, suffix, blocks, f"{layout} in blocks of {rows} by {columns}")
            return Weight(Scheme("fp8", columns), codes, groups.repeat_rows(scales, rows, n))
        per_tensor = stored.peek(suffix).numel() == (experts[0] if experts else 1)
        expected = groups.whole_rows_shape(stored.peek(suffix), shape, per_tensor)
        scales = groups.read_scales(stored, suffix, expected, f"{layout} with no weight_block_size in the config")
        scales = groups.repeat_rows(scales.reshape(*experts, -1, 1), n if per_tensor else 1, n)
        scheme = Scheme("fp8", activation="fp8", per_tensor=per_tensor) if self.dynamic else Scheme("fp8")
        return Weight(scheme, codes, scales)
