"""Which launch runs a product: a pure function of its shape and the device."""

from __future__ import annotations

from dataclasses import dataclass, replace

from aoquant.kernels.marlin import programs
from aoquant.kernels.marlin.programs import Gemm, Gemv, Product


@dataclass(frozen=True)
class Cublas:
    """Leave the product to torch: fp8 by fp8 on the codes as they lie, or else on an unpacked copy."""

    quantized: bool


Tiling = Gemv | Gemm | Cublas


def can_quantize(product: Product) -> bool:
    layout = product.layout
    has_arithmetic = layout.spec.scheme.element == "int8" or product.gpu.capability >= (8, 9)
    return layout.takes_quantized_input and has_arithmetic and layout.depth <= 512


def fit_gemv(product: Product, tiling: Gemv) -> Gemv | None:
    for depth in range(tiling.depth, 1, -1):
        fitted = replace(tiling, depth=depth)
        if programs.gemv(product, fitted).shared_bytes <= product.gpu.shared_for(tiling.resident):
            return fitted
    return None


def choose(product: Product) -> Tiling:
    gpu, layout = product.gpu, product.layout
    if product.rows <= (16 if product.experts else 8):
        across = product.rows // (product.summed or 1) if product.experts else 1
        blocks = max(1, min(product.out_tiles, gpu.processors // across))
        if tiling := fit_gemv(product, Gemv(16, 4, 6, blocks)):
            return tiling
    rows = 2 * product.rows // product.experts if product.experts else product.rows
    height = next((h for h in (16, 32, 64) if rows <= h), 128 if gpu.hopper else 64)
    quantized = can_quantize(product) and rows > 16
    if product.experts:
        return Gemm(height, 4 if height < 128 else 8, 2, resident=2 if height < 128 and gpu.hopper else 1, quantized=quantized)
    if rows >= 1000 and (not gpu.hopper and not quantized or quantized and layout.row_major and product.bf16 and not layout.spec.out_features % 16):
        return Cublas(quantized)
    tiles = 2 if rows > 256 else 1
    work = -(-layout.tiles // (8 * tiles)) * -(-rows // height)
    split = max(1, min(4, layout.depth, gpu.processors // work))
    return Gemm(height, 8, tiles, split, 2 if height < 128 and gpu.hopper else 1, quantized)


def quantizable(layout):
    return layout.takes_quantized_input and layout.depth <= 512


def choose_pair(first, second, choose):
    a, b = choose(first), choose(second)
    if isinstance(a, Gemv) and isinstance(b, Gemm):
        a = b
    return a, b
