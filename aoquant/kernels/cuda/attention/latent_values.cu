// The end of latent attention: merges each head's splits, and applies the values' half of kv_up to the merged latent.
//
// A block takes 16 * TILES of one head's rows of `args.weights`, [head][VALUE_DIM][RANK], and each of its warps 64 of
// their columns. They are held in registers, and with PDL are fetched while attention still runs. The tokens are the
// products' columns. With few tokens, SHARERS columns divide one token's splits, and their results are added:
//
//   columns:  | token 0: splits 0, 4, ... | 1, 5, ... | 2, 6, ... | 3, 7, ... | token 1 ...
#include "latent.cuh"

constexpr int VALUE_DIM = Config::VALUE_DIM, TILES = Config::TILES, SHARERS = Config::SHARERS;
constexpr int COLUMN_TILES = Config::COLUMN_TILES, BLOCK_TOKENS = COLUMN_TILES * 8 / SHARERS;
constexpr int BLOCKS_PER_HEAD = (VALUE_DIM + TILES * 16 - 1) / (TILES * 16), IN_FLIGHT = 8;
static_assert(VALUE_DIM % 2 == 0 && 8 % SHARERS == 0);
static_assert(2 * TILES <= IN_FLIGHT, "the weights pass through the splits' slots");

// A lane's two vectors of one column: the weighted sum of its splits.
struct Column {
  float sums[16] = {}, top = NO_SCORE, total = 0;

  // Adds the splits `first`, `first + SHARERS` and so on, whose loads are all in flight together.
  INLINE void add(const Slots& slots, const uint4* parts, const float* log_sums, int first, int splits) {
    const int vector = threadIdx.x / 32 * 8 + threadIdx.x % 4;
    float logs[IN_FLIGHT], best = top;
    UNROLL for (int i = 0; i < IN_FLIGHT; i++) {
      const int split = first + i * SHARERS;
      logs[i] = split < splits ? __ldcg(log_sums + split) : NO_SCORE;
      UNROLL for (int k = 0; k < 2; k++) {
        const int at = vector + k * 4;
        if (split < splits) slots.fetch(2 * i + k, parts + split * (RANK / 8) + at, at < RANK / 8);
      }
    }
    UNROLL for (int i = 0; i < IN_FLIGHT; i++) best = fmaxf(best, logs[i]);
    const float fade = fast_exp2(top - best);
    top = best;
    total *= fade;
    UNROLL for (int j = 0; j < 16; j++) sums[j] *= fade;
    wait_for_copies();
    UNROLL for (int i = 0; i < IN_FLIGHT; i++) {
      if (first + i * SHARERS >= splits) break;
      const float weight = fast_exp2(logs[i] - best);
      const uint4 values[2] = {slots[2 * i], slots[2 * i + 1]};
      total += weight;
      UNROLL for (int j = 0; j < 8; j++) {
        sums[2 * j] += weight * low(word_of(values[j / 4], j % 4));
        sums[2 * j + 1] += weight * high(word_of(values[j / 4], j % 4));
      }
    }
  }

  // What the sums are multiplied by, so that those of a token's columns add up to its weighted mean.
  INLINE float factor() const {
    float best = top;
    UNROLL for (int distance = 4; distance < 4 * SHARERS; distance *= 2) {
      best = fmaxf(best, __shfl_xor_sync(~0u, best, distance));
    }
    const float fade = fast_exp2(top - best), all = warp_sum<4 * SHARERS, 4>(total * fade);
    return all == 0 ? 0 : __fdividef(fade, all);
  }
  INLINE uint4 vector(int k, float factor) const {
    auto pair = [&](int i) { return pair_of(sums[k * 8 + i * 2] * factor, sums[k * 8 + i * 2 + 1] * factor); };
    return {pair(0), pair(1), pair(2), pair(3)};
  }
};

using Results = float2[BLOCK_TOKENS][TILES * 8];  // one warp's, in pairs

INLINE void multiply(const WeightFragment (&weights)[TILES][2], const Column& column, int n, Results& to, int lane) {
  const float factor = column.factor();
  const uint4 near = column.vector(0, factor), far = column.vector(1, factor);
  const int g = lane / 4, t = lane % 4;
  UNROLL for (int tile = 0; tile < TILES; tile++) {
    float c[4] = {};
    weights[tile][0].multiply(c, near);
    weights[tile][1].multiply(c, far);
    if constexpr (SHARERS == 1) {
      to[n * 8 + 2 * t][tile * 8 + g] = {c[0], c[2]};
      to[n * 8 + 2 * t + 1][tile * 8 + g] = {c[1], c[3]};
    } else {
      const float2 pair = {warp_sum<SHARERS / 2>(c[0] + c[1]), warp_sum<SHARERS / 2>(c[2] + c[3])};
      if (2 * t % SHARERS == 0) to[(n * 8 + 2 * t) / SHARERS][tile * 8 + g] = pair;
    }
  }
}

INLINE void add_warps(const Args& args, const Results* results, int first_token, int head, int first_output) {
  for (int i = threadIdx.x; i < BLOCK_TOKENS * TILES * 8; i += THREADS) {
    const int row = i / (TILES * 8), pair = i % (TILES * 8);
    float2 sum = {0, 0};
    UNROLL for (int warp = 0; warp < WARPS; warp++) {
      sum = {sum.x + results[warp][row][pair].x, sum.y + results[warp][row][pair].y};
    }
    const int token = first_token + row, output = first_output + 2 * pair;
    u32* const to = (u32*)(args.y + ((i64)token * NUM_HEADS + head) * VALUE_DIM + output);
    if (token < args.num_tokens && output < VALUE_DIM) *to = pair_of(sum.x, sum.y);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) aoquant_latent_values(const __grid_constant__ Args args) {
  extern __shared__ uint4 memory[];
  const Slots slots(memory);
  Results* const results = (Results*)(memory + 2 * IN_FLIGHT * THREADS);
  pdl_launch_dependents();
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int first_token = blockIdx.x / (NUM_HEADS * BLOCKS_PER_HEAD) * BLOCK_TOKENS;
  const int head = blockIdx.x / BLOCKS_PER_HEAD % NUM_HEADS, first_output = blockIdx.x % BLOCKS_PER_HEAD * TILES * 16;
  if (first_token >= args.num_tokens) return hold_half_sm();
  const u16* const matrix = args.weights + head * VALUE_DIM * RANK;
  UNROLL for (int i = 0; i < 2 * TILES; i++) {
    WeightFragment::fetch<VALUE_DIM, RANK>(slots, 2 * i, matrix, first_output + i / 2 * 16, warp * 64 + i % 2 * 32);
  }
  auto token_of = [&](int n) { return first_token + (n * 8 + lane / 4) / SHARERS; };
  int splits[COLUMN_TILES];
  UNROLL for (int n = 0; n < COLUMN_TILES; n++) {
    const int seen = token_of(n) < args.num_tokens ? num_seen(args.tokens[token_of(n)]) : 0;
    splits[n] = (seen + split_length(args, seen) - 1) / split_length(args, seen);
  }
  wait_for_copies();
  WeightFragment weights[TILES][2];
  UNROLL for (int i = 0; i < 2 * TILES; i++) weights[i / 2][i % 2] = {slots[2 * i], slots[2 * i + 1]};

  pdl_wait();
  UNROLL for (int n = 0; n < COLUMN_TILES; n++) {
    const i64 part = ((i64)token_of(n) * NUM_HEADS + head) * args.max_splits;
    Column column;
    _Pragma("unroll 1") for (int first = lane / 4 % SHARERS; first < splits[n]; first += IN_FLIGHT * SHARERS) {
      column.add(slots, (const uint4*)(args.parts + part * RANK), args.log_sums + part, first, splits[n]);
    }
    multiply(weights, column, n, results[warp], lane);
  }
  __syncthreads();
  add_warps(args, results, first_token, head, first_output);
}
