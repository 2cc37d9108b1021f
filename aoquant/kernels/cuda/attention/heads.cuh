// What the attention kernels share: the shape of the heads, the layout of a page, and RoPE.
//
// A page holds PAGE_SIZE tokens of one sequence. Its address is that of its first layer, and each layer's part is
//
//   [keys, values][NUM_KV_HEADS][PAGE_SIZE][HEAD_DIM]
#pragma once
#include "rms.cuh"

constexpr int HEAD_DIM = Config::HEAD_DIM, NUM_HEADS = Config::NUM_HEADS, NUM_KV_HEADS = Config::NUM_KV_HEADS;
constexpr int PAGE_SIZE = Config::PAGE_SIZE;
constexpr int GROUP = NUM_HEADS / NUM_KV_HEADS;       // query heads that share their keys and values
constexpr int PADDED_DIM = (HEAD_DIM + 63) / 64 * 64;  // with zeros
constexpr float NO_SCORE = -1e30f;
static_assert(HEAD_DIM % 8 == 0 && HEAD_DIM <= 128, "heads are read 16 bytes at a time, and held in registers");
static_assert(NUM_HEADS % NUM_KV_HEADS == 0);
static_assert(PAGE_SIZE == 16, "a page is one tensor-core operand high");

enum { QUERY, KEY, VALUE };

// From the address of a page, or of a token's slot in it, to this layer's keys or values of one head.
INLINE i64 head_offset(const Args& args, int kind, int kv_head) {
  return args.layer_offset + ((kind - KEY) * NUM_KV_HEADS + kv_head) * PAGE_SIZE * HEAD_DIM;
}

// One token's QK norm and RoPE. A warp holds a head. Value i turns with value i + HEAD_DIM / 2, so a lane holds both.
struct Rope {
  static constexpr int HALF_DIM = HEAD_DIM / 2, PAIRS = (HALF_DIM + 31) / 32;
  u32 cos_sin[PAIRS], norms[2][PAIRS];
  int lane;

  INLINE u32 pair(const u16* from, int i) const {
    const int at = i * 32 + lane;
    return at < HALF_DIM ? __ldcg(from + at) | (u32)__ldcg(from + at + HALF_DIM) << 16 : 0;
  }

  INLINE Rope(const Args& args, const Token& token, int lane) : lane(lane) {
    UNROLL for (int i = 0; i < PAIRS; i++) {
      cos_sin[i] = token.cos_sin[min(i * 32 + lane, HALF_DIM - 1)];
      norms[QUERY][i] = Config::QK_NORM ? pair(args.norms[QUERY], i) : 0;
      norms[KEY][i] = Config::QK_NORM ? pair(args.norms[KEY], i) : 0;
    }
  }

  INLINE void load(u32 (&pairs)[PAIRS], const Args& args, i64 token, int kind, int head) const {
    UNROLL for (int i = 0; i < PAIRS; i++) {
      pairs[i] = pair(args.qkv[kind] + token * args.strides[kind] + head * HEAD_DIM, i);
    }
  }

  // Values pass unchanged.
  INLINE void apply(u32 (&pairs)[PAIRS], int kind) const {
    float squares = 0;
    UNROLL for (int i = 0; i < PAIRS; i++) squares += dot(pairs[i], pairs[i]);
    const float scale = Config::QK_NORM ? rms_scale(warp_sum(squares), HEAD_DIM) : 1;
    UNROLL for (int i = 0; i < PAIRS; i++) {
      const u32 weights = kind == QUERY ? norms[QUERY][i] : norms[KEY][i];
      const u32 v = Config::QK_NORM ? normed(pairs[i], scale, weights) : pairs[i];
      const float cosine = low(cos_sin[i]), sine = high(cos_sin[i]);
      const u32 turned = pair_of(low(v) * cosine - high(v) * sine, high(v) * cosine + low(v) * sine);
      pairs[i] = kind == VALUE ? pairs[i] : turned;
    }
  }

  INLINE void store(const u32 (&pairs)[PAIRS], u16* to) const {
    UNROLL for (int i = 0; i < PAIRS; i++) {
      const int at = i * 32 + lane;
      if (at < HALF_DIM) {
        to[at] = pairs[i];
        to[at + HALF_DIM] = pairs[i] >> 16;
      }
    }
  }
};
