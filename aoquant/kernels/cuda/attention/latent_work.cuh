// A block's piece of latent attention: up to BLOCK_M rows of `args.queries`, and a range of one sequence's positions.
//
// Config: TILED, the rows are cut from a tile of up to TILE_TOKENS tokens, and see all their positions. Otherwise they
// are heads of one token, whose positions are split over up to `args.max_splits` blocks.  SCALE includes log2(e).
#pragma once
#include "latent.cuh"

constexpr int BLOCK_M = Config::BLOCK_M, BLOCK_N = BLOCK_M;  // a stage of keys has the shape of the queries
constexpr int PANELS = (WIDTH + 63) / 64, PANEL_BYTES = BLOCK_M * 128, STAGE_BYTES = PANELS * PANEL_BYTES;

// In shared memory a matrix is panels of 64 columns, with the 128-byte swizzle. A vector is eight values.
INLINE u32 swizzled(u32 matrix, u32 row, u32 vector) {
  return matrix + vector / 8 * PANEL_BYTES + row * 128 + (vector ^ row) % 8 * 16;
}

// A row to copy. It has a flag, since CUDA 13.0 can test a null pointer before its zeros have reached the registers.
struct RowSource { const u16* address; bool exists; };

// Eight neighbouring threads copy a row, or fill one that does not exist with zeros.
// `valid` is any address in global memory.
INLINE void fetch_row(u32 matrix, int row, RowSource from, const void* valid) {
  const int vector = threadIdx.x % 8;
  const uint4* const source = (from.exists ? (const uint4*)from.address : (const uint4*)valid) + vector;
  UNROLL for (int panel = 0; panel < PANELS; panel++) {
    const bool inside = from.exists && panel * 8 + vector < WIDTH / 8;
    cp_async_zfill(swizzled(matrix, row, vector) + panel * PANEL_BYTES, source + panel * 8, inside);
  }
}

struct Work {
  const u16* const* pages;
  int first_row, num_rows = 0, split = 0, begin = 0, end;
  int settled = 0;  // the positions before this one were cached by earlier steps

  INLINE Work(const Args& args) {
    if (Config::TILED) take_tile(args);
    else take_split(args);
  }

  INLINE void take_tile(const Args& args) {
    constexpr int BLOCKS = (Config::TILE_TOKENS * NUM_HEADS + BLOCK_M - 1) / BLOCK_M;
    const Tile tile = args.tiles[blockIdx.x / BLOCKS];
    const int skipped = blockIdx.x % BLOCKS * BLOCK_M;
    first_row = (int)tile.first_token * NUM_HEADS + skipped;
    num_rows = min(BLOCK_M, (int)tile.count * NUM_HEADS - skipped);
    if (num_rows <= 0) return;
    const Token& last = token_of(args, num_rows - 1);
    pages = last.pages;
    end = num_seen(last);
  }

  INLINE void take_split(const Args& args) {
    constexpr int GROUPS = (NUM_HEADS + BLOCK_M - 1) / BLOCK_M;
    const int index = blockIdx.x / GROUPS / args.max_splits, first_head = blockIdx.x % GROUPS * BLOCK_M;
    if (index >= args.num_tokens) return;
    const Token& token = args.tokens[index];
    const int seen = num_seen(token), length = split_length(args, seen);
    split = blockIdx.x / GROUPS % args.max_splits;
    pages = token.pages;
    begin = split * length;
    end = min(seen, begin + length);
    settled = args.decoding ? token.position - token.earlier_rows : 0;
    first_row = index * NUM_HEADS + first_head;
    num_rows = split == 0 || begin < end ? min(BLOCK_M, NUM_HEADS - first_head) : 0;
  }

  // Rows past the last repeat its token.
  INLINE const Token& token_of(const Args& args, int row) const {
    return args.tokens[(u32)(first_row + min(row, num_rows - 1)) / NUM_HEADS];
  }
  INLINE RowSource query(const Args& args, int row) const {
    return {args.queries + (i64)(first_row + row) * WIDTH, row < num_rows};
  }
  INLINE const u16* page(int position) const { return position < end ? pages[(u32)position / PAGE_SIZE] : nullptr; }
  // None exists past the end, where the cache may hold NaN, which no weight would hide.
  INLINE RowSource key(const Args& args, const u16* page, int position) const {
    return {page + args.layer_offset + (u32)position % PAGE_SIZE * WIDTH, position < end};
  }
  INLINE i64 part(const Args& args, int row) const { return (i64)(first_row + row) * args.max_splits + split; }

  // Writes a product's rows g (`half` 0) or g + 8, which is `row`, of 64 columns, divided by the sum of their weights.
  INLINE void store(const Args& args, const float (&sums)[32], int half, int row, int panel, float total) const {
    const float factor = total == 0 ? 0 : __fdividef(1, total);
    auto pair = [&](int n) { return pair_of(sums[n * 4 + half * 2] * factor, sums[n * 4 + half * 2 + 1] * factor); };
    UNROLL for (int n = 0; n < 8; n += 4) {
      const uint4 values = transpose_quad({pair(n), pair(n + 1), pair(n + 2), pair(n + 3)});
      const int vector = panel * 8 + n + threadIdx.x % 4;
      if (row < num_rows && vector < RANK / 8) ((uint4*)(args.parts + part(args, row) * RANK))[vector] = values;
    }
  }
};

// One row's online softmax. LANES neighbouring lanes share the row, and each has some of a stage's scores.
template <int LANES> struct alignas(16) RowSoftmax {
  static constexpr float SLACK = 6;  // `top` lags the largest score by up to this, so that sums seldom have to fade
  int seen;
  float scale, top = NO_SCORE, weights = 0;

  INLINE RowSoftmax(const Token& token) : seen(num_seen(token)), scale(Config::SCALE * (float)token.query_scale) {}

  // Turns scores into weights, and gives the factor by which all that was summed before fades.
  template <int COUNT, typename Score, typename Position> INLINE float soften(Score score, Position position) {
    if (position(COUNT - 1) >= seen) {
      UNROLL for (int i = 0; i < COUNT; i++) score(i) = position(i) < seen ? score(i) : __uint_as_float(0xff800000);
    }
    float best = score(0);
    UNROLL for (int i = 1; i < COUNT; i++) best = fmaxf(best, score(i));
    UNROLL for (int distance = 1; distance < LANES; distance *= 2) {
      best = fmaxf(best, __shfl_xor_sync(~0u, best, distance));
    }
    best = best * scale > top + SLACK ? best * scale : top;
    const float fade = fast_exp2(top - best);
    top = best;
    weights *= fade;
    UNROLL for (int i = 0; i < COUNT; i++) {
      score(i) = fast_exp2(score(i) * scale - best);
      weights += score(i);
    }
    return fade;
  }
  INLINE float total() const { return warp_sum<LANES>(weights); }
};
