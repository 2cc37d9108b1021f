// Asks L2 for weights that later kernels will read, at a time when memory would otherwise be idle.
//
// Each of up to four ranges is cut into eight chunks for each block, and the head of every chunk is fetched, so that all
// blocks of the kernel that reads the range gain alike.
#pragma once
#include "ptx.cuh"

INLINE void prefetch_l2(const u8* from, u32 bytes) {
#if HOPPER
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
#endif
}

INLINE void prefetch_later_weights(const Args& args, int lane) {  // by one warp
  if (!HOPPER || !args.prefetch[0].vectors) return;
  const Range range = args.prefetch[lane / 8];
  const u32 chunks = 8 * gridDim.x, stride = (range.vectors + chunks - 1) / chunks;
  const u32 first = (8 * blockIdx.x + lane % 8) * stride;
  const u32 vectors = first < range.vectors ? min((u32)(stride * range.fraction), range.vectors - first) : 0;
  for (int piece = 0; piece < 8; piece++) {
    if (vectors && lane % 8 == piece) prefetch_l2(range.data + 16ull * first, 16 * vectors);
    for (const i64 start = clock64(); clock64() - start < args.prefetch[0].pace;) {}
  }
}
