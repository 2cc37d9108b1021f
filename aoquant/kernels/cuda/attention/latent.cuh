// What the kernels of multi-head latent attention (MLA) share. A layer's part of a page is
//
//   [PAGE_SIZE][ the normed latent: RANK | the rotary key: ROPE_DIM ]
//
// and `args.queries` has a row of the same WIDTH for each token and head: the query in the latent's space, and then its
// rotary part. So every head has the same keys, and their first RANK values are the values too.
#pragma once
#include "rms.cuh"

constexpr int NUM_HEADS = Config::NUM_HEADS, RANK = Config::RANK, ROPE_DIM = Config::ROPE_DIM;
constexpr int WIDTH = RANK + ROPE_DIM, PAGE_SIZE = Config::PAGE_SIZE;
constexpr int WARPS = 8, THREADS = WARPS * 32;
constexpr float NO_SCORE = -1e30f;
static_assert(RANK % 8 == 0 && ROPE_DIM % 8 == 0, "rows are read 16 bytes at a time");
static_assert(RANK <= WARPS * 64, "a warp takes 64 of the latent's values");

// How many positions a token sees. Padding sees none.
INLINE int num_seen(const Token& token) { return token.position < 0 ? 0 : (int)token.last_seen + 1; }

// Split-KV: how many of a token's `seen` positions each of its blocks takes.
constexpr int SPLIT_UNIT = 32;
INLINE int split_length(const Args& args, int seen) {
  return ((u32)max(seen - 1, 0) / (args.max_splits * SPLIT_UNIT) + 1) * SPLIT_UNIT;
}

// Sixteen rows of a row-major matrix by 32 columns, as the A operands of two products. Lane 4g + t holds eight
// neighbouring columns of rows 2g and 2g + 1, so it needs the same eight of column g of B, and gets results in pairs.
struct WeightFragment {
  uint4 even, odd;

  template <int ROWS, int COLUMNS> INLINE void load(const u16* matrix, int first_row, int first_column, int lane) {
    const int row = first_row + lane / 4 * 2, column = first_column + lane % 4 * 8;
    const bool inside = row < ROWS && column < COLUMNS;
    even = inside ? __ldcg((const uint4*)(matrix + row * COLUMNS + column)) : uint4{};
    odd = inside ? __ldcg((const uint4*)(matrix + (row + 1) * COLUMNS + column)) : uint4{};
  }
  INLINE void multiply(float* sums, const uint4& x) const {
    const u32 near[4] = {even.x, odd.x, even.y, odd.y}, far[4] = {even.z, odd.z, even.w, odd.w};
    mma(sums, near, x.x, x.y);
    mma(sums, far, x.z, x.w);
  }
};
