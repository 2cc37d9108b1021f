// All of attention for one new token a sequence: QK norm, RoPE, the KV cache write, and the weighted sum of the values.
//
// A piece of work is a sequence and up to eight query heads that share their keys. Its pages are split over its blocks
// (split-KV) by their number, which is read on the device, so one graph serves every length:
//
//   | block 0, which also takes the new token | 1 | ... | idle |      in a block, warps take one page in turn
//
// Each lane fetches its own tensor-core operands, two rounds ahead: one round waits in registers, and one in shared
// memory. With PDL the first two are fetched while the kernel before still runs. The heads are the products' eight
// columns. Each warp keeps an online softmax; the warps' parts are merged in shared memory, and the blocks' parts by
// the last block to finish, in a fixed order.
//
// SCALE includes log2(e). WINDOW is how many tokens are seen, or 0 for all.
#include "heads.cuh"

constexpr int WARPS = 8, THREADS = WARPS * 32, ROUND = WARPS * PAGE_SIZE;
constexpr int MIN_SPLIT_TOKENS = 2 * ROUND;  // merging blocks costs more than a second round
constexpr int PIECES_PER_KV_HEAD = (GROUP + 7) / 8, MAX_HEADS = GROUP < 8 ? GROUP : 8;
// A part is one head's sums of values, in pairs, and then the largest score and the sum of weights that they go with.
constexpr int TOTALS = HEAD_DIM / 2, PART = TOTALS + 1;
using Parts = float2 (*)[PART];

struct Merged {
  float2 sums = {0, 0}, totals = {NO_SCORE, 0};

  INLINE void add(float2 its_sums, float2 its_totals) {
    const float top = fmaxf(totals.x, its_totals.x), mine = exp2f(totals.x - top), its = exp2f(its_totals.x - top);
    sums = {sums.x * mine + its_sums.x * its, sums.y * mine + its_sums.y * its};
    totals = {top, totals.y * mine + its_totals.y * its};
  }
  INLINE u32 result() const { return pair_of(sums.x / totals.y, sums.y / totals.y); }
};

// One warp's pages. Lane 4g + t keeps heads 2t and 2t + 1.
struct Softmax {
  static constexpr int VECTORS = PADDED_DIM / 16;  // a lane's, of one page's keys or values
  const u16* const* pages;
  i64 keys_offset;
  uint4* waiting;  // [keys, then values][vector][lane]
  int oldest, end, g, t;
  const u16* page;  // the next to fetch
  uint4 k[2][PADDED_DIM / 32], v[4][PADDED_DIM / 64];
  float sums[VECTORS][4] = {}, top[2] = {NO_SCORE, NO_SCORE}, weights[2] = {};

  INLINE bool sees(int position) const { return position < end && (!Config::WINDOW || position >= oldest); }
  INLINE void look_up(int first) { page = first < end ? pages[first / PAGE_SIZE] : nullptr; }

  // Tokens that are not seen arrive as zeros, since the cache may hold NaN there, which no weight would hide.
  template <int KIND> INLINE void fetch(int first) {
    const int token = KIND == KEY ? g : 2 * t, at = (KIND == KEY ? t : g) * 8;
    const u16* const from = page + keys_offset + ((KIND - KEY) * NUM_KV_HEADS * PAGE_SIZE + token) * HEAD_DIM + at;
    UNROLL for (int i = 0; i < VECTORS; i++) {
      const int down = KIND == KEY ? i % 2 * 8 : i % 2 + i % 4 / 2 * 8, along = KIND == KEY ? i / 2 * 32 : i / 4 * 64;
      const bool inside = sees(first + token + down) && at + along < HEAD_DIM;
      const u32 to = smem_address(waiting + ((KIND - KEY) * VECTORS + i) * 32);
      if (first < end) cp_async_zfill(to, from + down * HEAD_DIM + along, inside);
    }
    cp_async_commit();
    if (KIND == VALUE) look_up(first + ROUND);
  }
  // Takes the page at `first` into registers, and fetches that of the next round.
  template <int KIND> INLINE void load(int first) {
    cp_async_wait<1>();
    UNROLL for (int i = 0; i < VECTORS; i++) {
      (KIND == KEY ? k[i % 2][i / 2] : v[i % 4][i / 4]) = waiting[((KIND - KEY) * VECTORS + i) * 32];
    }
    fetch<KIND>(first + ROUND);
  }
  INLINE void start(int first) {
    look_up(first);
    fetch<KEY>(first);
    fetch<VALUE>(first);
    load<KEY>(first);
    load<VALUE>(first);
  }

  INLINE void round(int first, const u16* query) {
    float scores[4] = {};  // tokens g and g + 8, by the lane's two heads
    UNROLL for (int j = 0; j < PADDED_DIM / 32; j++) {
      const uint4 q = j * 32 + t * 8 < HEAD_DIM ? ((const uint4*)query)[j * 4 + t] : uint4{};
      const u32 near[4] = {k[0][j].x, k[1][j].x, k[0][j].y, k[1][j].y};
      const u32 far[4] = {k[0][j].z, k[1][j].z, k[0][j].w, k[1][j].w};
      mma(scores, near, q.x, q.y);
      mma(scores, far, q.z, q.w);
    }
    if (first + ROUND < end) load<KEY>(first + ROUND);

    UNROLL for (int i = 0; i < 4; i++) scores[i] = sees(first + g + i / 2 * 8) ? scores[i] * Config::SCALE : NO_SCORE;
    UNROLL for (int e = 0; e < 2; e++) {
      float best = fmaxf(top[e], fmaxf(scores[e], scores[e + 2]));
      UNROLL for (int distance = 4; distance < 32; distance *= 2) {
        best = fmaxf(best, __shfl_xor_sync(~0u, best, distance));
      }
      const float fade = fast_exp2(top[e] - best);
      top[e] = best;
      scores[e] = fast_exp2(scores[e] - best);
      scores[e + 2] = fast_exp2(scores[e + 2] - best);
      weights[e] = weights[e] * fade + scores[e] + scores[e + 2];
      UNROLL for (int i = 0; i < 2 * VECTORS; i++) sums[i / 2][e + i % 2 * 2] *= fade;
    }

    // Word w of a vector of values gives rows g and g + 8 of one product.
    const u32 b0 = movmatrix_trans(pair_of(scores[0], scores[1])), b1 = movmatrix_trans(pair_of(scores[2], scores[3]));
    UNROLL for (int i = 0; i < VECTORS; i++) {
      u32 a[4];
      UNROLL for (int j = 0; j < 4; j++) {
        const u32 even = word_of(v[j / 2 * 2][i / 4], i % 4), odd = word_of(v[j / 2 * 2 + 1][i / 4], i % 4);
        a[j] = prmt(even, odd, j % 2 ? 0x7632 : 0x5410);
      }
      mma(sums[i], a, b0, b1);
    }
    if (first + ROUND < end) load<VALUE>(first + ROUND);
  }

  INLINE void flush(Parts to) const {
    UNROLL for (int e = 0; e < 2; e++) {
      const float total = warp_sum<32, 4>(weights[e]);
      const int head = 2 * t + e;
      if (head < MAX_HEADS && g == 0) to[head][TOTALS] = {top[e], total};
      UNROLL for (int i = 0; i < VECTORS; i++) {
        const int pair = i / 4 * 32 + g * 4 + i % 4;
        if (head < MAX_HEADS && pair < TOTALS) to[head][pair] = {sums[i][e], sums[i][e + 2]};
      }
    }
  }
};

// Dynamic shared memory holds each warp's waiting round, and later its parts. After those come the new token's parts.
INLINE Parts parts_of(uint4* memory, int warp) { return (Parts)(memory + warp * 4 * PADDED_DIM); }

// The new token as one more part of a head. It counts in the first block only.
INLINE void score_new_token(float2* part, const u32* key, const u32* value, const u32* query, bool counts, int lane) {
  float score = 0;
  for (int pair = lane; pair < TOTALS; pair += 32) {
    score += dot(key[pair], query[pair]);
    part[pair] = counts ? float2{low(value[pair]), high(value[pair])} : float2{0, 0};
  }
  score = warp_sum(score) * Config::SCALE;
  if (lane == 0) part[TOTALS] = counts ? float2{score, 1} : float2{NO_SCORE, 0};
}

// Writes the result to `y`, or if that is null the block's own parts to `mine`.
INLINE void merge_warps(uint4* memory, int heads, u32* y, Parts mine) {
  for (int output = threadIdx.x; output < heads * TOTALS; output += THREADS) {
    const int head = output / TOTALS, pair = output % TOTALS;
    Merged merged;
    UNROLL for (int warp = 0; warp <= WARPS; warp++) {
      const float2* const part = parts_of(memory, warp)[head];
      merged.add(part[pair], part[TOTALS]);
    }
    if (y) y[output] = merged.result();
    else mine[head][pair] = merged.sums;
    if (!y && pair == 0) mine[head][TOTALS] = merged.totals;
  }
}

INLINE void merge_blocks(Parts all, int splits, int heads, u32* y) {
  for (int output = threadIdx.x; output < heads * TOTALS; output += THREADS) {
    Merged merged;
    _Pragma("unroll 8") for (int i = 0; i < splits; i++) {
      const float2* const part = all[i * MAX_HEADS + output / TOTALS];
      merged.add(__ldcg(part + output % TOTALS), __ldcg(part + TOTALS));
    }
    y[output] = merged.result();
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) aoquant_decode_attention(const __grid_constant__ Args args) {
  extern __shared__ uint4 memory[];
  __shared__ uint4 fresh[MAX_HEADS + 2][HEAD_DIM / 8];  // the new token's key, value and queries
  __shared__ bool last;
  pdl_launch_dependents();
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  const int piece = blockIdx.x / args.max_splits, split = blockIdx.x % args.max_splits;
  const int row = piece / (NUM_KV_HEADS * PIECES_PER_KV_HEAD), kv_head = piece / PIECES_PER_KV_HEAD % NUM_KV_HEADS;
  if (row >= args.num_tokens) return hold_half_sm();
  const int in_group = piece % PIECES_PER_KV_HEAD * 8, heads = min(MAX_HEADS, GROUP - in_group);
  const int first_head = kv_head * GROUP + in_group;

  // The tokens and the cache were written before the step's first kernel, which overlaps none.
  const Token token = args.tokens[row];
  const int position = max((int)token.position, 0);
  const int oldest = Config::WINDOW ? max(0, position - Config::WINDOW + 1) : 0;
  const int start = oldest / PAGE_SIZE * PAGE_SIZE, count = position - start;
  const int pages_each = (count + args.max_splits * PAGE_SIZE - 1) / (args.max_splits * PAGE_SIZE);
  const int length = max(MIN_SPLIT_TOKENS, pages_each * PAGE_SIZE);
  const int splits = max(1, (count + length - 1) / length), begin = start + split * length;
  if (split >= splits) return hold_half_sm();
  const int first = begin + warp * PAGE_SIZE, end = min(position, begin + length);
  uint4* const waiting = (uint4*)parts_of(memory, warp) + lane;
  Softmax softmax = {token.pages, head_offset(args, KEY, kv_head), waiting, oldest, end, lane / 4, lane % 4};
  const Rope rope(args, token, lane);
  softmax.start(first);

  pdl_wait();
  for (int i = warp; i < heads + 2; i += WARPS) {
    const int kind = i < 2 ? KEY + i : QUERY;
    u32 pairs[Rope::PAIRS];
    rope.load(pairs, args, row, kind, i < 2 ? kv_head : first_head + i - 2);
    rope.apply(pairs, kind);
    rope.store(pairs, (u16*)fresh[i]);
    if (i < 2 && split == 0 && in_group == 0) rope.store(pairs, token.slot + head_offset(args, kind, kv_head));
  }
  __syncthreads();

  const u16* const query = (const u16*)fresh[2 + min(lane / 4, heads - 1)];
  for (int at = first; at < end; at += ROUND) softmax.round(at, query);
  __syncwarp();
  softmax.flush(parts_of(memory, warp));
  if (warp < heads) {
    float2* const part = parts_of(memory, WARPS)[warp];
    score_new_token(part, (u32*)fresh[0], (u32*)fresh[1], (u32*)fresh[2 + warp], split == 0, lane);
  }
  __syncthreads();

  u32* const y = (u32*)args.y + (row * NUM_HEADS + first_head) * TOTALS;
  const Parts all = (Parts)args.parts + piece * args.max_splits * MAX_HEADS;
  merge_warps(memory, heads, splits == 1 ? y : nullptr, all + split * MAX_HEADS);
  if (splits == 1) return;
  __threadfence();
  __syncthreads();
  if (threadIdx.x == 0) last = is_last_block(args.finished + piece, splits);
  __syncthreads();
  if (last) merge_blocks(all, splits, heads, y);
}
