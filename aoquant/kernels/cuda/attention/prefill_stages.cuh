// The prefill kernel's shared memory, and how it is filled. Its rows have the swizzle that ldmatrix needs.
//
//   | BLOCK_M queries | stage 0: BLOCK_N keys, BLOCK_N values | stage 1 |
//
// Sixteen fp8 codes become two vectors of 16-bit floats. They arrive in the place of the first, with their scale in
// that of the second, and the thread that fetched them converts them there.
#pragma once
#include "fp8_cache.cuh"
#include "heads.cuh"

constexpr int M_TILES = Config::M_TILES, SLICES = Config::SLICES, BLOCK_M = Config::BLOCK_M, BLOCK_N = Config::BLOCK_N;
constexpr int WARPS = BLOCK_M / (16 * M_TILES) * SLICES, THREADS = WARPS * 32;
constexpr int VECTORS = PADDED_DIM / 8, ROW_BYTES = VECTORS * 16;
static_assert(GROUP <= BLOCK_M, "a token's heads must fit in one block");

INLINE u32 swizzled(u32 base, u32 row, u32 vector) {
  return base + row * ROW_BYTES + vector / 8 * 128 + (vector ^ row) % 8 * 16;
}
// A lane's address in the 16 x 16 matrix at a constant row and vector, in a form that leaves most of it an immediate.
INLINE u32 fragment(u32 base, int row, int vector, u32 lane_row, u32 lane_vector) {
  return swizzled(base, lane_row, vector % 8 + lane_vector) + row * ROW_BYTES + vector / 8 * 128;
}
INLINE u32 stage_at(u32 memory, int stage, int kind) {
  return memory + (BLOCK_M + (stage * 2 + kind - KEY) * BLOCK_N) * ROW_BYTES;
}

// Where a row's query and result lie, in values.
INLINE i64 row_offset(const Tile& tile, int kv_head, int row) {
  return (i64)(((int)tile.first_token + row / GROUP) * NUM_HEADS + kv_head * GROUP + row % GROUP) * HEAD_DIM;
}

INLINE void fetch_queries(const Args& args, const Tile& tile, int kv_head, u32 memory) {
  UNROLL for (int i = 0; i < BLOCK_M * VECTORS / THREADS; i++) {
    const int row = (i * THREADS + threadIdx.x) / VECTORS, vector = threadIdx.x % VECTORS;
    const bool inside = row < (int)tile.count * GROUP && vector * 8 < HEAD_DIM;
    const u16* const from = args.queries + (inside ? row_offset(tile, kv_head, row) + vector * 8 : 0);
    cp_async_zfill(swizzled(memory, row, vector), from, inside);
  }
}

// Each warp fetches TOKENS of a stage, which lie in one page. Its lanes cover DOWN tokens by ACROSS vectors at a time.
struct Stages {
  static constexpr int TOKENS = BLOCK_N / WARPS, CACHED_VECTORS = PADDED_DIM * ITEM_BYTES / 16;
  static constexpr int ACROSS = CACHED_VECTORS < 32 ? CACHED_VECTORS : 32, DOWN = 32 / ACROSS;
  static_assert(PAGE_SIZE % TOKENS == 0 && TOKENS % DOWN == 0);
  const u16* const* pages;
  i64 offset;  // from a page's address to the keys
  u8* shared;
  int end;
  const u8* page;  // of the next stage to be fetched

  static INLINE u32 first_row() { return threadIdx.x / 32 * TOKENS + threadIdx.x % 32 / ACROSS; }
  template <typename Visit> static INLINE void for_each_vector(Visit visit) {
    UNROLL for (int kind = KEY; kind <= VALUE; kind++) {
      UNROLL for (int down = 0; down < TOKENS; down += DOWN) {
        UNROLL for (int along = 0; along < CACHED_VECTORS; along += ACROSS) visit(kind, down, along);
      }
    }
  }
  static INLINE u32 place(u32 memory, int stage, int kind, int down, int along) {
    const u32 vector = (along + threadIdx.x % ACROSS) * (FP8 ? 2 : 1);
    return swizzled(stage_at(memory, stage, kind), first_row() + down, vector);
  }

  INLINE void look_up(int first) {
    page = (const u8*)pages[(u32)min(first + (int)first_row(), max(end - 1, 0)) / PAGE_SIZE];
  }

  // The tokens from `end` on may hold NaN, which no weight would hide, so they arrive as zeros.
  INLINE void fetch(int first, int stage) {
    const int slot = first_row() % PAGE_SIZE, at = threadIdx.x % ACROSS * 16, count = end - first - first_row();
    const u8* const from = pinned(page + offset + slot * SLOT_BYTES + at);
    if (first < end) {
      for_each_vector([&](int kind, int down, int along) {
        const u32 to = place(smem_address(shared), stage, kind, down, along);
        const bool inside = down < count && at + along * 16 < SLOT_BYTES;
        cp_async_zfill(to, from + (kind - KEY) * TO_VALUES + down * SLOT_BYTES + along * 16, inside);
        if (FP8) cp_async_zfill(to ^ 16, page + offset + TO_SCALES + (slot + down) % 8 * 16, inside);
      });
    }
    cp_async_commit();
    look_up(first + BLOCK_N);
  }

  INLINE void wait(int stage) const {
    cp_async_wait<0>();
    if constexpr (FP8) {
      for_each_vector([&](int kind, int down, int along) {
        const u32 at = place(0, stage, kind, down, along);
        uint4 *const near = (uint4*)(shared + at), *const far = (uint4*)(shared + (at ^ 16));
        const uint4 codes = *near;
        const float scale = ((const float*)far)[scale_index(kind, (first_row() + down) % PAGE_SIZE) % 4];
        auto two_words = [=](u32 early, u32 late) {
          return uint4{e4m3_dequantized<0>(early, scale), e4m3_dequantized<2>(early, scale),
                       e4m3_dequantized<0>(late, scale), e4m3_dequantized<2>(late, scale)};
        };
        *near = two_words(codes.x, codes.y);
        *far = HEAD_DIM % 16 && (along + threadIdx.x % ACROSS + 1) * 16 > HEAD_DIM ? uint4{} : two_words(codes.z, codes.w);
      });
    }
    __syncthreads();
  }
};
