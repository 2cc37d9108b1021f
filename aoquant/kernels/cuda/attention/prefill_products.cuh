// The prefill kernel's two products, with wgmma on sm_90 and with mma.sync elsewhere. Both leave their results in the
// same registers: lane 4g + t holds columns 2t and 2t + 1 of rows g and g + 8 of each 16 x 8 tile.
//
// Their results may be used only after `finish`.
#pragma once
#include "prefill_stages.cuh"

constexpr int SUM_VECTORS = VECTORS / SLICES;
using Scores = float[M_TILES][BLOCK_N / 8][4];
using Weights = u32[M_TILES][BLOCK_N / 16][4];
using Sums = float[M_TILES][SUM_VECTORS][4];

// The first of a warp's 16 rows in one of its tiles, and its slice of the values.
constexpr int ROW_WARPS = WARPS / SLICES;
INLINE int first_row(int warp, int m) { return (m * ROW_WARPS + warp % ROW_WARPS) * 16; }
INLINE int slice_of(int warp) { return warp / ROW_WARPS; }

#if HOPPER
#include "prefill_wgmma.cuh"  // generated: see `_wgmma` in attention.py
static_assert(ROW_WARPS % 4 == 0, "a warpgroup takes 64 rows");

// Of rows of 128 bytes, swizzled, of which eight take 1,024 bytes. Values 64 apart are a panel of keys apart.
INLINE u64 descriptor(u32 address) { return 1ull << 62 | 64ull << 32 | BLOCK_N * 8 << 16 | (address & 0x3ffff) >> 4; }

template <int VECTORS> INLINE void pin_all(float (&results)[M_TILES][VECTORS][4]) {
  UNROLL for (int i = 0; i < M_TILES * VECTORS * 4; i++) pin(results[i / 4 / VECTORS][i / 4 % VECTORS][i % 4]);
}
template <typename Results> INLINE void finish(Results& results) {
  wgmma_wait<0>();
  pin_all(results);
}

INLINE void multiply_keys(Scores& scores, u32 queries, u32 keys, int warp) {
  const u64 a = descriptor(queries + first_row(warp / 4 * 4, 0) * 128), b = descriptor(keys);
  wgmma_fence();
  UNROLL for (int m = 0; m < M_TILES; m++) {
    UNROLL for (int k = 0; k < VECTORS; k += 2) {
      const int in_a = k / 8 * BLOCK_M * 8 + m * ROW_WARPS * 128 + k % 8, in_b = k / 8 * BLOCK_N * 8 + k % 8;
      if (k == 0) wgmma_first_keys(scores[m][0], a + in_a, b + in_b);
      else wgmma_keys(scores[m][0], a + in_a, b + in_b);
    }
  }
  wgmma_commit();
}

INLINE void multiply_values(Sums& sums, Weights& weights, u32 values, int warp) {
  const u64 b = descriptor(values + slice_of(warp) * SUM_VECTORS * BLOCK_N * 16);
  UNROLL for (int i = 0; i < M_TILES * BLOCK_N / 4; i++) pin(weights[i / (BLOCK_N / 4)][i / 4 % (BLOCK_N / 16)][i % 4]);
  pin_all(sums);
  wgmma_fence();
  UNROLL for (int m = 0; m < M_TILES; m++) {
    UNROLL for (int k = 0; k < BLOCK_N / 16; k++) wgmma_values(sums[m][0], weights[m][k], b + k * 128);
  }
  wgmma_commit();
}

#else

// A lane's address in the 16 x 16 matrix at a constant row and vector, in a form that leaves most of it an immediate.
template <int ROWS> INLINE u32 fragment(u32 base, int row, int vector, u32 lane_row, u32 lane_vector) {
  return base + lane_row * 128 + ((vector % 8 + lane_vector) ^ lane_row % 8) * 16 + (vector / 8 * ROWS + row) * 128;
}

template <typename Results> INLINE void finish(Results&) {}

INLINE void multiply_keys(Scores& scores, u32 queries, u32 keys, int warp) {
  const int lane = threadIdx.x % 32;
  UNROLL for (int i = 0; i < M_TILES * BLOCK_N / 2; i++) scores[i / (BLOCK_N / 2)][i / 4 % (BLOCK_N / 8)][i % 4] = 0;
  UNROLL for (int k = 0; k < VECTORS; k += 2) {
    u32 a[M_TILES][4];
    UNROLL for (int m = 0; m < M_TILES; m++) {
      const u32 row = first_row(warp, 0) + lane % 16;
      const uint4 q = ldmatrix_x4(fragment<BLOCK_M>(queries, m * ROW_WARPS * 16, k, row, lane / 16));
      UNROLL for (int i = 0; i < 4; i++) a[m][i] = word_of(q, i);
    }
    UNROLL for (int n = 0; n < BLOCK_N / 8; n += 2) {
      const uint4 b = ldmatrix_x4(fragment<BLOCK_N>(keys, n * 8, k, lane / 16 * 8 + lane % 8, lane / 8 % 2));
      UNROLL for (int m = 0; m < M_TILES; m++) {
        mma(scores[m][n], a[m], b.x, b.y);
        mma(scores[m][n + 1], a[m], b.z, b.w);
      }
    }
  }
}

INLINE void multiply_values(Sums& sums, Weights& weights, u32 values, int warp) {
  const u32 lane = threadIdx.x % 32, slice = values + slice_of(warp) * SUM_VECTORS * BLOCK_N * 16;
  UNROLL for (int k = 0; k < BLOCK_N / 16; k++) {
    UNROLL for (int n = 0; n < SUM_VECTORS; n += 2) {
      const uint4 b = ldmatrix_x4_trans(fragment<BLOCK_N>(slice, k * 16, n, lane % 16, lane / 16));
      UNROLL for (int m = 0; m < M_TILES; m++) {
        mma(sums[m][n], weights[m][k], b.x, b.y);
        mma(sums[m][n + 1], weights[m][k], b.z, b.w);
      }
    }
  }
}
#endif
