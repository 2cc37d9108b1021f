// The prefill kernel's shared memory, and how it is filled.
//
//   | BLOCK_M queries | stage 0: BLOCK_N keys, BLOCK_N values | stage 1 |
//
// Each of these is cut into panels of 64 values of all its rows, with the swizzle that ldmatrix and wgmma need.
// Sixteen fp8 codes become two vectors of 16-bit floats. They arrive in the place of one of the two, and the thread
// that fetched them converts them there.
#pragma once
#include "fp8_cache.cuh"
#include "heads.cuh"

constexpr int M_TILES = Config::M_TILES, SLICES = Config::SLICES, BLOCK_M = Config::BLOCK_M, BLOCK_N = Config::BLOCK_N;
constexpr int WARPS = BLOCK_M / (16 * M_TILES) * SLICES, THREADS = WARPS * 32;
constexpr int VECTORS = PADDED_DIM / 8, ROW_BYTES = VECTORS * 16;
static_assert(GROUP <= BLOCK_M, "a token's heads must fit in one block");

template <int ROWS> INLINE u32 swizzled(u32 row, u32 vector) {
  return (vector / 8 * ROWS + row) * 128 + (vector ^ row) % 8 * 16;
}
INLINE u32 stage_at(int stage, int kind) { return (BLOCK_M + (stage * 2 + kind - KEY) * BLOCK_N) * ROW_BYTES; }

// Where a row's query and result lie, in values.
INLINE i64 row_offset(const Tile& tile, int kv_head, int row) {
  return (i64)(((int)tile.first_token + row / GROUP) * NUM_HEADS + kv_head * GROUP + row % GROUP) * HEAD_DIM;
}

INLINE void fetch_queries(const Args& args, const Tile& tile, int kv_head, u32 memory) {
  UNROLL for (int i = 0; i < BLOCK_M * VECTORS / THREADS; i++) {
    const int row = (i * THREADS + threadIdx.x) / VECTORS, vector = threadIdx.x % VECTORS;
    const bool inside = row < (int)tile.count * GROUP && vector * 8 < HEAD_DIM;
    const u16* const from = args.queries + (inside ? row_offset(tile, kv_head, row) + vector * 8 : 0);
    cp_async_zfill(memory + swizzled<BLOCK_M>(row, vector), from, inside);
  }
}

// Each warp fetches TOKENS of a stage, which lie in one page. Its lanes cover DOWN tokens by ACROSS vectors at a time.
struct Stages {
  static constexpr int TOKENS = BLOCK_N / WARPS, CACHED_VECTORS = PADDED_DIM * ITEM_BYTES / 16;
  static constexpr int ACROSS = CACHED_VECTORS < 32 ? CACHED_VECTORS : 32, DOWN = 32 / ACROSS;
  static constexpr int STEPS_ALONG = CACHED_VECTORS / ACROSS, STEPS = TOKENS / DOWN * STEPS_ALONG;
  static_assert(PAGE_SIZE % TOKENS == 0 && TOKENS % DOWN == 0);
  const u16* const* pages;
  i64 offset;  // from a page's address to the keys
  u8* shared;
  float* scales;  // the warp's own copy of its page's
  int end;
  const u8* page;  // of the next stage to be fetched

  static INLINE u32 own_row() { return threadIdx.x / 32 * TOKENS + threadIdx.x % 32 / ACROSS; }
  static INLINE int down(int step) { return step / STEPS_ALONG * DOWN; }
  static INLINE int along(int step) { return step % STEPS_ALONG * ACROSS; }
  // Codes take the first or the second of their two places, so that eight lanes use all the banks.
  static INLINE bool takes_second() { return FP8 && threadIdx.x / 4 % 2 && ACROSS > 4; }
  static INLINE u32 place(int stage, int kind, int step) {
    const u32 vector = (along(step) + threadIdx.x % ACROSS) * (FP8 ? 2 : 1) + takes_second();
    return stage_at(stage, kind) + swizzled<BLOCK_N>(own_row() + down(step), vector);
  }

  INLINE void look_up(int first) {
    page = (const u8*)pages[(u32)min(first + (int)own_row(), max(end - 1, 0)) / PAGE_SIZE];
  }

  // The tokens from `end` on may hold NaN, which no weight would hide, so they arrive as zeros.
  INLINE void fetch(int first, int stage) {
    if (first >= end) return;
    const int at = threadIdx.x % ACROSS * 16, count = end - first - own_row(), lane = threadIdx.x % 32;
    const u8* const from = pinned(page + offset + own_row() % PAGE_SIZE * SLOT_BYTES + at);
    UNROLL for (int i = 0; i < 2 * STEPS; i++) {
      const int step = i % STEPS, later = i / STEPS * TO_VALUES + down(step) * SLOT_BYTES + along(step) * 16;
      const bool inside = down(step) < count && at + along(step) * 16 < SLOT_BYTES;
      cp_async_zfill(smem_address(shared) + place(stage, KEY + i / STEPS, step), from + later, inside);
    }
    if (FP8 && lane < 8) cp_async(smem_address(scales + lane * 4), page + offset + TO_SCALES + lane * 16);
    cp_async_commit();
    look_up(first + BLOCK_N);
  }

  INLINE void convert(int first, int stage, int kind) const {
    uint4 codes[STEPS];
    float its_scales[STEPS];
    UNROLL for (int step = 0; step < STEPS; step++) {
      const int row = own_row() + down(step);
      codes[step] = *(const uint4*)(shared + place(stage, kind, step));
      its_scales[step] = first + row < end ? scales[scale_index(kind, row % PAGE_SIZE)] : 0;
    }
    UNROLL for (int i = 0; i < 2 * STEPS; i++) {
      const int step = i / 2, second = i % 2 ^ takes_second();
      const u32 early = second ? codes[step].z : codes[step].x, late = second ? codes[step].w : codes[step].y;
      const bool inside = HEAD_DIM % 16 == 0 || ((along(step) + threadIdx.x % ACROSS) * 2 + second) * 8 < HEAD_DIM;
      const float scale = inside ? its_scales[step] : 0;
      *(uint4*)(shared + (place(stage, kind, step) ^ i % 2 * 16)) = {
          e4m3_dequantized<0>(early, scale), e4m3_dequantized<2>(early, scale),
          e4m3_dequantized<0>(late, scale), e4m3_dequantized<2>(late, scale)};
    }
  }

  // After this and a barrier, the stage may be read.
  INLINE void receive(int first, int stage) const {
    cp_async_wait<0>();
    if (FP8 && first < end) {
      __syncwarp();
      convert(first, stage, KEY);
      convert(first, stage, VALUE);
    }
    if (HOPPER) fence_proxy_async();
  }
};
