// Asks L2 for the first records of each tile of a later gated matrix, while memory would otherwise be idle.
#pragma once
#include "ptx.cuh"

INLINE void prefetch_later_weights(const Ahead& ahead, u32 lane) {  // by one warp
  if (!ahead.head_bytes) return;
  _Pragma("unroll 1") for (u32 at = blockIdx.x + lane * gridDim.x; at < 2 * ahead.tiles; at += 32 * gridDim.x) {
    prefetch_l2(ahead.codes[at % 2] + (u64)(at / 2) * ahead.tile_bytes, ahead.head_bytes);
  }
}
