// Asks L2 for the first records that each warp of a later gated GEMV will read, while memory would otherwise be idle.
// Any later records would be evicted before their turn. The runs are those of `Work` in gemv.cu.
#pragma once
#include "ptx.cuh"

INLINE void prefetch_later_weights(const Ahead& ahead, u32 lane) {  // by one warp
  constexpr u32 RUNS = 16;
  if (!HOPPER || !ahead.count || lane >= RUNS) return;
  const u32 first_tile = blockIdx.x * ahead.out_tiles / gridDim.x;
  const u32 records = ((blockIdx.x + 1) * ahead.out_tiles / gridDim.x - first_tile) * 2 * ahead.k_tiles;
  const u32 run = (records + RUNS - 1) / RUNS, end = min(records, lane * run + min(run, ahead.first + ahead.count));
  _Pragma("unroll 1") for (u32 record = lane * run + ahead.first; record < end; record++) {
    const u32 segment = record / ahead.k_tiles;
    const u64 at = (first_tile + segment / 2) * ahead.k_tiles + record % ahead.k_tiles;
    prefetch_l2(ahead.codes[segment % 2] + at * ahead.record_bytes, ahead.record_bytes);
    for (const i64 start = clock64(); clock64() - start < ahead.pace;) {}
  }
}
