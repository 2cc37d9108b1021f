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

// Vectors in shared memory that belong to one thread. Plain loads would wait for room in the little that is left of L1,
// and hold up the other kernel on the SM meanwhile.
struct Slots {
  uint4* first;

  INLINE Slots(uint4* memory) : first(memory + threadIdx.x) {}
  INLINE void fetch(int slot, const void* from, bool inside) const {
    cp_async_zfill(smem_address(first + slot * THREADS), from, inside);
  }
  INLINE uint4 operator[](int slot) const { return first[slot * THREADS]; }
};

INLINE void wait_for_copies() {
  cp_async_commit();
  cp_async_wait<0>();
}

// Sixteen rows of a row-major matrix by 32 columns, as the A operands of two products. Lane 4g + t holds eight
// neighbouring columns of rows 2g and 2g + 1, so it needs the same eight of column g of B, and gets results in pairs.
struct WeightFragment {
  uint4 even, odd;

  // Into the thread's slots `slot` and `slot + 1`.
  template <int ROWS, int COLUMNS>
  static INLINE void fetch(const Slots& slots, int slot, const u16* matrix, int first_row, int first_column) {
    const int row = first_row + threadIdx.x % 32 / 4 * 2, column = first_column + threadIdx.x % 4 * 8;
    UNROLL for (int i = 0; i < 2; i++) {
      slots.fetch(slot + i, matrix + (row + i) * COLUMNS + column, row < ROWS && column < COLUMNS);
    }
  }
  INLINE void multiply(float* sums, const uint4& x) const {
    const u32 near[4] = {even.x, odd.x, even.y, odd.y}, far[4] = {even.z, odd.z, even.w, odd.w};
    mma(sums, near, x.x, x.y);
    mma(sums, far, x.z, x.w);
  }
};
