// Attention over the paged KV cache for any number of new tokens a sequence, after FlashAttention-2.
//
// A block takes one tile, which is a run of one sequence's new tokens, and one KV head. The query heads that share
// that head are packed into the rows, so its keys and values are read once, also for a sequence that only decodes:
//
//   rows:     | token 0: heads 0 .. GROUP - 1 | token 1 | ...     a warp has 16 * M_TILES of them
//   columns:  | page | ... | page |                               a stage, from the window's first page on
//
// Where a head's sums would not fit in a warp's registers, SLICES warps have the same rows, and each a slice of the
// values. The tiles are read on the device, so one graph serves every mix of lengths.
#include "prefill_products.cuh"

// Without a cap, scores stay bare products until their scale and their shift can be one instruction.
constexpr bool CAPPED = Config::SOFT_CAP != 0;
constexpr float SCALE = CAPPED ? 1 : Config::SCALE * LOG2_E;
constexpr float SLACK = 6 / SCALE;  // weights may reach 2^6 before the sums are faded, which is then rare
static_assert(SCALE > 0);

// One warp's rows.
struct Rows {
  int warp, lane;
  Sums sums = {};
  Scores scores;
  float top[M_TILES][2], totals[M_TILES][2] = {};

  INLINE Rows(int warp, int lane) : warp(warp), lane(lane) {
    UNROLL for (int i = 0; i < 2 * M_TILES; i++) top[i / 2][i % 2] = NO_SCORE;
  }
  INLINE int row(int m, int half) const { return first_row(warp, m) + half * 8 + lane / 4; }
  INLINE float& score(int m, int half, int j) { return scores[m][j / 2][half * 2 + j % 2]; }

  INLINE void cap() {
    UNROLL for (int i = 0; i < M_TILES * BLOCK_N / 2; i++) {
      float& its = score(i / (BLOCK_N / 2), i % 2, i / 2 % (BLOCK_N / 4));
      its = exponent_of(its);
    }
  }

  // `position` is that of the tile's first token, and `first_key` that of the stage's.
  INLINE void mask(int position, int first_key, const int* last_seen) {
    UNROLL for (int i = 0; i < 2 * M_TILES; i++) {
      const int m = i / 2, half = i % 2, token = row(m, half) / GROUP, key = first_key + lane % 4 * 2;
      const int last = last_seen[token] - key, oldest = position + token - WINDOW + 1 - key;
      UNROLL for (int j = 0; j < BLOCK_N / 4; j++) {
        const int column = j / 2 * 8 + j % 2;
        if (column > last || (WINDOW && column < oldest)) score(m, half, j) = __uint_as_float(0xff800000);
      }
    }
  }

  // The online softmax: scores become weights, and what was summed so far fades to match them.
  INLINE void soften(Weights& weights) {
    float best[2 * M_TILES];
    bool grew = false;
    UNROLL for (int i = 0; i < 2 * M_TILES; i++) {
      best[i] = top[i / 2][i % 2];
      UNROLL for (int j = 0; j < BLOCK_N / 4; j++) best[i] = fmaxf(best[i], score(i / 2, i % 2, j));
      grew |= best[i] > top[i / 2][i % 2] + SLACK;
    }
    if (__reduce_max_sync(~0u, (u32)grew)) {
      UNROLL for (int i = 0; i < 2 * M_TILES; i++) fade(i / 2, i % 2, best[i]);
    }
    UNROLL for (int i = 0; i < 2 * M_TILES; i++) {
      const int m = i / 2, half = i % 2;
      const float shift = top[m][half] * SCALE;
      UNROLL for (int n = 0; n < BLOCK_N / 8; n++) {
        const float even = fast_exp2(score(m, half, 2 * n) * SCALE - shift);
        const float odd = fast_exp2(score(m, half, 2 * n + 1) * SCALE - shift);
        totals[m][half] += even + odd;
        weights[m][n / 2][n % 2 * 2 + half] = pair_of(even, odd);
      }
    }
  }

  INLINE void fade(int m, int half, float best) {
    best = fmaxf(best, __shfl_xor_sync(~0u, best, 1));
    best = fmaxf(best, __shfl_xor_sync(~0u, best, 2));
    const float factor = fast_exp2((top[m][half] - best) * SCALE);
    top[m][half] = best;
    totals[m][half] *= factor;
    UNROLL for (int j = 0; j < 2 * SUM_VECTORS; j++) sums[m][j / 2][half * 2 + j % 2] *= factor;
  }

  // A row that saw nothing, as padding does, gives zeros.
  INLINE void store(const Args& args, const Tile& tile, int kv_head) const {
    const int slice = slice_of(warp);
    UNROLL for (int i = 0; i < 2 * M_TILES; i++) {
      const int m = i / 2, half = i % 2, own = row(m, half), head = kv_head * GROUP + own % GROUP;
      const float sink = Config::SINKS ? fast_exp2(sink_of(args, head) * LOG2_E - top[m][half] * SCALE) : 0;
      const float total = warp_sum<4>(totals[m][half]) + sink, factor = total == 0 ? 0 : 1 / total;
      const bool real = own < (int)tile.count * GROUP;
      uint4* const to = (uint4*)(args.y + row_offset(tile, kv_head, own));
      const uint4* const gates = (const uint4*)(query_of(args, tile.first_token + own / GROUP, head) + HEAD_DIM);
      auto vector_at = [&](int n) { return slice * SUM_VECTORS + n + lane % 4; };
      uint4 its_gates[SUM_VECTORS / 4];
      UNROLL for (int n = 0; n < SUM_VECTORS; n += 4) {
        const bool wanted = Config::GATED && real && vector_at(n) * 8 < HEAD_DIM;
        its_gates[n / 4] = wanted ? __ldcg(gates + vector_at(n)) : uint4{};
      }
      auto pair = [&](int n) { return pair_of(sums[m][n][half * 2] * factor, sums[m][n][half * 2 + 1] * factor); };
      UNROLL for (int n = 0; n < SUM_VECTORS; n += 4) {
        const uint4 v = transpose_quad({pair(n), pair(n + 1), pair(n + 2), pair(n + 3)}), by = its_gates[n / 4];
        const uint4 result = {gated(v.x, by.x), gated(v.y, by.y), gated(v.z, by.z), gated(v.w, by.w)};
        if (real && vector_at(n) * 8 < HEAD_DIM) to[vector_at(n)] = result;
      }
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, THREADS <= 128 ? 2 : 1)
aoquant_prefill_attention(const __grid_constant__ Args args) {
  extern __shared__ __align__(1024) u8 shared[];
  __shared__ float4 scales[WARPS][FP8 ? SCALES_BYTES / 16 : 1];
  __shared__ int last_seen[BLOCK_M];
  const u32 memory = smem_address(shared);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), kv_head = blockIdx.x % NUM_KV_HEADS;
  const Tile tile = args.tiles[blockIdx.x / NUM_KV_HEADS];
  if (tile.count == 0) return;
  const Token* const tokens = args.tokens + tile.first_token;
  if (Config::SINGLES && is_single(args, tile)) return pdl_wait();
  const int count = tile.count, position = tokens[0].position, seen_by_all = tokens[0].last_seen + 1;
  const int end = position < 0 ? 0 : tokens[count - 1].last_seen + 1;
  const int begin = WINDOW ? max(0, position - WINDOW + 1) / PAGE_SIZE * PAGE_SIZE : 0;
  for (int i = threadIdx.x; i < BLOCK_M; i += THREADS) last_seen[i] = tokens[min(i, count - 1)].last_seen;
  Stages stages = {tokens[0].pages, keys_offset(args, kv_head), shared, (float*)scales[warp], end};
  stages.look_up(begin);

  pdl_wait();
  pdl_launch_dependents();
  if (end) fetch_queries(args, tile, kv_head, memory);
  stages.fetch(begin, 0);
  stages.receive(begin, 0);
  Rows rows(warp, threadIdx.x % 32);
  const bool busy = HOPPER || first_row(warp, 0) < count * GROUP;  // a branch would hold up wgmma
  for (int first = begin, stage = 0; first < end; first += BLOCK_N, stage ^= 1) {
    __syncthreads();
    if (!HOPPER) stages.fetch(first + BLOCK_N, stage ^ 1);
    if (busy) {
      multiply_keys(rows.scores, memory, memory + stage_at(stage, KEY), warp);
      if (HOPPER) stages.fetch(first + BLOCK_N, stage ^ 1);
      finish(rows.scores);
      if (CAPPED) rows.cap();
      const bool at_edge = first + BLOCK_N > seen_by_all || (WINDOW && end - first > WINDOW);
      if (at_edge) rows.mask(position, first, last_seen);
      Weights weights;
      rows.soften(weights);
      multiply_values(rows.sums, weights, memory + stage_at(stage, VALUE), warp);
    }
    stages.receive(first + BLOCK_N, stage ^ 1);
    finish(rows.sums);
  }
  rows.store(args, tile, kv_head);
}
