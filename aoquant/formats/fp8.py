"""The FP8 reader: e4m3 weights with per-tensor, per-channel or block-wise scales, and fp4 ones beside them."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from aoquant.core.scheme import Scheme
from aoquant.core.weight import Weight
from aoquant.formats import bits, groups, known_keys, module_names, nvfp4
from aoquant.formats.base import Format
from aoquant.formats.module_tensors import ModuleTensors
from aoquant.formats.mxfp4 import MXFP4
from aoquant.formats.quant_config import Settings

_E4M3 = ("e4m3", "e4m3fn", "float8_e4m3", "float8_e4m3fn", "fp8")
_FP4_BYTES = (torch.int8, torch.uint8)
MX_BLOCK = (1, 32)


class Fp8(Format):
    method = "fp8"
    suffixes = frozenset({"weight", "weight_scale", "weight_scale_inv", "weight_scale_2"})
    harmless = known_keys.FP8
    has_dynamic = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        if (experts := settings.word("expert_dtype", default="e4m3")) not in (*_E4M3, "fp4"):
            raise settings.error(f"FP8 checkpoints are read with expert_dtype e4m3 or fp4, not {experts}")
        for key in ("fmt", "format"):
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
        if not block and settings.word("quant_method") == "mxfp8":
            block = MX_BLOCK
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

    def has_tensors(self, keys: Collection[str]) -> bool:
        # DeepSeek-V4's `scale` is not among the suffixes, since norms and routers have float parameters of that name.
        scaled = (key.removesuffix("scale") for key in keys if key.endswith(".scale"))
        return super().has_tensors(keys) or not {f"{module}weight" for module in scaled}.isdisjoint(keys)

    def _shape(self, stored: ModuleTensors) -> Sequence[int]:
        if not (self._is_nvfp4(stored) or _is_fp4(stored)):
            return stored.peek("weight").shape
        *rows, pairs = stored.peek("weight", 2).shape
        return *rows, pairs * 2

    def _read(self, stored: ModuleTensors, shape: tuple[int, ...]) -> Weight:
        if self._is_nvfp4(stored):
            return nvfp4.read(stored, shape, ("weight", "weight_scale", "weight_scale_2"))
        if _is_fp4(stored):
            return self._read_fp4(stored, shape)
        *experts, n, _ = shape
        layout = f"an FP8 weight of shape {list(shape)}"
        codes = stored.take("weight", shape, (torch.float8_e4m3fn,), layout).view(torch.uint8)
        suffix = self._scale_suffix(stored)
        if self.block:
            rows, columns = self.block
            blocks = (*experts, groups.count(n, rows), groups.count(shape[-1], columns))
            # ModelOpt keeps the axes inside a block, with a length of 1.
            kept = (blocks[0], 1, blocks[1], 1) if stored.peek(suffix).ndim == 4 and not experts else blocks
            scales = self._scales(stored, suffix, kept, f"{layout} in blocks of {rows} by {columns}").reshape(blocks)
            return Weight(Scheme("fp8", columns), codes, groups.repeat_rows(scales, rows, n))
        per_tensor = stored.peek(suffix).numel() == (experts[0] if experts else 1)
        expected = groups.channelwise_shape(stored.peek(suffix), shape, per_tensor)
        scales = self._scales(stored, suffix, expected, f"{layout} with no weight_block_size in the config")
        scales = groups.repeat_rows(scales.reshape(*experts, -1, 1), n if per_tensor else 1, n)
        scheme = Scheme("fp8", activation="fp8", per_tensor=per_tensor) if self.dynamic else Scheme("fp8")
        return Weight(scheme, codes, scales)

    def _is_nvfp4(self, stored: ModuleTensors) -> bool:
        return "weight_scale_2" in stored

    def _read_fp4(self, stored: ModuleTensors, shape: tuple[int, ...]) -> Weight:
        *rows, k = shape
        layout = f"an MXFP4 expert of shape {list(shape)}"
        codes = bits.unpack(stored.take("weight", (*rows, groups.count(k, 2)), _FP4_BYTES, layout), 4, k)
        suffix, grid = self._scale_suffix(stored), (*rows, groups.count(k, MXFP4.group_size))
        stored.take(suffix, grid, groups.EXPONENTS, layout)
        return Weight(MXFP4, codes, groups.read_scales(stored, suffix, grid, layout))

    def _scale_suffix(self, stored: ModuleTensors) -> str:
        """The name of a module's scales. Each means a multiplier, unless the config says otherwise."""
        names = ("weight_scale_inv", "weight_scale") if self.block else ("weight_scale", "weight_scale_inv")
        return next((name for name in (*names, "scale") if name in stored), names[0])

    def _scales(self, stored: ModuleTensors, suffix: str, shape: Sequence[int], layout: str) -> Tensor:
        scales = groups.read_scales(stored, suffix, shape, layout)
        if not self.inverse:
            return scales
        if suffix != "weight_scale_inv":
            raise stored.error(suffix, "is a factor by its name, but the config's weight_scale_semantics is 'inverse'")
        if not (factors := scales.float().reciprocal()).isfinite().all():
            raise stored.error(suffix, "holds a zero, which no weight can be divided by. The checkpoint is damaged.")
        return factors


def _is_fp4(stored: ModuleTensors) -> bool:
    """Whether a module is an expert with two e2m1 codes in each byte, as DeepSeek-V4's are."""
    return module_names.is_expert(stored.module) and stored.peek("weight").dtype in _FP4_BYTES
