// Causal attention over the paged KV cache for any number of new tokens a sequence, after FlashAttention-2.
//
// A block takes one tile, which is a run of one sequence's new tokens, and one KV head. The query heads that share
// that head are packed into the rows, so its keys and values are read once, also for a sequence that only decodes:
//
//   rows:     | token 0: heads 0 .. GROUP - 1 | token 1 | ...     a warp has 16 * M_TILES of them
//   columns:  | page | page | page | page |                       a stage; each warp fetches one page of it
//
// The tiles are read on the device, so one graph serves every mix of lengths. SCALE includes log2(e).
#include "heads.cuh"

constexpr int WARPS = 4, THREADS = WARPS * 32, M_TILES = Config::M_TILES;
constexpr int BLOCK_M = WARPS * 16 * M_TILES, BLOCK_N = WARPS * PAGE_SIZE;
constexpr int VECTORS = PADDED_DIM / 8, ROW_BYTES = VECTORS * 16;
static_assert(GROUP <= BLOCK_M, "a token's heads must fit in one block");

// Shared memory holds the queries, and then two stages of keys and values, with the swizzle that ldmatrix needs.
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
INLINE int row_offset(const Tile& tile, int kv_head, int row) {
  return (((int)tile.first_token + row / GROUP) * NUM_HEADS + kv_head * GROUP + row % GROUP) * HEAD_DIM;
}

INLINE void fetch_queries(const Args& args, const Tile& tile, int kv_head, u32 memory) {
  UNROLL for (int i = 0; i < BLOCK_M * VECTORS / THREADS; i++) {
    const int row = (i * THREADS + threadIdx.x) / VECTORS, vector = threadIdx.x % VECTORS;
    const bool inside = row < (int)tile.count * GROUP && vector * 8 < HEAD_DIM;
    const u16* const from = args.qkv[QUERY] + (inside ? row_offset(tile, kv_head, row) + vector * 8 : 0);
    cp_async_zfill(swizzled(memory, row, vector), from, inside);
  }
}

// Only `count` of the page's tokens are read. The rest may hold NaN, which no weight would hide, so they are zeros.
INLINE void fetch_page(const Args& args, const u16* page, int count, int kv_head, u32 memory, int stage) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int vector = lane % VECTORS, first_row = lane / VECTORS;
  const u16* const from = pinned(page + head_offset(args, KEY, kv_head) + first_row * HEAD_DIM + vector * 8);
  UNROLL for (int kind = KEY; kind <= VALUE; kind++) {
    UNROLL for (int down = 0; down < PAGE_SIZE; down += 32 / VECTORS) {
      const u32 to = swizzled(stage_at(memory, stage, kind), warp * PAGE_SIZE + first_row + down, vector);
      const bool inside = first_row + down < count && vector * 8 < HEAD_DIM;
      cp_async_zfill(to, from + ((kind - KEY) * NUM_KV_HEADS * PAGE_SIZE + down) * HEAD_DIM, inside);
    }
  }
}

// One warp's rows. Lane 4g + t holds columns 2t and 2t + 1 of rows g and g + 8 of each product.
struct Rows {
  int first, lane;
  float sums[M_TILES][VECTORS][4] = {}, scores[M_TILES][BLOCK_N / 8][4];
  float top[M_TILES][2], weights[M_TILES][2] = {};

  INLINE Rows(int first, int lane) : first(first), lane(lane) {
    UNROLL for (int i = 0; i < 2 * M_TILES; i++) top[i / 2][i % 2] = NO_SCORE;
  }
  INLINE int row(int m, int half) const { return first + m * 16 + half * 8 + lane / 4; }

  INLINE void score(u32 queries, u32 keys) {
    UNROLL for (int i = 0; i < M_TILES * BLOCK_N / 2; i++) scores[i / (BLOCK_N / 2)][i / 4 % (BLOCK_N / 8)][i % 4] = 0;
    UNROLL for (int k = 0; k < VECTORS; k += 2) {
      u32 a[M_TILES][4];
      UNROLL for (int m = 0; m < M_TILES; m++) {
        const uint4 q = ldmatrix_x4(fragment(queries, m * 16, k, first + lane % 16, lane / 16));
        UNROLL for (int i = 0; i < 4; i++) a[m][i] = word_of(q, i);
      }
      UNROLL for (int n = 0; n < BLOCK_N / 8; n += 2) {
        const uint4 b = ldmatrix_x4(fragment(keys, n * 8, k, lane / 16 * 8 + lane % 8, lane / 8 % 2));
        UNROLL for (int m = 0; m < M_TILES; m++) {
          mma(scores[m][n], a[m], b.x, b.y);
          mma(scores[m][n + 1], a[m], b.z, b.w);
        }
      }
    }
  }

  // `lead` is the position of the tile's first token less that of the stage's first key.
  INLINE void mask(int lead) {
    UNROLL for (int i = 0; i < M_TILES * BLOCK_N / 2; i++) {
      const int m = i / (BLOCK_N / 2), n = i / 4 % (BLOCK_N / 8), e = i % 4;
      const int distance = lead + row(m, e / 2) / GROUP - (n * 8 + lane % 4 * 2 + e % 2);
      if (distance < 0 || (Config::WINDOW && distance >= Config::WINDOW)) scores[m][n][e] = __uint_as_float(0xff800000);
    }
  }

  // The online softmax: scores become weights, and what was summed so far fades to match them.
  INLINE void soften() {
    UNROLL for (int i = 0; i < 2 * M_TILES; i++) {
      const int m = i / 2, half = i % 2;
      float best = top[m][half];
      UNROLL for (int j = 0; j < BLOCK_N / 4; j++) best = fmaxf(best, scores[m][j / 2][half * 2 + j % 2]);
      best = fmaxf(best, __shfl_xor_sync(~0u, best, 1));
      best = fmaxf(best, __shfl_xor_sync(~0u, best, 2));
      const float fade = fast_exp2((top[m][half] - best) * Config::SCALE), shift = best * Config::SCALE;
      top[m][half] = best;
      weights[m][half] *= fade;
      UNROLL for (int j = 0; j < BLOCK_N / 4; j++) {
        float& score = scores[m][j / 2][half * 2 + j % 2];
        score = fast_exp2(score * Config::SCALE - shift);
        weights[m][half] += score;
      }
      UNROLL for (int j = 0; j < 2 * VECTORS; j++) sums[m][j / 2][half * 2 + j % 2] *= fade;
    }
  }

  INLINE void add(u32 values) {
    UNROLL for (int k = 0; k < BLOCK_N / 8; k += 2) {
      u32 a[M_TILES][4];
      UNROLL for (int i = 0; i < 4 * M_TILES; i++) {
        const float* const two = scores[i / 4][k + i % 4 / 2] + i % 2 * 2;
        a[i / 4][i % 4] = pair_of(two[0], two[1]);
      }
      UNROLL for (int n = 0; n < VECTORS; n += 2) {
        const uint4 b = ldmatrix_x4_trans(fragment(values, k * 8, n, lane % 16, lane / 16));
        UNROLL for (int m = 0; m < M_TILES; m++) {
          mma(sums[m][n], a[m], b.x, b.y);
          mma(sums[m][n + 1], a[m], b.z, b.w);
        }
      }
    }
  }

  // A row that saw nothing, as padding does, gives zeros.
  INLINE void store(const Args& args, const Tile& tile, int kv_head) const {
    UNROLL for (int i = 0; i < 2 * M_TILES; i++) {
      const int m = i / 2, half = i % 2;
      const float total = warp_sum<4>(weights[m][half]), factor = total == 0 ? 0 : 1 / total;
      uint4* const to = (uint4*)(args.y + row_offset(tile, kv_head, row(m, half)));
      auto pair = [&](int n) { return pair_of(sums[m][n][half * 2] * factor, sums[m][n][half * 2 + 1] * factor); };
      UNROLL for (int n = 0; n < VECTORS; n += 4) {
        const uint4 vector = transpose_quad({pair(n), pair(n + 1), pair(n + 2), pair(n + 3)});
        if (row(m, half) < (int)tile.count * GROUP && (n + lane % 4) * 8 < HEAD_DIM) to[n + lane % 4] = vector;
      }
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 2) aoquant_prefill_attention(const __grid_constant__ Args args) {
  extern __shared__ __align__(128) u8 shared[];
  const u32 memory = smem_address(shared);
  const int warp = threadIdx.x / 32, kv_head = blockIdx.x % NUM_KV_HEADS;
  const Tile tile = args.tiles[blockIdx.x / NUM_KV_HEADS];
  if (tile.count == 0) return;
  const Token token = args.tokens[tile.first_token];
  const int position = token.position, end = position < 0 ? 0 : position + tile.count;
  const int begin = Config::WINDOW ? max(0, position - Config::WINDOW + 1) / PAGE_SIZE * PAGE_SIZE : 0;
  auto page_at = [&](int first) {
    return token.pages[(u32)min(first + warp * PAGE_SIZE, max(end - 1, 0)) / PAGE_SIZE];
  };
  const u16* page = page_at(begin);
  auto fetch = [&](int first, int stage) {
    if (first < end) fetch_page(args, page, end - first - warp * PAGE_SIZE, kv_head, memory, stage);
    cp_async_commit();
    page = page_at(first + BLOCK_N);
  };

  pdl_wait();
  pdl_launch_dependents();
  if (end) fetch_queries(args, tile, kv_head, memory);
  fetch(begin, 0);
  Rows rows(warp * 16 * M_TILES, threadIdx.x % 32);
  for (int first = begin, stage = 0; first < end; first += BLOCK_N, stage ^= 1) {
    cp_async_wait<0>();
    __syncthreads();
    fetch(first + BLOCK_N, stage ^ 1);
    if (rows.first >= (int)tile.count * GROUP) continue;
    rows.score(memory, stage_at(memory, stage, KEY));
    if (first + BLOCK_N > position + 1 || (Config::WINDOW && end - first > Config::WINDOW)) rows.mask(position - first);
    rows.soften();
    rows.add(stage_at(memory, stage, VALUE));
  }
  rows.store(args, tile, kv_head);
}
