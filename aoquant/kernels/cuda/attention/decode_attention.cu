// All of attention for one new token a row: norms, rotary, the cache write, and the weighted sum of the values.
//
// A piece of work is a row and up to eight query heads that share their keys. Its cached tokens are dealt out over its
// blocks by their number, which is read on the device, so one graph serves every length:
//
//   | block 0, which also takes the new token | 1 | ... | idle |      in a block, warps take 16 tokens in turn
//
// Each lane fetches its own tensor-core operands, two rounds ahead: one round waits in registers, and one in shared
// memory. The first two are asked for before the launch waits for its input. The heads are the products' eight columns.
// Each warp keeps a running softmax; the warps' parts are merged in shared memory, and the blocks' parts by the last
// block to finish, in a fixed order.
//
// SCALE: of the scores, times log2(e).  WINDOW: how many tokens are seen, or 0 for all.
#include "heads.cuh"

constexpr int WARPS = 8, THREADS = WARPS * 32, ROUND = WARPS * 16;
constexpr int LEAST_SHARE = 2 * ROUND;  // merging blocks costs more than a second round
constexpr int GROUP = NUM_HEADS / NUM_KV_HEADS, CHUNKS = (GROUP + 7) / 8, OWN = GROUP < 8 ? GROUP : 8;
constexpr int PADDED = (HEAD_DIM + 63) / 64 * 64;
constexpr float NOTHING = -1e30f;
// A part is one head's sums of values, in pairs, and then the largest score and the sum of weights that they go with.
constexpr int TOTALS = HEAD_DIM / 2, PART = TOTALS + 1;

struct Merged {
  float2 sums = {0, 0}, totals = {NOTHING, 0};

  INLINE void add(float2 its_sums, float2 its_totals) {
    const float top = fmaxf(totals.x, its_totals.x), mine = exp2f(totals.x - top), its = exp2f(its_totals.x - top);
    sums = {sums.x * mine + its_sums.x * its, sums.y * mine + its_sums.y * its};
    totals = {top, totals.y * mine + its_totals.y * its};
  }
  INLINE u32 result() const { return pair_of(sums.x / totals.y, sums.y / totals.y); }
};

// One warp's tokens, 16 at a time. Lane 4g + t keeps heads 2t and 2t + 1.
struct Softmax {
  static constexpr int PIECES = PADDED / 16;  // a lane's, of 16 tokens' keys or values
  const u16 *keys, *values;
  uint4* waiting;  // [keys, then values][piece][lane]
  int end, g, t;
  uint4 k[2][PADDED / 32], v[4][PADDED / 64];
  float sums[PIECES][4] = {}, top[2] = {NOTHING, NOTHING}, weights[2] = {};

  // Past the end there are zeros, since the cache may hold NaN there, which no weight would hide.
  template <int KIND> INLINE void ask(int first) {
    const int token = first + (KIND == KEY ? g : 2 * t), at = (KIND == KEY ? t : g) * 8;
    const u16* const from = (KIND == KEY ? keys : values) + token * HEAD_DIM + at;
    UNROLL for (int i = 0; i < PIECES; i++) {
      const int down = KIND == KEY ? i % 2 * 8 : i % 2 + i % 4 / 2 * 8, along = KIND == KEY ? i / 2 * 32 : i / 4 * 64;
      const bool inside = token + down < end && at + along < HEAD_DIM;
      const u32 to = smem_address(waiting + ((KIND - KEY) * PIECES + i) * 32);
      if (first < end) cp_async_zfill(to, from + down * HEAD_DIM + along, inside);
    }
    cp_async_commit();
  }
  // Takes the tokens from `first` on into registers, and asks for the round after them.
  template <int KIND> INLINE void load(int first) {
    cp_async_wait<1>();
    UNROLL for (int i = 0; i < PIECES; i++) {
      (KIND == KEY ? k[i % 2][i / 2] : v[i % 4][i / 4]) = waiting[((KIND - KEY) * PIECES + i) * 32];
    }
    ask<KIND>(first + ROUND);
  }

  INLINE void round(int first, const u16* query) {
    float scores[4] = {};  // tokens g and g + 8, by the lane's two heads
    UNROLL for (int j = 0; j < PADDED / 32; j++) {
      const uint4 q = j * 32 + t * 8 < HEAD_DIM ? ((const uint4*)query)[j * 4 + t] : uint4{};
      const u32 near[4] = {k[0][j].x, k[1][j].x, k[0][j].y, k[1][j].y};
      const u32 far[4] = {k[0][j].z, k[1][j].z, k[0][j].w, k[1][j].w};
      mma(scores, near, q.x, q.y), mma(scores, far, q.z, q.w);
    }
    if (first + ROUND < end) load<KEY>(first + ROUND);

    UNROLL for (int i = 0; i < 4; i++) scores[i] = first + g + i / 2 * 8 < end ? scores[i] * Config::SCALE : NOTHING;
    UNROLL for (int e = 0; e < 2; e++) {
      float best = fmaxf(top[e], fmaxf(scores[e], scores[e + 2]));
      UNROLL for (int distance = 4; distance < 32; distance *= 2) {
        best = fmaxf(best, __shfl_xor_sync(~0u, best, distance));
      }
      const float fade = exp2f(top[e] - best);
      top[e] = best, scores[e] = exp2f(scores[e] - best), scores[e + 2] = exp2f(scores[e + 2] - best);
      weights[e] = weights[e] * fade + scores[e] + scores[e + 2];
      UNROLL for (int i = 0; i < PADDED / 16; i++) sums[i][e] *= fade, sums[i][e + 2] *= fade;
    }

    // Word w of a piece of values gives rows g and g + 8 of one product.
    const u32 b0 = movmatrix_trans(pair_of(scores[0], scores[1])), b1 = movmatrix_trans(pair_of(scores[2], scores[3]));
    UNROLL for (int i = 0; i < PADDED / 16; i++) {
      u32 a[4];
      UNROLL for (int j = 0; j < 4; j++) {
        const u32 even = word_of(v[j / 2 * 2][i / 4], i % 4), odd = word_of(v[j / 2 * 2 + 1][i / 4], i % 4);
        a[j] = prmt(even, odd, j % 2 ? 0x7632 : 0x5410);
      }
      mma(sums[i], a, b0, b1);
    }
    if (first + ROUND < end) load<VALUE>(first + ROUND);
  }

  INLINE void flush(float2 (*to)[PART]) const {
    UNROLL for (int e = 0; e < 2; e++) {
      const float total = warp_sum<32, 4>(weights[e]);
      const int head = 2 * t + e;
      if (head < OWN && g == 0) to[head][TOTALS] = {top[e], total};
      UNROLL for (int i = 0; i < PADDED / 16; i++) {
        const int pair = i / 4 * 32 + g * 4 + i % 4;
        if (head < OWN && pair < TOTALS) to[head][pair] = {sums[i][e], sums[i][e + 2]};
      }
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 2) aoquant_decode_attention(const __grid_constant__ Args args) {
  extern __shared__ uint4 memory[];            // each warp's waiting round, later its parts; then the new token's
  __shared__ uint4 ready[OWN + 2][HEAD_DIM / 8];  // the new token's key, value and queries
  __shared__ bool last;
  auto parts = [&](int warp) { return (float2(*)[PART])(memory + warp * 4 * PADDED); };
  pdl_launch_dependents();
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  const int most = args.blocks, piece = blockIdx.x / most, block = blockIdx.x % most;
  const int row = piece / (NUM_KV_HEADS * CHUNKS), kv_head = piece / CHUNKS % NUM_KV_HEADS;
  if (row >= args.rows) return hold_half_sm();
  const int chunk = piece % CHUNKS, first_head = kv_head * GROUP + chunk * 8, heads = min(OWN, GROUP - chunk * 8);

  // These and the cache were written before the step's first launch, which overlaps none.
  const int column = *args.column, start = args.starts[row];
  const int oldest = Config::WINDOW ? max(start, column - Config::WINDOW + 1) : start, count = column - oldest;
  const int share = max(LEAST_SHARE, (count + most * 16 - 1) / (most * 16) * 16);
  const int blocks = max(1, (count + share - 1) / share), begin = oldest + block * share;
  if (block >= blocks) return hold_half_sm();
  u16 *const keys = cached(args, row, KEY, kv_head), *const values = cached(args, row, VALUE, kv_head);
  Softmax softmax = {keys, values, (uint4*)parts(warp) + lane, min(column, begin + share), lane / 4, lane % 4};
  const int first = begin + warp * 16;
  const Rotary rotary(args, column - start, lane);
  softmax.ask<KEY>(first), softmax.ask<VALUE>(first);
  softmax.load<KEY>(first), softmax.load<VALUE>(first);

  pdl_wait();
  for (int i = warp; i < heads + 2; i += WARPS) {
    u16* const kept = i < 2 && block == 0 && chunk == 0 ? (i ? values : keys) + (i64)column * HEAD_DIM : nullptr;
    rotary.apply(args, row, i < 2 ? KEY + i : QUERY, i < 2 ? kv_head : first_head + i - 2, (u16*)ready[i], kept);
  }
  __syncthreads();

  const u16* const query = (const u16*)ready[2 + min(lane / 4, heads - 1)];
  for (int at = first; at < softmax.end; at += ROUND) softmax.round(at, query);
  __syncwarp();
  softmax.flush(parts(warp));
  if (warp < heads) {
    float score = 0;
    for (int pair = lane; pair < TOTALS; pair += 32) {
      score += dot(((const u32*)ready[0])[pair], ((const u32*)ready[2 + warp])[pair]);
      const u32 value = block == 0 ? ((const u32*)ready[1])[pair] : 0;
      parts(WARPS)[warp][pair] = {low(value), high(value)};
    }
    score = warp_sum(score) * Config::SCALE;
    if (lane == 0) parts(WARPS)[warp][TOTALS] = block == 0 ? float2{score, 1} : float2{NOTHING, 0};
  }
  __syncthreads();

  u32* const y = (u32*)args.y + (row * NUM_HEADS + first_head) * TOTALS;
  auto part_of = [&](int its_block, int head) { return args.parts + ((piece * most + its_block) * OWN + head) * PART; };
  for (int output = threadIdx.x; output < heads * TOTALS; output += THREADS) {
    const int head = output / TOTALS, pair = output % TOTALS;
    Merged merged;
    UNROLL for (int w = 0; w <= WARPS; w++) merged.add(parts(w)[head][pair], parts(w)[head][TOTALS]);
    if (blocks == 1) y[output] = merged.result();
    else part_of(block, head)[pair] = merged.sums;
    if (blocks > 1 && pair == 0) part_of(block, head)[TOTALS] = merged.totals;
  }
  if (blocks == 1) return;
  __threadfence();
  __syncthreads();
  if (threadIdx.x == 0) last = is_last_block(args.finished + piece, blocks);
  __syncthreads();
  for (int output = threadIdx.x; last && output < heads * TOTALS; output += THREADS) {
    Merged merged;
    _Pragma("unroll 8") for (int i = 0; i < blocks; i++) {
      const float2* const part = part_of(i, output / TOTALS);
      merged.add(__ldcg(part + output % TOTALS), __ldcg(part + TOTALS));
    }
    y[output] = merged.result();
  }
}
