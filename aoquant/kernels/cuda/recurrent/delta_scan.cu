// The chunked gated delta rule, second of three kernels: the state's way through a run, on tensor cores.
//
// The rows of a state do not depend on each other. A warp keeps 16 of them in its accumulators, and a block's warps
// share a cp.async pipeline of what delta_prepare.cu left. With tokens as columns, each product's result is the next
// one's A operand, and never leaves the registers:
//
//   recall    X = S K^T,  O = S Q^T
//   correct   U = (V - X * decay from the start) T^T
//   output    O = O * decay from the start + U P^T          ─▶ args.y, in place of V
//   update    S = S * the whole decay + (U * decay to the end) K
//
// Two blocks on one SM take nearly twice as long, so each has its own, and takes pieces of the runs in turn.
//
// Config: NUM_WARPS, NUM_STAGES.
#include "delta.cuh"

constexpr int NUM_WARPS = Config::NUM_WARPS, THREADS = NUM_WARPS * 32, NUM_STAGES = Config::NUM_STAGES;
constexpr int BLOCK_ROWS = NUM_WARPS * 16, HEAD_BLOCKS = VALUE_DIM / BLOCK_ROWS;
constexpr int V_VECTORS = BLOCK_ROWS / 8, V_ROW = (V_VECTORS + 1) * 16;
constexpr int MIXING_VECTORS = CHUNK / 4, MIXING_ROW = (MIXING_VECTORS + 1) * 16;  // T | P | the token's decays
static_assert(CHUNK == 32 && VALUE_DIM % BLOCK_ROWS == 0 && NUM_STAGES >= 2);

struct Stage {
  u8 qk[CHUNK][QK_ROW], v[CHUNK][V_ROW], mixing[CHUNK][MIXING_ROW];

  INLINE float2 decays(int token) const { return *(const float2*)(mixing[token] + MIXING_VECTORS * 16); }
};

struct Work {
  Run run;
  int head, first_row;  // of the state

  INLINE u16* y(const Args& args, int token) const {
    return args.y + (run.first + token) * Y_WIDTH + head * VALUE_DIM + first_row;
  }
};

// Rows from `count` on become zeros, and so change nothing.
template <int VECTORS, int ROW_BYTES, int STRIDE> INLINE void copy_rows(u8* to, const uint4* from, int count) {
  constexpr int ROWS = THREADS / VECTORS;
  static_assert(THREADS % VECTORS == 0);
  const int first = threadIdx.x / VECTORS, vector = threadIdx.x % VECTORS;
  const u32 place = smem_address(to) + first * ROW_BYTES + vector * 16;
  const uint4* const own = from + first * STRIDE + vector;
  UNROLL for (int row = 0; row < CHUNK; row += ROWS) {
    if (ROWS > CHUNK && first >= CHUNK) break;
    if (count >= CHUNK) cp_async(place + row * ROW_BYTES, own + row * STRIDE);
    else cp_async_zfill(place + row * ROW_BYTES, first + row < count ? own + row * STRIDE : from, first + row < count);
  }
}

INLINE void load_chunk(const Args& args, const Work& work, int start, Stage& stage) {
  const int count = (int)work.run.count - start;
  const i64 row = work.run.first + start, of_head = (i64)work.head * args.num_tokens + row;
  auto copy = [&](int rows) {
    const uint4* const qk = args.qk + ((i64)(work.head / GROUP) * args.num_tokens + row) * QK_VECTORS;
    copy_rows<QK_VECTORS, QK_ROW, QK_VECTORS>(stage.qk[0], qk, rows);
    copy_rows<V_VECTORS, V_ROW, Y_WIDTH / 8>(stage.v[0], (const uint4*)work.y(args, start), rows);
    const uint4* const mixing = args.mixing + of_head * MIXING_VECTORS;
    copy_rows<MIXING_VECTORS, MIXING_ROW, MIXING_VECTORS>(stage.mixing[0], mixing, rows);
    copy_rows<1, MIXING_ROW, 1>(stage.mixing[0] + MIXING_VECTORS * 16, (const uint4*)args.decays + of_head, rows);
  };
  if (count >= CHUNK) copy(CHUNK);
  else if (count > 0) copy(count);
  cp_async_commit();
}

using Tokens = float[CHUNK / 8][4];  // 16 rows by a chunk's tokens, as accumulators
using Operand = u32[CHUNK / 16][4];  // the same as A operands

INLINE void pack(u32* a, const float* left, const float* right) {
  a[0] = pair_of(left[0], left[1]);
  a[1] = pair_of(left[2], left[3]);
  a[2] = pair_of(right[0], right[1]);
  a[3] = pair_of(right[2], right[3]);
}
INLINE void pack(Operand& a, const Tokens& values) {
  UNROLL for (int half = 0; half < 2; half++) pack(a[half], values[2 * half], values[2 * half + 1]);
}

// Adds a times the transpose of the 16 x 16 tile at `address` to the sums of 16 tokens.
INLINE void multiply_tile(Tokens& sums, int half, const u32* a, u32 address) {
  const uint4 b = ldmatrix_x4(address);
  mma(sums[2 * half], a, b.x, b.y);
  mma(sums[2 * half + 1], a, b.z, b.w);
}

INLINE void recall(const StateRows& state, const Stage& stage, Tokens& recalled, Tokens& outputs) {
  const u32 rows = smem_address(stage.qk) + lane_offset(QK_ROW);
  UNROLL for (int step = 0; step < KEY_DIM / 16; step++) {
    u32 a[4];
    pack(a, state.tiles[2 * step], state.tiles[2 * step + 1]);
    UNROLL for (int half = 0; half < 2; half++) {
      multiply_tile(recalled, half, a, rows + half * 16 * QK_ROW + KEY_DIM * 2 + step * 32);
      multiply_tile(outputs, half, a, rows + half * 16 * QK_ROW + step * 32);
    }
  }
}

// Adds the product with the transpose of T (0) or P (1), which are lower triangular.
INLINE void mix(Tokens& sums, const Tokens& values, const Stage& stage, int matrix) {
  const u32 rows = smem_address(stage.mixing) + lane_offset(MIXING_ROW) + matrix * CHUNK * 2;
  Operand a;
  pack(a, values);
  multiply_tile(sums, 1, a[0], rows + 16 * MIXING_ROW);
  multiply_tile(sums, 0, a[0], rows);
  multiply_tile(sums, 1, a[1], rows + 16 * MIXING_ROW + 32);
}

INLINE void update(StateRows& state, const Stage& stage, const Tokens& corrections, float decay) {
  const u32 keys = smem_address(stage.qk) + lane_offset(QK_ROW) + KEY_DIM * 2;
  Operand a;
  pack(a, corrections);
  UNROLL for (int n = 0; n < STATE_TILES; n++) {
    UNROLL for (int i = 0; i < 4; i++) state.tiles[n][i] *= decay;
  }
  UNROLL for (int half = 0; half < 2; half++) {
    UNROLL for (int step = 0; step < KEY_DIM / 16; step++) {
      const uint4 b = ldmatrix_x4_trans(keys + half * 16 * QK_ROW + step * 32);
      mma(state.tiles[2 * step], a[half], b.x, b.z);
      mma(state.tiles[2 * step + 1], a[half], b.y, b.w);
    }
  }
}

// A token's 16 values are stored as the pairs 0 4 1 5 2 6 3 7, which delta_norm.cu puts in order.
INLINE void store_outputs(u16* y, const Tokens& outputs, int count) {
  const int lane = threadIdx.x % 32;
  const float scale = rsqrtf(KEY_DIM);
  uint2* const to = (uint2*)(y + lane / 4 * Y_WIDTH + threadIdx.x / 32 * 16) + lane % 4;
  UNROLL for (int n = 0; n < CHUNK / 8; n++) {
    const uint2 pairs = {movmatrix_trans(pair_of(outputs[n][0] * scale, outputs[n][1] * scale)),
                         movmatrix_trans(pair_of(outputs[n][2] * scale, outputs[n][3] * scale))};
    if (n * 8 + lane / 4 < count) to[n * 8 * Y_WIDTH / 4] = pairs;
  }
}

INLINE void advance(StateRows& state, const Stage& stage, u16* y, int count) {
  Tokens errors = {}, outputs = {}, corrections = {};
  recall(state, stage, errors, outputs);
  float2 decays[CHUNK / 8][2];
  UNROLL for (int half = 0; half < 2; half++) {
    const uint4 v = ldmatrix_x4_trans(smem_address(stage.v[half * 16]) + lane_offset(V_ROW) + threadIdx.x / 32 * 32);
    UNROLL for (int n = 2 * half; n < 2 * half + 2; n++) {
      UNROLL for (int i = 0; i < 2; i++) decays[n][i] = stage.decays(n * 8 + threadIdx.x % 4 * 2 + i);
      UNROLL for (int i = 0; i < 4; i++) {
        const u32 pair = word_of(v, n % 2 * 2 + i / 2);
        errors[n][i] = (i % 2 ? high(pair) : low(pair)) - errors[n][i] * decays[n][i % 2].x;
        outputs[n][i] *= decays[n][i % 2].x;
      }
    }
  }
  mix(corrections, errors, stage, 0);
  mix(outputs, corrections, stage, 1);
  UNROLL for (int n = 0; n < CHUNK / 8; n++) {
    UNROLL for (int i = 0; i < 4; i++) corrections[n][i] *= decays[n][i % 2].y;
  }
  update(state, stage, corrections, stage.decays(count - 1).x);
  store_outputs(y, outputs, count);
}

// Not in delta_prepare.cu, where the block of a run's first chunk may still be reading the history.
INLINE void store_history(const Args& args, const Work& work, const HeadState* read, HeadState* write) {
  for (int pair = threadIdx.x; pair < CONV_CHANNELS / 2; pair += THREADS) {
    const Channel channel(args, work.head, 2 * pair);
    const i64 end = work.run.first + work.run.count;
    const u32 oldest = work.run.count > 2 ? channel.load<u32>(end - 3) : load_history(read, pair).z;
    write->history[pair] = {oldest, channel.load<u32>(end - 2), channel.load<u32>(end - 1), 0};
  }
}

INLINE void scan(const Args& args, const Work& work, Stage* stages) {
  const int count = work.run.count, band = work.first_row / 16 + threadIdx.x / 32;
  for (int stage = 0; stage < NUM_STAGES - 1; stage++) load_chunk(args, work, stage * CHUNK, stages[stage]);
  const HeadState* const read = head_state(args, work.run.read, work.head);
  HeadState* const write = head_state(args, work.run.write, work.head);
  StateRows state(read, band);
  for (int i = 0, pending = load_num_pending(read, band); i < pending; i++) {
    state.apply(read->pending[i].own_rows(band), read->pending[i].key);
  }
  if (work.first_row == 0) store_history(args, work, read, write);
  for (int start = 0, stage = 0, spare = NUM_STAGES - 1; start < count; start += CHUNK) {
    cp_async_wait<NUM_STAGES - 2>();
    __syncthreads();
    load_chunk(args, work, start + (NUM_STAGES - 1) * CHUNK, stages[spare]);
    advance(state, stages[stage], work.y(args, start), min(CHUNK, count - start));
    spare = stage;
    stage = stage + 1 == NUM_STAGES ? 0 : stage + 1;
  }
  state.store(write, band);
  store_num_pending(write, band, 0);
}

extern "C" __global__ void __launch_bounds__(THREADS) aoquant_delta_scan(const __grid_constant__ Args args) {
  extern __shared__ uint4 smem[];
  constexpr int RUN_PIECES = NUM_HEADS * HEAD_BLOCKS;
  pdl_launch_dependents();
  pdl_wait();
  for (int piece = blockIdx.x; piece < args.num_runs * RUN_PIECES; piece += gridDim.x) {
    const Run run = args.runs[piece / RUN_PIECES];
    if (run.count < 2) break;
    scan(args, {run, piece / HEAD_BLOCKS % NUM_HEADS, piece % HEAD_BLOCKS * BLOCK_ROWS}, (Stage*)smem);
    __syncthreads();
  }
}
