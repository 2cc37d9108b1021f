// The chunked gated delta rule, first of three kernels: all that does not depend on the state.
// A block takes one key head of one chunk of 32 tokens.
//
//   convolve_tokens   q, k ─▶ args.qk and shared memory;  v ─▶ args.y
//   multiply_by_keys  Q K^T and K K^T on tensor cores
//   solve             a warp for each value head, with D[i][j] the decay from token j to token i:
//                       T = D * (I + beta * strictly_lower(K K^T))^-1 * beta^T     P = D * lower(Q K^T)
//
// The inverse is found by forward substitution in float32. Its entries stay within 1 even if all keys are alike, while
// the powers of a Neumann series would grow to 1e8. Each decay is 2 to a power of at most 0, and none is divided by.
//
// It does not call pdl_launch_dependents: the scan's waiting blocks would take the shared memory of its own.
#include "delta.cuh"

constexpr int NUM_WARPS = 4, THREADS = NUM_WARPS * 32, SEGMENT = 8, SEGMENTS = CHUNK / SEGMENT;
constexpr int V_VECTORS = GROUP * VALUE_DIM / 8;
static_assert(CHUNK == 32, "a lane takes a token");

struct Shared {
  u8 qk[CHUNK][QK_ROW];
  float products[2][CHUNK][CHUNK + 4];  // of Q and of K
};

struct Chunk {
  Run run;
  int start, count;  // within the run

  INLINE i64 row(int token) const { return run.first + start + token; }
};

// Gives `emit` each token of a segment and its 8 channels. Tokens past the run's end repeat its last input.
template <typename Emit>
INLINE void convolve_piece(const Args& args, const Chunk& chunk, int head, int first_channel, int segment, Emit emit) {
  const Channel channel(args, head, first_channel);
  const int position = chunk.start + segment * SEGMENT;
  uint4 x[HISTORY + SEGMENT], taps[4];
  UNROLL for (int i = 0; i < HISTORY + SEGMENT; i++) {
    x[i] = channel.load<uint4>(chunk.run.first + max(0, min(position + i - HISTORY, (int)chunk.run.count - 1)));
  }
  UNROLL for (int pair = 0; pair < 4; pair++) taps[pair] = channel.taps(args, pair);
  if (position == 0) {
    uint4 pairs[4];
    UNROLL for (int pair = 0; pair < 4; pair++) {
      pairs[pair] = load_history(head_state(args, chunk.run.read, head), first_channel / 2 + pair);
    }
    UNROLL for (int i = 0; i < HISTORY; i++) {
      x[i] = {word_of(pairs[0], i), word_of(pairs[1], i), word_of(pairs[2], i), word_of(pairs[3], i)};
    }
  }
  UNROLL for (int i = 0; i < SEGMENT; i++) {
    float2 values[4];
    UNROLL for (int w = 0; w < 4; w++) {
      values[w] = convolve(taps[w], word_of(x[i], w), word_of(x[i + 1], w), word_of(x[i + 2], w), word_of(x[i + 3], w));
    }
    emit(segment * SEGMENT + i, values);
  }
}

INLINE uint4 packed(const float2* values, float scale) {
  auto word = [&](int w) { return pair_of(values[w].x * scale, values[w].y * scale); };
  return {word(0), word(1), word(2), word(3)};
}

INLINE void convolve_tokens(const Args& args, const Chunk& chunk, int key_head, Shared& shared) {
  for (int item = threadIdx.x; item < SEGMENTS * QK_VECTORS; item += THREADS) {
    const int vector = item % QK_VECTORS;
    uint4* const to = args.qk + ((i64)key_head * args.num_tokens + chunk.row(0)) * QK_VECTORS + vector;
    convolve_piece(args, chunk, key_head * GROUP, vector * 8, item / QK_VECTORS, [&](int token, const float2* values) {
      float squares = 0;
      UNROLL for (int w = 0; w < 4; w++) squares += values[w].x * values[w].x + values[w].y * values[w].y;
      const uint4 unit = packed(values, rsqrtf(warp_sum<KEY_DIM / 8>(squares) + L2_EPS));
      ((uint4*)shared.qk[token])[vector] = unit;
      if (token < chunk.count) to[token * QK_VECTORS] = unit;
    });
  }
  for (int item = threadIdx.x; item < SEGMENTS * V_VECTORS; item += THREADS) {
    const int column = key_head * GROUP * VALUE_DIM + item % V_VECTORS * 8, channel = 2 * KEY_DIM + column % VALUE_DIM;
    u16* const to = args.y + chunk.row(0) * Y_WIDTH + column;
    convolve_piece(args, chunk, column / VALUE_DIM, channel, item / V_VECTORS, [&](int token, const float2* values) {
      if (token < chunk.count) *(uint4*)(to + token * Y_WIDTH) = packed(values, 1);
    });
  }
}

INLINE void multiply_by_keys(Shared& shared) {
  const int warp = threadIdx.x / 32, part = warp / 2, first_row = warp % 2 * 16, lane = threadIdx.x % 32;
  const u32 rows = smem_address(shared.qk) + lane_offset(QK_ROW);
  float sums[4][4] = {};
  UNROLL for (int step = 0; step < KEY_DIM / 16; step++) {
    const uint4 own = ldmatrix_x4(rows + first_row * QK_ROW + part * KEY_DIM * 2 + step * 32);
    const u32 a[4] = {own.x, own.z, own.y, own.w};
    UNROLL for (int half = 0; half < 2; half++) {
      const uint4 keys = ldmatrix_x4(rows + half * 16 * QK_ROW + KEY_DIM * 2 + step * 32);
      mma(sums[2 * half], a, keys.x, keys.y);
      mma(sums[2 * half + 1], a, keys.z, keys.w);
    }
  }
  UNROLL for (int n = 0; n < 4; n++) {
    UNROLL for (int half = 0; half < 2; half++) {
      float* const row = shared.products[part][first_row + half * 8 + lane / 4];
      *(float2*)(row + n * 8 + lane % 4 * 2) = {sums[n][2 * half], sums[n][2 * half + 1]};
    }
  }
}

// Lane j takes column j of T and P, and token j's decays: from the chunk's start to it, and from it to the end.
INLINE void solve(const Args& args, const Chunk& chunk, int head, const Shared& shared) {
  const int lane = threadIdx.x % 32;
  const i64 row = chunk.row(min(lane, chunk.count - 1)), first = (i64)head * args.num_tokens + chunk.row(0);
  const float beta = sigmoid(load_gate(args, B, head, row));
  float exponent = Decay(args, head).log2_of(load_gate(args, A, head, row));
  UNROLL for (int distance = 1; distance < 32; distance *= 2) {
    const float earlier = __shfl_up_sync(~0u, exponent, distance);
    if (lane >= distance) exponent += earlier;
  }
  const float whole = __shfl_sync(~0u, exponent, chunk.count - 1);
  if (lane < chunk.count) args.decays[first + lane] = {fast_exp2(exponent), fast_exp2(whole - exponent), 0, 0};

  u16* const to = (u16*)args.mixing + first * 2 * CHUNK + lane;
  float column[CHUNK] = {};
  UNROLL for (int i = 0; i < CHUNK; i++) {
    float sums[2] = {};
    UNROLL for (int m = 0; m < i; m += 4) {
      const float4 keys = *(const float4*)&shared.products[K][i][m];
      sums[0] += keys.x * column[m];
      if (m + 1 < i) sums[1] += keys.y * column[m + 1];
      if (m + 2 < i) sums[0] += keys.z * column[m + 2];
      if (m + 3 < i) sums[1] += keys.w * column[m + 3];
    }
    column[i] = (lane == i) - __shfl_sync(~0u, beta, i) * (sums[0] + sums[1]);
    const float decay = fast_exp2(__shfl_sync(~0u, exponent, i) - exponent);
    const u32 both = lane > i ? 0 : pair_of(column[i] * decay * beta, shared.products[Q][i][lane] * decay);
    if (i < chunk.count) {
      to[i * 2 * CHUNK] = both;
      to[i * 2 * CHUNK + CHUNK] = both >> 16;
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 3) aoquant_delta_prepare(const __grid_constant__ Args args) {
  extern __shared__ uint4 smem[];
  Shared& shared = *(Shared*)smem;
  const int number = blockIdx.x / Config::NUM_KEY_HEADS, key_head = blockIdx.x % Config::NUM_KEY_HEADS;
  pdl_wait();
  const int index = find_run(args, [&](const Run& run) {
    return run.count > 1 && number >= run.first_chunk && (number - run.first_chunk) * CHUNK < run.count;
  });
  if (index < 0) return;
  const Run run = args.runs[index];
  const int start = (number - run.first_chunk) * CHUNK;
  const Chunk chunk = {run, start, min(CHUNK, (int)run.count - start)};
  convolve_tokens(args, chunk, key_head, shared);
  __syncthreads();
  multiply_by_keys(shared);
  __syncthreads();
  for (int member = threadIdx.x / 32; member < GROUP; member += NUM_WARPS) {
    solve(args, chunk, key_head * GROUP + member, shared);
  }
}
