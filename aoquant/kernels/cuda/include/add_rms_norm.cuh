// One block adds a token's pending terms to its residual and applies an RMSNorm. rms_norm.py declares the arguments.
//
// Config: HIDDEN_SIZE, EPS.  NUM_PENDING: terms to add.  WEIGHTED: the first is multiplied by the token's weight.
#pragma once
#include "rms.cuh"

constexpr int NUM_WARPS = 8, THREADS = NUM_WARPS * 32;
constexpr int ROW_VECTORS = Config::HIDDEN_SIZE / 8, THREAD_VECTORS = (ROW_VECTORS + THREADS - 1) / THREADS;
static_assert(Config::HIDDEN_SIZE % 8 == 0, "rows are read 16 bytes at a time");
static_assert(Config::WEIGHTED <= Config::NUM_PENDING && Config::NUM_PENDING <= 2);

using Row = uint4[THREAD_VECTORS];  // a thread's part of one

INLINE void load_row(Row& to, const uint4* matrix, i64 row) {
  UNROLL for (int i = 0; i < THREAD_VECTORS; i++) {
    const int vector = i * THREADS + threadIdx.x;
    to[i] = vector < ROW_VECTORS ? __ldcg(matrix + row * ROW_VECTORS + vector) : uint4{};
  }
}
INLINE void store_row(uint4* matrix, i64 row, const Row& from, bool wanted) {
  UNROLL for (int i = 0; i < THREAD_VECTORS; i++) {
    const int vector = i * THREADS + threadIdx.x;
    if (wanted && vector < ROW_VECTORS) matrix[row * ROW_VECTORS + vector] = from[i];
  }
}

// A dot product across the block, in shared memory: all threads call `offer`, then a barrier, then `total`.
struct BlockDot {
  float of_warp[NUM_WARPS];

  INLINE void offer(const Row& a, const Row& b) {
    float sum = 0;
    UNROLL for (int i = 0; i < THREAD_VECTORS; i++) sum += dot(a[i], b[i]);
    sum = warp_sum(sum);
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = sum;
  }
  INLINE float total() const {
    float sum = 0;
    UNROLL for (int warp = 0; warp < NUM_WARPS; warp++) sum += of_warp[warp];
    return sum;
  }
};

INLINE void add_pending(const Args& args, int token, Row& x) {
  Row terms[2] = {};
  UNROLL for (int i = 0; i < Config::NUM_PENDING; i++) load_row(terms[i], args.pending[i], token);
  const float weight = Config::WEIGHTED ? __ldcg(args.pending_weights + token) : 1;
  UNROLL for (int i = 0; i < THREAD_VECTORS; i++) {
    auto added = [&](int w) {
      const u32 base = word_of(x[i], w), first = word_of(terms[0][i], w), second = word_of(terms[1][i], w);
      return pair_of(low(base) + weight * low(first) + low(second), high(base) + weight * high(first) + high(second));
    };
    x[i] = {added(0), added(1), added(2), added(3)};
  }
}

// Leaves the normalized row in x. Of the blocks that take one token, only one `stores` the results.
INLINE void add_rms_norm(const Args& args, int token, const Row& weight, Row& x, BlockDot& squares, bool stores) {
  load_row(x, args.residual, token);
  if (Config::NUM_PENDING > 0) {
    add_pending(args, token, x);
    store_row(args.new_residual, token, x, stores);
  }
  squares.offer(x, x);
  __syncthreads();
  const float scale = rms_scale(squares.total(), Config::HIDDEN_SIZE);
  UNROLL for (int i = 0; i < THREAD_VECTORS; i++) x[i] = normed(x[i], scale, weight[i]);
  store_row(args.y, token, x, stores);
}
