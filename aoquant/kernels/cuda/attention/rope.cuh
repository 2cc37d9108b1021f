// One head of a new token on its way from the projections to attention: its norm, RoPE, and the KV cache write.
//
// A warp holds the head, and a lane holds quads: two words, whose four values RoPE mixes only with each other.
//
//   | first words of the quads that turn | their second words | both words of each other quad |
//   0                               ROPE_DIM / 2          ROPE_DIM                        HEAD_DIM
//
// With INTERLEAVED, all quads are of the last kind, and each word turns by itself.
#pragma once
#include "fp8_cache.cuh"
#include "heads.cuh"
#include "rms.cuh"

constexpr int ROPE_DIM = Config::ROPE_DIM, QUADS = (PADDED_DIM + 127) / 128;
static_assert(ROPE_DIM % 4 == 0 && ROPE_DIM <= HEAD_DIM);

INLINE int quad_of(int i) { return i * 32 + threadIdx.x % 32; }
INLINE bool turns(int i) { return i * 128 < ROPE_DIM && quad_of(i) < ROPE_DIM / 4; }
INLINE bool is_inside(int i, int dim = HEAD_DIM) { return quad_of(i) < dim / 4; }
INLINE int word_at(int i, int second) {
  return !Config::INTERLEAVED && turns(i) ? quad_of(i) + second * (ROPE_DIM / 4) : 2 * quad_of(i) + second;
}

struct Rope {
  uint2 cos_sin[QUADS];

  INLINE void load(const Token& token) {
    UNROLL for (int i = 0; i < QUADS; i++) cos_sin[i] = turns(i) ? ((const uint2*)token.cos_sin)[quad_of(i)] : uint2{};
  }

  INLINE void apply(u32 (&words)[2], int i, float scale) const {
    float a = low(words[0]), b = high(words[0]), c = low(words[1]), d = high(words[1]);
    auto turn = [](float& x, float& y, u32 by) {
      const float turned = x * low(by) - y * high(by);
      y = y * low(by) + x * high(by);
      x = turned;
    };
    if (turns(i)) {
      turn(a, Config::INTERLEAVED ? b : c, cos_sin[i].x);
      turn(Config::INTERLEAVED ? c : b, d, cos_sin[i].y);
    }
    words[0] = pair_of(a * scale, b * scale);
    words[1] = pair_of(c * scale, d * scale);
  }
};

template <int KIND> struct Head {
  // Each of these settings has a bit for each kind. A WIDE norm is of all the token's heads at once.
  static constexpr bool NORMED = Config::NORMED >> KIND & 1, WEIGHTED = Config::WEIGHTED >> KIND & 1;
  static constexpr bool PLUS_ONE = Config::PLUS_ONE >> KIND & 1, WIDE = Config::WIDE >> KIND & 1;
  static constexpr float EPS = KIND == QUERY ? Config::Q_EPS : KIND == KEY ? Config::K_EPS : Config::V_EPS;
  static constexpr int NORM_WIDTH = HEAD_DIM * (!WIDE ? 1 : KIND == QUERY ? NUM_HEADS : NUM_KV_HEADS);
  static_assert(!(WIDE && KIND == QUERY && Config::GATED), "a wide norm would take in the gates");
  u32 words[QUADS][2], weights[QUADS][2];

  // This alone may come before pdl_wait.
  INLINE void load_weights(const Args& args, int head) {
    const u32* const from = (const u32*)(args.norms[KIND] + (WIDE ? head * HEAD_DIM : 0));
    UNROLL for (int i = 0; i < 2 * QUADS; i++) {
      weights[i / 2][i % 2] = WEIGHTED && is_inside(i / 2) ? from[word_at(i / 2, i % 2)] : 0;
    }
  }

  INLINE void load(const Args& args, i64 row, int head) {
    const u16* const own = args.qkv[KIND] + row * args.strides[KIND] + head * HEAD_DIM;
    const u32* const from = (const u32*)(KIND == QUERY ? query_of(args, row, head) : own);
    UNROLL for (int i = 0; i < 2 * QUADS; i++) {
      words[i / 2][i % 2] = is_inside(i / 2) ? __ldcg(from + word_at(i / 2, i % 2)) : 0;
    }
  }

  // What a wide norm multiplies all heads of the row by.
  static INLINE float wide_scale(const Args& args, i64 row) {
    if (!WIDE) return 0;
    const uint4* const from = (const uint4*)(args.qkv[KIND] + row * args.strides[KIND]);
    float squares = 0;
    _Pragma("unroll 8") for (int at = threadIdx.x % 32; at < NORM_WIDTH / 8; at += 32) {
      const uint4 vector = __ldcg(from + at);
      squares += dot(vector, vector);
    }
    return rms_scale(warp_sum(squares), NORM_WIDTH, EPS);
  }

  INLINE void normalize(float wide_scale) {
    if (!NORMED) return;
    float squares = 0;
    UNROLL for (int i = 0; i < 2 * QUADS; i++) squares += dot(words[i / 2][i % 2], words[i / 2][i % 2]);
    const float scale = WIDE ? wide_scale : rms_scale(warp_sum(squares), NORM_WIDTH, EPS);
    UNROLL for (int i = 0; i < 2 * QUADS; i++) {
      words[i / 2][i % 2] = normed(words[i / 2][i % 2], scale, weights[i / 2][i % 2], PLUS_ONE || !WEIGHTED);
    }
  }

  INLINE void turn(const Rope& rope, float scale = 1) {
    UNROLL for (int i = 0; i < QUADS; i++) rope.apply(words[i], i, scale);
  }

  // Zeros follow the head, up to `dim`.
  INLINE void store(void* to, int dim = HEAD_DIM) const {
    UNROLL for (int i = 0; i < 2 * QUADS; i++) {
      if (is_inside(i / 2, dim)) ((u32*)to)[word_at(i / 2, i % 2)] = words[i / 2][i % 2];
    }
  }

  static INLINE u8* place(const Args& args, const Token& token, int kv_head) {
    return (u8*)token.slot + keys_offset(args, kv_head) + (KIND - KEY) * TO_VALUES;
  }
  static INLINE float* scale_place(const Args& args, const Token& token, int kv_head) {
    const int slot = max((int)token.position, 0) % PAGE_SIZE;
    return (float*)((u8*)token.slot + keys_offset(args, kv_head) - slot * SLOT_BYTES + TO_SCALES) +
           scale_index(KIND, slot);
  }

  // Rounds the head to the cache's format, and writes it there if that is `wanted`.
  INLINE void cache(const Args& args, const Token& token, int kv_head, bool wanted) {
    if (!FP8) {
      if (wanted) store(place(args, token, kv_head));
      return;
    }
    u32 largest = 0;
    UNROLL for (int i = 0; i < 2 * QUADS; i++) largest = __vmaxu2(largest, words[i / 2][i % 2] & ~SIGNS);
    largest = __reduce_max_sync(~0u, max(largest & 0xffff, largest >> 16));
    const float scale = e4m3_scale(__float_as_uint(low(largest)));
    if (wanted && threadIdx.x % 32 == 0) *scale_place(args, token, kv_head) = scale;
    UNROLL for (int i = 0; i < 2 * QUADS; i++) {
      u32& word = words[i / 2][i % 2];
      const u32 codes = e4m3_code(low(word) / scale) | e4m3_code(high(word) / scale) << 8;
      if (wanted && is_inside(i / 2)) ((u16*)place(args, token, kv_head))[word_at(i / 2, i % 2)] = codes;
      word = e4m3_dequantized<0>(codes, scale);
    }
  }

  // The head as an earlier layer cached it.
  INLINE void load_cached(const Args& args, const Token& token, int kv_head) {
    using Word = Select<FP8, u16, u32>::type;
    const Word* const from = (const Word*)place(args, token, kv_head);
    const float scale = FP8 ? __ldcg(scale_place(args, token, kv_head)) : 1;
    UNROLL for (int i = 0; i < 2 * QUADS; i++) {
      const u32 word = is_inside(i / 2) ? __ldcg(from + word_at(i / 2, i % 2)) : 0;
      words[i / 2][i % 2] = FP8 ? e4m3_dequantized<0>(word, scale) : word;
    }
  }
};
