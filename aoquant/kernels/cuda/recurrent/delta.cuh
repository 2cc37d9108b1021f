// What the kernels of the gated delta rule share: the layout of a slot, the convolution and the gates.
//
//   q, k, v = silu(conv(q, k, v))     q and k are L2-normed, and shared by a GROUP of value heads
//   S = decay * S;   S += beta * (v - S k) k^T;   y = norm(S q / sqrt(KEY_DIM)) * silu(z)
//
// A layer's part of a slot is a `HeadState` for each value head. Each has its own copy of the history of q and k, so
// that no block reads what another one overwrites.
//
// Config: NUM_KEY_HEADS, GROUP, KEY_DIM, VALUE_DIM.  EPS: of the gated norm.
// FLOAT_A_LOG, FLOAT_DT_BIAS, FLOAT_NORM: those weights are float32, and not of the model's dtype.
#pragma once
#include "rms.cuh"

constexpr int KEY_DIM = Config::KEY_DIM, VALUE_DIM = Config::VALUE_DIM, GROUP = Config::GROUP;
constexpr int NUM_HEADS = Config::NUM_KEY_HEADS * GROUP, Y_WIDTH = NUM_HEADS * VALUE_DIM;
constexpr int CONV_CHANNELS = 2 * KEY_DIM + VALUE_DIM;  // of one value head: q | k | v
constexpr int CHUNK = Config::CHUNK, HISTORY = 3;
constexpr float L2_EPS = 1e-6f, LOG2_E = 1.44269504f;
static_assert(KEY_DIM == 32 || KEY_DIM == 64 || KEY_DIM == 128, "a head is summed by shuffles");
static_assert(VALUE_DIM == 32 || VALUE_DIM == 64 || VALUE_DIM == 128, "a head is summed by shuffles");

enum Part { Q, K, V, Z, B, A };  // the order of args.inputs

// ---- the state ----

// S is [VALUE_DIM, KEY_DIM], in the order of the tensor cores' accumulators. A warp holds a band of 16 rows: in tile n,
// lane 4g + t has columns 8n + 2t and the next, of row g and then of row g + 8.
//
// The last tokens' updates, S = decay * S + deltas key^T, may be pending. Whoever loads the tiles applies them. So a
// sequence that stays in its slot writes its tiles only once in MAX_PENDING steps, and before its inputs come.
constexpr int STATE_TILES = KEY_DIM / 8, BANDS = VALUE_DIM / 16, MAX_PENDING = Config::MAX_PENDING;
struct Update {
  float4 rows[BANDS][8];  // the deltas of rows g and g + 8, the decay, and a spare word
  float2 key[KEY_DIM / 2];

  INLINE float4 own_rows(int band) const { return rows[band][threadIdx.x % 32 / 4]; }
};
struct HeadState {
  float4 tiles[BANDS][STATE_TILES][32];
  uint4 history[CONV_CHANNELS / 2];  // a pair of channels' last three inputs, oldest first, and a spare word
  Update pending[MAX_PENDING];
  int num_pending[BANDS * 8];  // a copy for each band, in a sector of its own
};

INLINE HeadState* head_state(const Args& args, u8* slot, int head) {
  return slot ? (HeadState*)(slot + args.layer_offset) + head : nullptr;
}
INLINE uint4 load_history(const HeadState* from, int pair) { return from ? __ldcg(from->history + pair) : uint4{}; }

INLINE int load_num_pending(const HeadState* from, int band) { return from ? __ldcg(from->num_pending + band * 8) : 0; }
INLINE void store_num_pending(HeadState* to, int band, int count) {
  if (threadIdx.x % 32 < 8) __stcg(to->num_pending + band * 8 + threadIdx.x % 32, count);
}

struct StateRows {
  float tiles[STATE_TILES][4] = {};

  INLINE StateRows(const HeadState* from, int band) {
    if (!from) return;
    const float4* const first = from->tiles[band][0] + threadIdx.x % 32;
    UNROLL for (int n = 0; n < STATE_TILES; n++) {
      const float4 own = __ldcg(first + n * 32);
      tiles[n][0] = own.x;
      tiles[n][1] = own.y;
      tiles[n][2] = own.z;
      tiles[n][3] = own.w;
    }
  }
  INLINE void apply(float4 update, const float2* key) {
    UNROLL for (int n = 0; n < STATE_TILES; n++) {
      const float2 k = key[4 * n + threadIdx.x % 4];
      UNROLL for (int i = 0; i < 4; i++) {
        tiles[n][i] = update.z * tiles[n][i] + (i / 2 ? update.y : update.x) * (i % 2 ? k.y : k.x);
      }
    }
  }
  INLINE void store(HeadState* to, int band) const {
    float4* const first = to->tiles[band][0] + threadIdx.x % 32;
    UNROLL for (int n = 0; n < STATE_TILES; n++) {
      __stcg(first + n * 32, float4{tiles[n][0], tiles[n][1], tiles[n][2], tiles[n][3]});
    }
  }
};

// ---- inputs ----

// One of a value head's channels, which are q | k | v | z.
struct Channel {
  const u16* input;
  int stride, in_conv;

  INLINE Channel(const Args& args, int head, int channel) {
    const bool shared = channel < 2 * KEY_DIM;
    const int later = channel - 2 * KEY_DIM, key_head = head / GROUP;
    const int part = shared ? channel / KEY_DIM : V + later / VALUE_DIM;
    const int offset = shared ? channel % KEY_DIM : head % GROUP * VALUE_DIM + later % VALUE_DIM;
    input = args.inputs[part] + key_head * args.head_strides[part] + offset;
    stride = args.row_strides[part];
    in_conv = min(part, (int)V) * Config::NUM_KEY_HEADS * KEY_DIM + offset;
    in_conv += key_head * (shared ? KEY_DIM : GROUP * VALUE_DIM);
  }
  template <typename T> INLINE T load(i64 row) const { return __ldcg((const T*)(input + row * stride)); }
  INLINE uint4 taps(const Args& args, int pair = 0) const { return args.conv[in_conv / 2 + pair]; }
};

// SiLU of the convolution of a pair of channels, whose inputs are given from the oldest on.
INLINE float2 convolve(const uint4& taps, u32 x0, u32 x1, u32 x2, u32 x3) {
  const float first = low(taps.x) * low(x0) + high(taps.x) * low(x1) + low(taps.y) * low(x2) + high(taps.y) * low(x3);
  const float second =
      low(taps.z) * high(x0) + high(taps.z) * high(x1) + low(taps.w) * high(x2) + high(taps.w) * high(x3);
  return {silu(first), silu(second)};
}

template <bool IS_FLOAT> INLINE float weight_at(const void* weights, int index) {
  return IS_FLOAT ? ((const float*)weights)[index] : low(((const u16*)weights)[index]);
}

// ---- gates ----

INLINE float load_gate(const Args& args, Part part, int head, i64 row) {
  const u16* const group = args.inputs[part] + head / GROUP * args.head_strides[part];
  return low(__ldcg(group + row * args.row_strides[part] + head % GROUP));
}
INLINE float sigmoid(float x) { return __fdividef(1, 1 + __expf(fminf(-x, 80.f))); }

struct Decay {
  float rate, bias;

  INLINE Decay(const Args& args, int head) {
    rate = -LOG2_E * expf(weight_at<Config::FLOAT_A_LOG>(args.a_log, head));
    bias = weight_at<Config::FLOAT_DT_BIAS>(args.dt_bias, head);
  }
  // The floor forgets as well as any lower value, and keeps the differences of a chunk's running sums exact enough.
  INLINE float log2_of(float a) const {
    const float x = a + bias, softplus = fmaxf(x, 0) + log1pf(__expf(-fabsf(x))), exponent = rate * softplus;
    return exponent < -40 ? -40 : exponent;
  }
};

// ---- steps with prompts ----

// The index of the run that `matches`, or -1. All lanes of a warp call it.
template <typename Test> INLINE int find_run(const Args& args, Test matches) {
  u32 found = 0;
  for (int index = threadIdx.x % 32; index < args.num_runs; index += 32) {
    if (matches(args.runs[index])) found = index + 1;
  }
  return (int)__reduce_max_sync(~0u, found) - 1;
}

// A lane's row for ldmatrix in a 16 x 16 tile, whose quarters then arrive row by row.
INLINE u32 lane_offset(int row_bytes) {
  const int lane = threadIdx.x % 32;
  return (lane % 8 + lane / 16 * 8) * row_bytes + lane / 8 % 2 * 16;
}
constexpr int QK_VECTORS = KEY_DIM / 4, QK_ROW = (QK_VECTORS + 1) * 16;  // q | k, padded against bank conflicts
