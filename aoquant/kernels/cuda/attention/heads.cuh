// What decode_attention.cu and rope.cu share: their argument, and making one head's query, key or value ready for attention.
//
// HEAD_DIM: of a head, a multiple of 8 up to 128.  NUM_HEADS, NUM_KV_HEADS: their numbers.  QK_NORM: queries and keys have norms.
#pragma once
#include "rms.cuh"

constexpr int HEAD_DIM = Config::HEAD_DIM, NUM_HEADS = Config::NUM_HEADS, NUM_KV_HEADS = Config::NUM_KV_HEADS;
enum { QUERY, KEY, VALUE };

INLINE u16* cached(const Args& args, int row, int kind, int head) {
  return args.cache + ((i64)(row * 2 + kind - KEY) * NUM_KV_HEADS + head) * args.columns * HEAD_DIM;
}

// A warp holds a head. Value i turns with value i + HEAD_DIM / 2, so a lane holds the two as a pair.
struct Rotary {
  static constexpr int HALF_DIM = HEAD_DIM / 2, PAIRS = (HALF_DIM + 31) / 32;
  u32 turns[PAIRS], norms[2][PAIRS];
  int lane;

  INLINE u32 pair(const u16* from, int i) const {
    const int at = i * 32 + lane;
    return at < HALF_DIM ? __ldcg(from + at) | (u32)__ldcg(from + at + HALF_DIM) << 16 : 0;
  }

  INLINE Rotary(const Args& args, int position, int lane) : lane(lane) {
    UNROLL for (int i = 0; i < PAIRS; i++) {
      turns[i] = args.cos_sin_cache[(i64)position * HALF_DIM + min(i * 32 + lane, HALF_DIM - 1)];
      UNROLL for (int kind = QUERY; kind <= KEY; kind++) norms[kind][i] = Config::QK_NORM ? pair(args.norms[kind], i) : 0;
    }
  }

  // Writes the head to `to`, and to `also` unless that is null.
  INLINE void apply(const Args& args, i64 token, int kind, int head, u16* to, u16* also) const {
    u32 pairs[PAIRS];
    float squares = 0;
    UNROLL for (int i = 0; i < PAIRS; i++) {
      pairs[i] = pair(args.inputs[kind] + token * args.strides[kind] + head * HEAD_DIM, i);
      squares += dot(pairs[i], pairs[i]);
    }
    const float scale = Config::QK_NORM ? rms_scale(warp_sum(squares), HEAD_DIM) : 1;
    UNROLL for (int i = 0; i < PAIRS; i++) {
      const u32 v = Config::QK_NORM ? normed(pairs[i], scale, kind == QUERY ? norms[QUERY][i] : norms[KEY][i]) : pairs[i];
      const float cosine = low(turns[i]), sine = high(turns[i]);
      const u32 turned = pair_of(low(v) * cosine - high(v) * sine, high(v) * cosine + low(v) * sine);
      const u32 out = kind == VALUE ? pairs[i] : turned;
      const int at = i * 32 + lane;
      if (at < HALF_DIM) to[at] = out, to[at + HALF_DIM] = out >> 16;
      if (at < HALF_DIM && also) also[at] = out, also[at + HALF_DIM] = out >> 16;
    }
  }
};
