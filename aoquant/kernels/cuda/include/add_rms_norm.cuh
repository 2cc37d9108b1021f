// One block adds a token's pending terms to its residual and applies an RMSNorm. Each step in brackets is optional:
//
//   first term's parts ──▶ + ─▶ (norm) ─▶ (row weight) ─┐
//   second term's parts ─▶ + ─▶ (norm) ───────────────▶ + ─▶ (norm) ─▶ scale ─▶ + base ─▶ (scalar) ─▶ (norm) ─▶ x
//
// Config: NUM_WARPS, and what `NormForm` in rms_norm.py gives.
#pragma once
#include "rms.cuh"

constexpr int THREADS = Config::NUM_WARPS * 32;
constexpr int ROW_VECTORS = Config::HIDDEN_SIZE / 8, THREAD_VECTORS = (ROW_VECTORS + THREADS - 1) / THREADS;
constexpr bool HAS_PENDING = Config::FIRST_PARTS > 0;
static_assert(Config::HIDDEN_SIZE % 8 == 0, "rows are read 16 bytes at a time");
static_assert(HAS_PENDING || (Config::SUM_NORM == NO_NORM && !Config::SCALAR_BYTES));

using Row = uint4[THREAD_VECTORS];  // a thread's part of one

template <int BYTES> INLINE float value_at(const void* values, int index, float absent) {
  return !BYTES ? absent : BYTES == 4 ? ((const float*)values)[index] : low(((const u16*)values)[index]);
}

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

// A thread's values of a row, by their numbers.
INLINE float value_of(const Row& row, int at) {
  const u32 pair = word_of(row[at / 8], at / 2 % 4);
  return at % 2 ? high(pair) : low(pair);
}
template <typename Value> INLINE void fill_row(Row& row, Value value) {
  UNROLL for (int i = 0; i < THREAD_VECTORS; i++) {
    auto pair = [&](int word) { return pair_of(value(8 * i + 2 * word), value(8 * i + 2 * word + 1)); };
    row[i] = {pair(0), pair(1), pair(2), pair(3)};
  }
}

// A dot product across the block, in shared memory: all threads call `offer`, then a barrier, then `total`.
struct alignas(16) BlockDot {
  float of_warp[Config::NUM_WARPS];

  INLINE void offer(const Row& a, const Row& b) {
    float sum = 0;
    UNROLL for (int i = 0; i < THREAD_VECTORS; i++) sum += dot(a[i], b[i]);
    offer(sum);
  }
  INLINE void offer(float sum) {
    sum = warp_sum(sum);
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = sum;
  }
  INLINE float total() const {
    float sums[4] = {};
    UNROLL for (int warp = 0; warp < Config::NUM_WARPS; warp++) sums[warp % 4] += of_warp[warp];
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }
};

// A thread's part of a norm's weight. `offer` and `apply` have a barrier between them.
template <NormKind KIND> struct RowNorm {
  Row weight = {};

  INLINE void load(const uint4* from) {
    if (KIND != NO_NORM && KIND != WEIGHTLESS) load_row(weight, from, 0);
  }
  INLINE void offer(const Row& x, BlockDot& squares) const {
    if (KIND != NO_NORM) squares.offer(x, x);
  }
  INLINE void apply(Row& x, const BlockDot& squares, float eps) const {
    if (KIND == NO_NORM) return;
    const float scale = rms_scale(squares.total(), Config::HIDDEN_SIZE, eps);
    UNROLL for (int i = 0; i < THREAD_VECTORS; i++) x[i] = normed(x[i], scale, weight[i], KIND != TIMES_WEIGHT);
  }
};

template <int PARTS> INLINE void load_term(Row& to, const uint4* term, i64 token) {
  if (PARTS == 1) load_row(to, term, token);
  if (PARTS <= 1) return;
  float sums[8 * THREAD_VECTORS] = {};
  _Pragma("unroll 4") for (int part = 0; part < PARTS; part++) {
    load_row(to, term, token * PARTS + part);
    UNROLL for (int at = 0; at < 8 * THREAD_VECTORS; at++) sums[at] += value_of(to, at);
  }
  fill_row(to, [&](int at) { return sums[at]; });
}

struct NormSquares { BlockDot first, second, sum, last; };

// It is made before pdl_wait, since it loads only weights.
struct AddRmsNorm {
  const Pending& pending;
  NormSquares& squares;
  RowNorm<Config::FIRST_NORM> first_norm;
  RowNorm<Config::SECOND_NORM> second_norm;
  RowNorm<Config::SUM_NORM> sum_norm;
  RowNorm<Config::NORM> last_norm;
  float scalar;

  INLINE AddRmsNorm(const Pending& pending, NormSquares& squares) : pending(pending), squares(squares) {
    first_norm.load(pending.norm_weights[0]);
    second_norm.load(pending.norm_weights[1]);
    sum_norm.load(pending.norm_weights[2]);
    last_norm.load(pending.norm_weights[3]);
    scalar = value_at<Config::SCALAR_BYTES>(pending.scalar, 0, 1);
  }

  INLINE void add_terms(Row& x, int token) const {
    Row first, second = {};
    const float weight = Config::FIRST_WEIGHTED ? __ldcg(pending.row_weights + token) : 1;
    load_term<Config::FIRST_PARTS>(first, pending.terms[0], token);
    load_term<Config::SECOND_PARTS>(second, pending.terms[1], token);
    first_norm.offer(first, squares.first);
    second_norm.offer(second, squares.second);
    if (Config::FIRST_NORM != NO_NORM || Config::SECOND_NORM != NO_NORM) __syncthreads();
    first_norm.apply(first, squares.first, Config::FIRST_EPS);
    second_norm.apply(second, squares.second, Config::SECOND_EPS);
    auto sum = [&](int at) {
      return Config::SECOND_PARTS ? weight * value_of(first, at) + value_of(second, at) : weight * value_of(first, at);
    };
    if (Config::SUM_NORM != NO_NORM) {
      if (Config::SECOND_PARTS || Config::FIRST_WEIGHTED) fill_row(first, sum);
      sum_norm.offer(first, squares.sum);
      __syncthreads();
      sum_norm.apply(first, squares.sum, Config::SUM_EPS);
    }
    fill_row(x, [&](int at) {
      return value_of(x, at) + Config::SUM_SCALE * (Config::SUM_NORM != NO_NORM ? value_of(first, at) : sum(at));
    });
    if (Config::SCALAR_BYTES) fill_row(x, [&](int at) { return value_of(x, at) * scalar; });
  }

  // Turns the base in x into the new residual, and finds its squares. Of the blocks that take one token, one `stores`.
  INLINE void add(Row& x, int token, bool stores) const {
    if (HAS_PENDING) {
      add_terms(x, token);
      store_row(pending.new_residual, token, x, stores);
    }
    last_norm.offer(x, squares.last);
    if (Config::NORM != NO_NORM) __syncthreads();
  }
  INLINE void normalize(Row& x) const { last_norm.apply(x, squares.last, Config::EPS); }
};
