// All that comes between the projections and latent attention: the latent's norm, RoPE, the cache write, and the keys'
// half of kv_up, which is applied to the queries instead ("absorbed").
//
//   blocks:  | one for each token: norm, RoPE, cache | for each 8 * COLUMN_TILES tokens and each head: absorb |
//
// A warp that absorbs takes 16 rows of `args.weights`, [head][RANK][NOPE_DIM]. With PDL it fetches them
// while the kernel before still runs. With no COLUMN_TILES, cuBLAS absorbs.
#include "latent.cuh"

constexpr int NOPE_DIM = Config::NOPE_DIM, HEAD_DIM = NOPE_DIM + ROPE_DIM, COLUMN_TILES = Config::COLUMN_TILES;
constexpr int BLOCKS_PER_HEAD = (RANK + WARPS * 16 - 1) / (WARPS * 16);
static_assert(NOPE_DIM % 8 == 0 && NOPE_DIM <= 256, "a warp fetches 32 of a query's values");
static_assert(ROPE_DIM <= 64, "a lane turns one pair");

// A lane's pair of a rotary part. The result is always stored as two halves, as transformers stores it.
struct RotaryPair {
  u32 pair;

  INLINE void load(const u16* from, int lane) {
    const int at = min(lane, ROPE_DIM / 2 - 1);
    if (Config::INTERLEAVED) pair = __ldcg((const u32*)from + at);
    else pair = __ldcg(from + at) | (u32)__ldcg(from + at + ROPE_DIM / 2) << 16;
  }
  INLINE void store_turned(u16* to, u32 cos_sin, int lane) const {
    const float cosine = low(cos_sin), sine = high(cos_sin);
    const u32 turned = pair_of(low(pair) * cosine - high(pair) * sine, high(pair) * cosine + low(pair) * sine);
    if (lane >= ROPE_DIM / 2) return;
    to[lane] = turned;
    to[lane + ROPE_DIM / 2] = turned >> 16;
  }
};

// One warp writes a token's slot.
INLINE void write_cache(const Args& args, i64 row, u16* slot, u32 cos_sin, int lane) {
  constexpr int VECTORS = (RANK + 255) / 256;
  uint4 weights[VECTORS], latent[VECTORS];
  auto load = [&](uint4 (&to)[VECTORS], const u16* from) {
    UNROLL for (int i = 0; i < VECTORS; i++) {
      to[i] = i * 32 + lane < RANK / 8 ? __ldcg((const uint4*)from + i * 32 + lane) : uint4{};
    }
  };
  load(weights, args.norm);
  pdl_wait();
  RotaryPair key;
  load(latent, args.kv + row * args.kv_stride);
  key.load(args.kv + row * args.kv_stride + RANK, lane);
  float squares = 0;
  UNROLL for (int i = 0; i < VECTORS; i++) squares += dot(latent[i], latent[i]);
  const float scale = rms_scale(warp_sum(squares), RANK);
  UNROLL for (int i = 0; i < VECTORS; i++) {
    const int vector = i * 32 + lane;
    if (vector < RANK / 8) ((uint4*)slot)[vector] = normed(latent[i], scale, weights[i], Config::PLUS_ONE);
  }
  key.store_turned(slot + RANK, cos_sin, lane);
}

// The other warps take the token's heads in turn.
INLINE void turn_queries(const Args& args, i64 row, u32 cos_sin, int warp, int lane) {
  constexpr int TURNS = (NUM_HEADS + WARPS - 2) / (WARPS - 1);
  RotaryPair pairs[TURNS];
  pdl_wait();
  UNROLL for (int i = 0; i < TURNS; i++) {
    const int head = min(i * (WARPS - 1) + warp, NUM_HEADS - 1);
    pairs[i].load(args.q + row * args.q_stride + head * HEAD_DIM + NOPE_DIM, lane);
  }
  UNROLL for (int i = 0; i < TURNS; i++) {
    const int head = i * (WARPS - 1) + warp;
    if (head < NUM_HEADS) pairs[i].store_turned(args.queries + (row * NUM_HEADS + head) * WIDTH + RANK, cos_sin, lane);
  }
}

// The tokens are the products' columns. Warp k fetches step k of them for all warps, into slots after the weights'.
INLINE void absorb(const Args& args, uint4* memory, int first_token, int head, int first_output) {
  constexpr int STEPS = (NOPE_DIM + 31) / 32;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
  const Slots slots(memory);
  UNROLL for (int k = 0; k < STEPS; k++) {
    WeightFragment::fetch<RANK, NOPE_DIM>(slots, 2 * k, args.weights + head * RANK * NOPE_DIM, first_output, k * 32);
  }
  cp_async_commit();
  pdl_wait();
  UNROLL for (int n = 0; n < COLUMN_TILES; n++) {
    const int token = first_token + n * 8 + g, column = warp * 32 + t * 8;
    const bool inside = token < args.num_tokens && column < NOPE_DIM;
    slots.fetch(2 * STEPS + n, args.q + token * args.q_stride + head * HEAD_DIM + column, inside);
  }
  cp_async_commit();
  cp_async_wait<1>();
  WeightFragment weights[STEPS];
  UNROLL for (int k = 0; k < STEPS; k++) weights[k] = {slots[2 * k], slots[2 * k + 1]};
  cp_async_wait<0>();
  __syncthreads();
  float sums[COLUMN_TILES ? COLUMN_TILES : 1][4] = {};
  UNROLL for (int i = 0; i < COLUMN_TILES * STEPS; i++) {
    weights[i % STEPS].multiply(sums[i / STEPS], memory[(2 * STEPS + i / STEPS) * THREADS + i % STEPS * 32 + lane]);
  }
  UNROLL for (int i = 0; i < 2 * COLUMN_TILES; i++) {
    const int token = first_token + i / 2 * 8 + 2 * t + i % 2, output = first_output + 2 * g;
    u32* const to = (u32*)(args.queries + ((i64)token * NUM_HEADS + head) * WIDTH + output);
    if (token < args.num_tokens && output < RANK) *to = pair_of(sums[i / 2][i % 2], sums[i / 2][i % 2 + 2]);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) aoquant_latent_queries(const __grid_constant__ Args args) {
  extern __shared__ uint4 memory[];
  pdl_launch_dependents();
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  if (blockIdx.x < args.num_tokens) {
    const Token& token = args.tokens[blockIdx.x];
    const u32 cos_sin = token.cos_sin[min(lane, ROPE_DIM / 2 - 1)];
    if (warp == WARPS - 1) write_cache(args, blockIdx.x, token.slot + args.layer_offset, cos_sin, lane);
    else turn_queries(args, blockIdx.x, cos_sin, warp, lane);
    return;
  }
  const int block = blockIdx.x - args.num_tokens;
  const int first_token = block / (NUM_HEADS * BLOCKS_PER_HEAD) * 8 * COLUMN_TILES;
  if (COLUMN_TILES == 0 || first_token >= args.num_tokens) return hold_half_sm();
  const int head = block / BLOCKS_PER_HEAD % NUM_HEADS;
  absorb(args, memory, first_token, head, (block % BLOCKS_PER_HEAD * WARPS + warp) * 16);
}
