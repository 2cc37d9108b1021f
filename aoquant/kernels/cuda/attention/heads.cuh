// What attend.cu and rotary.cu share: their argument, and making one head's query, key or value ready for attention.
//
// WIDTH: of a head, a multiple of 8 up to 128.  HEADS, KV_HEADS: their numbers.  NORMED: queries and keys have norms.
#pragma once
#include "rms.cuh"

enum { QUERY, KEY, VALUE };

struct Args {  // attention.py writes it, field for field
  const u16* inputs[3];
  i64 strides[3];  // values from one token to the next
  const u16* norms[2];
  const u32* turns;   // [positions, WIDTH / 2]: a cosine and a sine
  u16* cache;         // [rows, keys then values, KV_HEADS, columns, WIDTH]
  i64 columns;
  const i64* starts;  // [rows]: the column of each row's first token
  u16* y;
  i64 length;         // rotary.cu: tokens in a row
  const i64* column;  // attend.cu: where the new tokens go
  float2* parts;
  u32* finished;      // zero between launches
  i64 rows, blocks;   // the latter for each piece of work
};

INLINE u16* cached(const Args& args, int row, int kind, int head) {
  return args.cache + ((i64)(row * 2 + kind - KEY) * KV_HEADS + head) * args.columns * WIDTH;
}

// A warp holds a head. Value i turns with value i + WIDTH / 2, so a lane holds the two as a pair.
struct Rotary {
  static constexpr int HALF_WIDTH = WIDTH / 2, PAIRS = (HALF_WIDTH + 31) / 32;
  u32 turns[PAIRS], norms[2][PAIRS];
  int lane;

  INLINE u32 pair(const u16* from, int i) const {
    const int at = i * 32 + lane;
    return at < HALF_WIDTH ? __ldcg(from + at) | (u32)__ldcg(from + at + HALF_WIDTH) << 16 : 0;
  }

  INLINE Rotary(const Args& args, int position, int lane) : lane(lane) {
    UNROLL for (int i = 0; i < PAIRS; i++) {
      turns[i] = args.turns[(i64)position * HALF_WIDTH + min(i * 32 + lane, HALF_WIDTH - 1)];
      UNROLL for (int kind = QUERY; kind <= KEY; kind++) norms[kind][i] = NORMED ? pair(args.norms[kind], i) : 0;
    }
  }

  // Writes the head to `to`, and to `also` unless that is null.
  INLINE void apply(const Args& args, i64 token, int kind, int head, u16* to, u16* also) const {
    u32 pairs[PAIRS];
    float squares = 0;
    UNROLL for (int i = 0; i < PAIRS; i++) {
      pairs[i] = pair(args.inputs[kind] + token * args.strides[kind] + head * WIDTH, i);
      squares += dot(pairs[i], pairs[i]);
    }
    const float scale = NORMED ? rms_scale(sum_of_lanes(squares), WIDTH) : 1;
    UNROLL for (int i = 0; i < PAIRS; i++) {
      const u32 v = NORMED ? normed(pairs[i], scale, kind == QUERY ? norms[QUERY][i] : norms[KEY][i]) : pairs[i];
      const float cosine = low(turns[i]), sine = high(turns[i]);
      const u32 turned = pair_of(low(v) * cosine - high(v) * sine, high(v) * cosine + low(v) * sine);
      const u32 out = kind == VALUE ? pairs[i] : turned;
      const int at = i * 32 + lane;
      if (at < HALF_WIDTH) to[at] = out, to[at + HALF_WIDTH] = out >> 16;
      if (at < HALF_WIDTH && also) also[at] = out, also[at + HALF_WIDTH] = out >> 16;
    }
  }
};
