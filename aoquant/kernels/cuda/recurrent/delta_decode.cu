// The gated delta rule token by token. A block takes one value head of one run, and keeps its state in registers.
//
//   load the state, apply its pending updates, and store it unless the first token's slot can take one more
//   ── pdl_wait ──
//   project_gates     b and a, as dot products with the residual stream
//   stage_inputs      a thread for each pair of channels: the convolution and SiLU ─▶ shared memory
//   ── barrier ──
//   advance           for each token: S k and S q give its update, which its slot keeps pending, and its output
//   ── barrier ──
//   store_outputs     the gated norm
//
// The table is read, and the slots are read and written, before pdl_wait. So a launch without PDL, such as a step's
// embedding or the copy of its inputs, must lie between this kernel and whatever else uses them.
//
// Config: MAX_TOKENS: of a run.  MIXED: a step with prompts, of which this kernel takes the runs of one token.
// HIDDEN_SIZE: if not 0, inputs B and A are the gates' weights, which apply to the RMSNorm of args.residual that
// args.input_norm, INPUT_EPS and PLUS_ONE describe.
#include "delta.cuh"

constexpr int NUM_WARPS = VALUE_DIM / 16, THREADS = NUM_WARPS * 32, MAX_TOKENS = Config::MAX_TOKENS;
constexpr int PAIRS = KEY_DIM + VALUE_DIM, THREAD_PAIRS = (PAIRS + THREADS - 1) / THREADS;
constexpr bool PROJECTS = Config::HIDDEN_SIZE > 0;
constexpr int ROW_VECTORS = Config::HIDDEN_SIZE / 8;
constexpr int THREAD_VECTORS = PROJECTS ? (ROW_VECTORS + THREADS - 1) / THREADS : 1;
constexpr int BLOCKS_PER_SM = MAX_TOKENS == 1 || Config::HALF_SM ? 2 : 1;
constexpr int ROWS_AT_ONCE = MAX_TOKENS == 1 ? 1 : THREAD_VECTORS * BLOCKS_PER_SM <= 3 ? 4 : 2;  // as registers allow
static_assert(Config::HIDDEN_SIZE % 8 == 0 && MAX_TOKENS % ROWS_AT_ONCE == 0);

struct Staged {
  float2 pairs[PAIRS];      // q | k | v | silu(z)
  float4 gates[NUM_WARPS];  // parts of b, a and the residual's squares; or b and a, if they are given
  float2 outputs[VALUE_DIM / 2];
  float output_squares[NUM_WARPS];
  HeadState* write;
  int place;  // of its update among that slot's pending ones
};

struct Work { int head, first, count; };

// What a thread needs of its pairs of channels before their inputs exist.
struct Convolutions {
  uint4 taps[THREAD_PAIRS], history[THREAD_PAIRS];
  const u32* inputs[THREAD_PAIRS];  // of the first token
  int strides[THREAD_PAIRS];

  INLINE Convolutions(const Args& args, const Work& work, const HeadState* read) {
    UNROLL for (int i = 0; i < THREAD_PAIRS; i++) {
      const int pair = min(i * THREADS + (int)threadIdx.x, PAIRS - 1);
      const bool is_z = pair >= CONV_CHANNELS / 2;
      const Channel channel(args, work.head, 2 * pair);
      taps[i] = is_z ? uint4{} : channel.taps(args);
      history[i] = load_history(is_z ? nullptr : read, pair);
      inputs[i] = pinned((const u32*)(channel.input + (i64)work.first * channel.stride));
      strides[i] = channel.stride / 2;
    }
  }
};

struct Inputs {
  u32 pairs[THREAD_PAIRS][MAX_TOKENS];

  INLINE Inputs(const Convolutions& own, int count) {
    UNROLL for (int i = 0; i < THREAD_PAIRS; i++) {
      UNROLL for (int token = 0; token < MAX_TOKENS; token++) {
        pairs[i][token] = token < count ? __ldcg(own.inputs[i] + token * own.strides[i]) : 0;
      }
    }
  }
};

INLINE void stage_inputs(const Work& work, const Convolutions& convolutions, const Inputs& inputs, Staged* staged) {
  UNROLL for (int i = 0; i < THREAD_PAIRS; i++) {
    const int pair = i * THREADS + threadIdx.x;
    uint4 history = convolutions.history[i];
    UNROLL for (int token = 0; token < MAX_TOKENS; token++) {
      if (token >= work.count) break;
      const u32 x = inputs.pairs[i][token];
      if (pair < CONV_CHANNELS / 2) {
        const float2 value = convolve(convolutions.taps[i], history.x, history.y, history.z, x);
        staged[token].pairs[pair] = value;
        history = {history.y, history.z, x, 0};
        HeadState* const write = staged[token].write;
        if (write) __stcg(write->history + pair, history);
        if (write && pair / (KEY_DIM / 2) == K) {
          __stcg(write->pending[staged[token].place].key + pair % (KEY_DIM / 2), value);
        }
      } else if (pair < PAIRS) {
        staged[token].pairs[pair] = {silu(low(x)), silu(high(x))};
      }
    }
  }
}

INLINE void copy_pending(const HeadState& from, Update* to) {
  constexpr int VECTORS = sizeof(from.pending) / 16;
  UNROLL for (int first = 0; first < VECTORS; first += THREADS) {
    const int vector = first + threadIdx.x;
    if (vector < VECTORS) cp_async(smem_address(to) + 16 * vector, (const uint4*)from.pending + vector);
  }
}

// With cp.async, which needs no registers, so that all loads before pdl_wait are in flight at once.
INLINE void copy_gate_weights(const Args& args, int head, float4* folded) {
  auto row_of = [&](Part part) {
    return (const uint4*)(args.inputs[part] + head / GROUP * args.head_strides[part]) + head % GROUP * ROW_VECTORS;
  };
  const uint4* const rows[3] = {args.input_norm, row_of(B), row_of(A)};
  UNROLL for (int i = 0; i < THREAD_VECTORS; i++) {
    const int vector = i * THREADS + threadIdx.x;
    if (vector >= ROW_VECTORS) break;
    UNROLL for (int row = 0; row < 3; row++) {
      cp_async(smem_address(folded + row * ROW_VECTORS + vector), rows[row] + vector);
    }
  }
}

// Replaces those by the products of the norm's weight with b's and a's. A thread touches only its own vectors.
INLINE void fold_gate_weights(float4* folded) {
  UNROLL for (int i = 0; i < THREAD_VECTORS; i++) {
    const int vector = i * THREADS + threadIdx.x;
    if (vector >= ROW_VECTORS) break;
    auto copied = [&](int row) {
      const float4 v = folded[row * ROW_VECTORS + vector];
      return uint4{__float_as_uint(v.x), __float_as_uint(v.y), __float_as_uint(v.z), __float_as_uint(v.w)};
    };
    const uint4 norm = copied(0), b = copied(1), a = copied(2);
    UNROLL for (int w = 0; w < 4; w++) {
      const float even = low(word_of(norm, w)) + Config::PLUS_ONE, odd = high(word_of(norm, w)) + Config::PLUS_ONE;
      const u32 of_b = word_of(b, w), of_a = word_of(a, w);
      folded[w * ROW_VECTORS + vector] = {even * low(of_b), odd * high(of_b), even * low(of_a), odd * high(of_a)};
    }
  }
}

INLINE void project_gates(const uint4* residual, int count, const float4* folded, Staged* staged) {
  for (int first = 0; first < count; first += ROWS_AT_ONCE) {
    uint4 x[ROWS_AT_ONCE][THREAD_VECTORS];
    UNROLL for (int r = 0; r < ROWS_AT_ONCE; r++) {
      const uint4* const row = residual + min(first + r, count - 1) * ROW_VECTORS;
      UNROLL for (int i = 0; i < THREAD_VECTORS; i++) {
        const int vector = i * THREADS + threadIdx.x;
        x[r][i] = vector < ROW_VECTORS ? __ldcg(row + vector) : uint4{};
      }
    }
    float4 sums[ROWS_AT_ONCE] = {};
    UNROLL for (int i = 0; i < THREAD_VECTORS; i++) {
      const int vector = i * THREADS + threadIdx.x;
      UNROLL for (int w = 0; w < 4; w++) {
        const float4 weights = vector < ROW_VECTORS ? folded[w * ROW_VECTORS + vector] : float4{};
        UNROLL for (int r = 0; r < ROWS_AT_ONCE; r++) {
          const u32 pair = word_of(x[r][i], w);
          sums[r].x += low(pair) * weights.x + high(pair) * weights.y;
          sums[r].y += low(pair) * weights.z + high(pair) * weights.w;
          sums[r].z += dot(pair, pair);
        }
      }
    }
    UNROLL for (int r = 0; r < ROWS_AT_ONCE; r++) {
      const float4 total = {warp_sum(sums[r].x), warp_sum(sums[r].y), warp_sum(sums[r].z), 0};
      if (threadIdx.x % 32 == 0) staged[first + r].gates[threadIdx.x / 32] = total;
    }
  }
}

INLINE void copy_gates(const Args& args, const Work& work, Staged* staged) {
  if (threadIdx.x >= work.count) return;
  const int row = work.first + threadIdx.x;
  staged[threadIdx.x].gates[0] = {load_gate(args, B, work.head, row), load_gate(args, A, work.head, row), 0, 0};
}

INLINE float2 gates_of(const Staged& token) {  // b and a
  float4 total = token.gates[0];
  UNROLL for (int warp = 1; warp < (PROJECTS ? NUM_WARPS : 1); warp++) {
    const float4 part = token.gates[warp];
    total = {total.x + part.x, total.y + part.y, total.z + part.z, 0};
  }
  const float scale = !PROJECTS ? 1 : rms_scale(total.z, Config::HIDDEN_SIZE, Config::INPUT_EPS);
  return {total.x * scale, total.y * scale};
}

// What q and k are multiplied by to norm them, and their dot product before that.
struct Geometry {
  float q_scale, k_scale, overlap;

  INLINE Geometry(const Staged& token) {
    float qq = 0, kk = 0, qk = 0;
    UNROLL for (int i = 0; i < KEY_DIM; i += 32) {
      const float* const q = (const float*)token.pairs + i + threadIdx.x % 32;
      qq += q[0] * q[0];
      kk += q[KEY_DIM] * q[KEY_DIM];
      qk += q[0] * q[KEY_DIM];
    }
    q_scale = rsqrtf((warp_sum(qq) + L2_EPS) * KEY_DIM);
    k_scale = rsqrtf(warp_sum(kk) + L2_EPS);
    overlap = warp_sum(qk);
  }
};

// The products of the lane's two rows of the state with q or k, as they are before their norm.
INLINE float2 multiply(const StateRows& state, const Staged& token, Part part) {
  float sums[4] = {};
  UNROLL for (int n = 0; n < STATE_TILES; n++) {
    const float2 x = token.pairs[part * KEY_DIM / 2 + 4 * n + threadIdx.x % 4];
    UNROLL for (int i = 0; i < 4; i++) sums[i] += state.tiles[n][i] * (i % 2 ? x.y : x.x);
  }
  return {warp_sum<4>(sums[0] + sums[1]), warp_sum<4>(sums[2] + sums[3])};
}

// Gives the token's update, which it does not apply.
INLINE float4 advance(const StateRows& state, const Decay& decay_of, Staged& token) {
  const int warp = threadIdx.x / 32, row = warp * 16 + threadIdx.x % 32 / 4;
  const Geometry geometry(token);
  const float2 gates = gates_of(token), recalled = multiply(state, token, K), read = multiply(state, token, Q);
  const float decay = fast_exp2(decay_of.log2_of(gates.y)), step = sigmoid(gates.x) * geometry.k_scale;
  const float* const v = (const float*)(token.pairs + KEY_DIM);
  const float4 update = {(v[row] - decay * geometry.k_scale * recalled.x) * step,
                         (v[row + 8] - decay * geometry.k_scale * recalled.y) * step, decay, 0};
  const float2 output = {(decay * read.x + update.x * geometry.overlap) * geometry.q_scale,
                         (decay * read.y + update.y * geometry.overlap) * geometry.q_scale};
  if (token.write) {
    if (threadIdx.x % 4 == 0) __stcg(&token.write->pending[token.place].rows[warp][threadIdx.x % 32 / 4], update);
    store_num_pending(token.write, warp, token.place + 1);
  }
  const float squares = warp_sum<32, 4>(output.x * output.x + output.y * output.y);
  if (threadIdx.x % 4 < 2) ((float*)token.outputs)[row + threadIdx.x % 2 * 8] = threadIdx.x % 2 ? output.y : output.x;
  if (threadIdx.x % 32 == 0) token.output_squares[warp] = squares;
  return update;
}

INLINE u32* output_pairs(const Args& args, int head, i64 row) {
  return (u32*)(args.y + row * Y_WIDTH + head * VALUE_DIM);
}

INLINE void store_outputs(const Args& args, const Work& work, float2 weights, const Staged* staged) {
  const int pair = threadIdx.x % (VALUE_DIM / 2);
  for (int token = threadIdx.x / (VALUE_DIM / 2); token < work.count; token += THREADS / (VALUE_DIM / 2)) {
    float squares = 0;
    UNROLL for (int warp = 0; warp < NUM_WARPS; warp++) squares += staged[token].output_squares[warp];
    const float scale = rms_scale(squares, VALUE_DIM);
    const float2 output = staged[token].outputs[pair], gate = staged[token].pairs[CONV_CHANNELS / 2 + pair];
    output_pairs(args, work.head, work.first + token)[pair] =
        pair_of(output.x * scale * weights.x * gate.x, output.y * scale * weights.y * gate.y);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
aoquant_delta_decode(const __grid_constant__ Args args) {
  extern __shared__ float4 folded[];
  __shared__ Staged staged[MAX_TOKENS];
  __shared__ Update pending[MAX_PENDING];
  pdl_launch_dependents();
  const int index = blockIdx.x / NUM_HEADS, head = blockIdx.x % NUM_HEADS;
  if (index >= args.num_runs) return hold_half_sm();
  const Run run = args.runs[index];
  if (Config::MIXED ? run.count != 1 : run.count < 0) {
    if (blockIdx.x == 0) pdl_wait();  // or the next kernel, by waiting for this one, would wait for nothing
    return hold_half_sm();
  }
  if (run.count == 0) {
    pdl_wait();
    if (threadIdx.x < VALUE_DIM / 2) output_pairs(args, head, index)[threadIdx.x] = 0;
    return;
  }
  const Work work = {head, (int)run.first, MAX_TOKENS == 1 ? 1 : (int)run.count};
  const HeadState* const read = head_state(args, run.read, head);
  const int thread = threadIdx.x, warp = thread / 32, pair = thread % (VALUE_DIM / 2);
  if (PROJECTS) copy_gate_weights(args, head, folded);
  if (read) copy_pending(*read, pending);
  cp_async_commit();
  u8* const slot = thread < work.count ? args.runs[index + thread].write : nullptr;
  const Decay decay(args, head);
  const Convolutions convolutions(args, work, read);
  const float2 norm_weights = {weight_at<Config::FLOAT_NORM>(args.norm, 2 * pair),
                               weight_at<Config::FLOAT_NORM>(args.norm, 2 * pair + 1)};
  const int num_pending = load_num_pending(read, warp);
  StateRows state(read, warp);
  cp_async_wait<0>();
  if (PROJECTS) fold_gate_weights(folded);
  if (thread < work.count) {
    staged[thread].write = head_state(args, slot, head);
    staged[thread].place = thread == 0 && slot == run.read ? num_pending % MAX_PENDING : 0;
  }
  __syncthreads();
  for (int i = 0; i < num_pending; i++) state.apply(pending[i].own_rows(warp), pending[i].key);
  if (staged[0].write && staged[0].place == 0) state.store(staged[0].write, warp);
  const uint4* const residual = pinned(args.residual + (i64)work.first * ROW_VECTORS);

  pdl_wait();
  const Inputs inputs(convolutions, work.count);
  if (PROJECTS) project_gates(residual, work.count, folded, staged);
  else copy_gates(args, work, staged);
  stage_inputs(work, convolutions, inputs, staged);
  __syncthreads();
  for (int token = 0;;) {
    const float4 update = advance(state, decay, staged[token]);
    if (++token == work.count) break;
    state.apply(update, staged[token - 1].pairs + KEY_DIM / 2);
    if (staged[token].write) state.store(staged[token].write, warp);
  }
  __syncthreads();
  store_outputs(args, work, norm_weights, staged);
}
