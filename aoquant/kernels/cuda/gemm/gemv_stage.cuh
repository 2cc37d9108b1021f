// The prologue of gemv.cu, which stages x in shared memory. A thread takes one k-step, of 16 columns, at a time.
#pragma once
#include "add_rms_norm.cuh"
#include "gemv_input.cuh"

constexpr int SHARED_SLOTS = Config::SHARED_SLOTS;
constexpr int INPUTS = Config::SUM_TOP_K ? Config::SUM_TOP_K : 1;  // experts that a block reads, each with its row of x

struct StagedX { u8* data; int row_bytes; };

// The experts' second GEMV reads the routing before it waits, so their first lets it start only once that is written.
constexpr bool HOLDS_NEXT_BACK = Config::MOE && Config::GATED;

INLINE void wait_for_x() {
  pdl_wait();
  if (HOLDS_NEXT_BACK && !Config::ROUTES) pdl_launch_dependents();
}

// One vector of a row, or zeros. Do not mark the latter with a null pointer: CUDA 13.0 can then test the pointer before
// its zeros have arrived in the registers, and load from whatever they held.
INLINE uint4 load_vector(const void* row, int vector, bool inside) {
  return inside ? __ldcg((const uint4*)row + vector) : uint4{};
}

// With experts the blocks are dealt out over args.m GEMVs, as evenly as can be.
INLINE int batch_index(const Args& args) { return Config::MOE ? blockIdx.x * args.m / (u32)args.num_blocks : 0; }

// Where the columns of one k-step go. With act-order they are scattered, and `convert_in_place` follows.
struct Step {
  u32 places[8];  // 16 bits each

  INLINE void look_up(const Args& args, int expert, int step) {
    const uint4* const from = (const uint4*)args.order + ((i64)(2 * expert + 1) * args.k_tiles * 8 + step) * 4;
    UNROLL for (int j = 0; Config::ACT_ORDER && j < 4; j++) {
      const uint4 columns = from[j];
      places[2 * j] = Input::place(columns.x) | Input::place(columns.y) << 16;
      places[2 * j + 1] = Input::place(columns.z) | Input::place(columns.w) << 16;
    }
    UNROLL for (int j = 0; Config::ACT_ORDER && j < 8; j++) pin(places[j]);
  }

  INLINE void store(u8* row, int step, uint4 near, uint4 far, bool wanted) const {
    if (!Config::ACT_ORDER) Input::stage(row + step / 8 * Input::BYTES, step % 8, near, far, wanted);
    UNROLL for (int j = 0; Config::ACT_ORDER && wanted && j < 8; j++) {
      const u32 pair = word_of(j < 4 ? near : far, j % 4);
      ((u16*)row)[places[j] & 0xffff] = pair;
      ((u16*)row)[places[j] >> 16] = pair >> 16;
    }
  }
};

INLINE void convert_in_place(const Args& args, const StagedX& x, int rows) {
  const int steps = args.k_tiles * 8, lane = threadIdx.x % 32;
  __syncthreads();
  for (int at = threadIdx.x; at - lane < rows * steps; at += THREADS) {
    const int row = INPUTS == 1 ? 0 : at / steps, step = at - row * steps;
    uint4* const k_tile = (uint4*)(x.data + row * x.row_bytes + step / 8 * Input::BYTES);
    const bool wanted = at < rows * steps;
    const uint4 near = wanted ? k_tile[step % 8 * 2] : uint4{}, far = wanted ? k_tile[step % 8 * 2 + 1] : uint4{};
    Input::stage((u8*)k_tile, step % 8, near, far, wanted);
  }
}

// Waits for x and stages `rows` rows of it, each in the column order of its `expert`.
template <typename Expert> INLINE void stage_x(const Args& args, const StagedX& x, int rows, Expert expert) {
  const int steps = args.k_tiles * 8, all_steps = rows * steps, lane = threadIdx.x % 32;
  auto row_of = [&](u32 at) -> int { return MAX_M * INPUTS == 1 ? 0 : at / steps; };
  for (int base = threadIdx.x - lane; base < all_steps; base += 2 * THREADS) {
    uint4 values[4];
    Step own[2];
    UNROLL for (int i = 0; i < 2; i++) {
      const int at = base + i * THREADS + lane, row = row_of(at);
      if (at < all_steps) own[i].look_up(args, expert(row), at - row * steps);
    }
    wait_for_x();
    UNROLL for (int i = 0; i < 4; i++) {
      const int at = base + i / 2 * THREADS + lane, row = row_of(at), vector = 2 * (at - row * steps) + i % 2;
      const int x_row = Config::MOE ? (batch_index(args) * INPUTS + row) / args.top_k : row;
      values[i] = load_vector(args.x + x_row * args.x_stride, vector, at < all_steps && vector * 8 < args.k);
    }
    UNROLL for (int i = 0; i < 2; i++) {
      if (base + i * THREADS >= all_steps) break;
      const int at = base + i * THREADS + lane, row = row_of(at);
      own[i].store(x.data + row * x.row_bytes, at - row * steps, values[2 * i], values[2 * i + 1], at < all_steps);
    }
  }
  wait_for_x();  // for the warps that had nothing to load
  if (Config::ACT_ORDER && Config::INTEGER_X) convert_in_place(args, x, rows);
}

// The same through an RMSNorm, where no thread has more than HELD k-steps of x. `squares` has a float a k-tile.
INLINE void stage_normed_x(const Args& args, const StagedX& x, int rows, float* squares) {
  constexpr int HELD = Config::HELD_STEPS;
  const int steps = args.k_tiles * 8, lane = threadIdx.x % 32;
  int row[HELD], step[HELD];
  uint4 values[2 * HELD], weights[2 * HELD] = {};
  Step own[HELD];
  auto load = [&](uint4* to, const void* from, int i) {
    UNROLL for (int h = 0; h < 2; h++) {
      to[2 * i + h] = load_vector(from, 2 * step[i] + h, row[i] < rows && step[i] * 16 + h * 8 < args.k);
    }
  };
  UNROLL for (int i = 0; i < HELD; i++) {
    const int at = i * THREADS + threadIdx.x;
    row[i] = MAX_M == 1 ? at >= steps : at / steps;
    step[i] = at - row[i] * steps;
    if (Config::NORM != WEIGHTLESS) load(weights, args.pending[0].norm_weights[3], i);
    if (row[i] < rows) own[i].look_up(args, 0, step[i]);
  }
  auto warp_has = [&](int i) { return i * THREADS + (int)threadIdx.x - lane < rows * steps; };
  wait_for_x();
  UNROLL for (int i = 0; i < HELD; i++) load(values, args.x + row[i] * args.x_stride, i);
  UNROLL for (int i = 0; i < HELD; i++) {
    if (!warp_has(i)) break;
    const float sum = warp_sum<8>(dot(values[2 * i], values[2 * i]) + dot(values[2 * i + 1], values[2 * i + 1]));
    if (lane % 8 == 0) squares[(i * THREADS + threadIdx.x) / 8] = sum;
  }
  __syncthreads();
  UNROLL for (int i = 0; i < HELD; i++) {
    if (!warp_has(i)) break;
    float sum = 0;
    for (int first = 0; first < args.k_tiles; first += 8) {
      const int at = first + lane % 8;
      if (at < args.k_tiles && row[i] < rows) sum += squares[row[i] * args.k_tiles + at];
    }
    const float scale = rms_scale(warp_sum<8>(sum), args.k);
    auto half = [&](int h) { return normed(values[2 * i + h], scale, weights[2 * i + h], Config::NORM != TIMES_WEIGHT); };
    own[i].store(x.data + row[i] * x.row_bytes, step[i], half(0), half(1), row[i] < rows);
  }
  if (Config::ACT_ORDER && Config::INTEGER_X) convert_in_place(args, x, rows);
}

INLINE void load_x_row(const Args& args, Row& row) {
  wait_for_x();
  load_row(row, (const uint4*)args.x, 0);
}

// Stages the one row that add_rms_norm.cuh has left in registers. The first half of each warp takes its k-steps.
INLINE void stage_row(const Args& args, const StagedX& x, const Row& row) {
  const int lane = threadIdx.x % 32;
  UNROLL for (int i = 0; i < THREAD_VECTORS; i++) {
    const int first = (i * THREADS + threadIdx.x - lane) / 2, step = first + lane % 16;
    if (first >= args.k_tiles * 8) break;
    auto half = [&](int h) {
      auto word = [&](int w) { return __shfl_sync(~0u, word_of(row[i], w), lane % 16 * 2 + h); };
      return uint4{word(0), word(1), word(2), word(3)};
    };
    const uint4 near = half(0), far = half(1);
    Input::stage(x.data + step / 8 * Input::BYTES, step % 8, near, far, lane < 16 && step < args.k_tiles * 8);
  }
}

// The same for a residual with pending terms, which the last block stores: it always has tiles.
INLINE void stage_summed_x(const Args& args, const StagedX& x, NormSquares& squares) {
  static_assert(!HAS_PENDING || (MAX_M == 1 && !Config::ACT_ORDER));
  const AddRmsNorm norm(args.pending[0], squares);
  Row row;
  load_x_row(args, row);
  norm.add(row, 0, blockIdx.x == gridDim.x - 1);
  norm.normalize(row);
  stage_row(args, x, row);
}
