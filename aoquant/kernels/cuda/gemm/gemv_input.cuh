// How gemv.cu holds x in shared memory, and multiplies a record with it. There are two ways, with one interface:
//
//   place(column)   where a column's 16 bits go when x is permuted for act-order
//   stage(...)      store 16 columns, one k-step; called by whole warps, with eight lanes to a k-tile
//   load(...)       a lane's B fragments for one k-tile
//   multiply(...)   add one record's product to the lane's accumulators
//   flush(...)      write the accumulators as [row][16], and clear them
#pragma once
#include "record.cuh"

constexpr int MAX_M = Config::MAX_M;
static_assert(MAX_M == 1 || MAX_M == 8);
static_assert(!Config::INTEGER_X || (ELEMENT == INT4 && GROUP_SIZE == 128 && MAX_M == 1));

// x as it came, in the order in which a lane finds the B fragments of two k-steps in 16 bytes.
struct FloatInput {
  static constexpr int BYTES = 256;
  uint4 b[4] = {};
  float acc[4] = {};

  static INLINE int place(u32 column) { return (column & ~30) | (column & 6) << 2 | (column & 24) >> 2; }

  static INLINE void stage(u8* record, int step, uint4 near, uint4 far, bool wanted) {
    UNROLL for (int t = 0; t < 4; t++) {
      if (wanted) ((uint2*)record)[step / 2 * 8 + t * 2 + step % 2] = {word_of(near, t), word_of(far, t)};
    }
  }

  INLINE void load(const u8* record, int row_bytes, int rows, int lane) {
    UNROLL for (int j = 0; j < 4; j++) {
      if (lane / 4 < rows) b[j] = ((const uint4*)(record + lane / 4 * row_bytes))[j * 4 + lane % 4];
    }
  }

  INLINE void multiply(const Codes* codes, const Group* groups) {
    UNROLL for (int j = 0; j < 8 / GROUP_STEPS; j++) {
      float dot[4] = {};
      UNROLL for (int step = j * GROUP_STEPS; step < (j + 1) * GROUP_STEPS; step++) {
        u32 a[4];
        decode<false>(a, codes[step / 4], groups[j], step);
        mma(GROUP_SIZE ? dot : acc, a, word_of(b[step / 2], step % 2 * 2), word_of(b[step / 2], step % 2 * 2 + 1));
      }
      UNROLL for (int i = 0; GROUP_SIZE && i < 4; i++) acc[i] += dot[i] * groups[j].scale[i / 2];
    }
  }

  INLINE void flush(float2* to, int rows, int lane) {
    UNROLL for (int e = 0; e < (MAX_M == 1 ? 1 : 2); e++) {
      const int row = lane % 4 * 2 + e;
      if (row < rows) to[row * 8 + lane / 4] = {acc[e], acc[e + 2]};
    }
    UNROLL for (int e = 0; e < 4; e++) acc[e] = 0;
  }
};

// One row of x for int4 codes, which cost too much to turn into floats. Each 128 columns of x become 22-bit integers
// under one power of two, which is about what a float32 sum would keep of them. An integer is three signed bytes, and
// those are three of the eight columns of an int8 MMA, so a code needs one mask and nothing else.
//
//   | [half][byte][t]: 16 bytes, four k-steps | the power of two | padding, which spreads the stores over the banks |
struct IntegerInput {
  static constexpr int BYTES = 400;
  uint4 b[2] = {};
  float unit, acc[2] = {};

  static INLINE int place(u32 column) { return column / 128 * (BYTES / 2) + column % 128; }

  static INLINE void stage(u8* record, int step, uint4 near, uint4 far, bool wanted) {
    u32 largest = 0;
    UNROLL for (int t = 0; t < 4; t++) {
      largest = __vmaxu2(largest, __vmaxu2(word_of(near, t) & ~SIGNS, word_of(far, t) & ~SIGNS));
    }
    largest = max(largest & 0xffff, largest >> 16);
    UNROLL for (int distance = 1; distance < 8; distance *= 2) {
      largest = max(largest, __shfl_xor_sync(~0u, largest, distance));
    }
    __syncwarp();  // a permuted x is converted in place
    if (!wanted) return;
    const u32 exponent = max(__float_as_uint(low(largest)) >> 23 & 255, 21u);
    const float up = __uint_as_float((274 - exponent) << 23);
    u32* const words = (u32*)record;
    if (step == 0) words[96] = exponent == 255 ? 0x7fffffff : (exponent - 20) << 23;  // infinity and NaN give NaN

    // Adding 2^23 leaves the rounded integer in the low bytes, each offset so that it is not negative.
    auto bits = [&](float value) { return __float_as_uint(fmaf(value, up, 0x1p23f + 0x408080)); };
    UNROLL for (int t = 0; t < 4; t++) {
      const u32 n = word_of(near, t), f = word_of(far, t);
      const u32 v[4] = {bits(low(n)), bits(low(f)), bits(high(n)), bits(high(f))};
      const u32 first = prmt(v[0], v[1], 0x5140), second = prmt(v[2], v[3], 0x5140);
      const u32 top = prmt(prmt(v[0], v[1], 0x62), prmt(v[2], v[3], 0x62), 0x5410);
      u32* const to = words + step / 4 * 48 + t * 4 + step % 4;
      to[0] = prmt(first, second, 0x5410) ^ 0x80808080;
      to[16] = prmt(first, second, 0x7632) ^ 0x80808080;
      to[32] = (top + 0x40404040) ^ 0x80808080;
    }
  }

  INLINE void load(const u8* record, int, int, int lane) {
    UNROLL for (int half = 0; half < 2; half++) if (lane < 12) b[half] = ((const uint4*)record)[half * 12 + lane];
    unit = ((const float*)record)[96];
  }

  INLINE void multiply(const Codes* codes, const Group* groups) {
    constexpr u32 LOW = 0x0f0f0f0f, ONE = 0x01010101;  // the second row's codes stay where they are, 16 times too large
    int dot[4] = {}, sum[4] = {};
    UNROLL for (int step = 0; step < 8; step += 2) {
      const u32 u = codes[step / 4].word(step, 0), v = codes[step / 4].word(step + 1, 0);
      const u32 b0 = word_of(b[step / 4], step % 4), b1 = word_of(b[step / 4], step % 4 + 1);
      mma_u8s8(dot, u & LOW, u & ~LOW, v & LOW, v & ~LOW, b0, b1);
      mma_u8s8(sum, ONE, ONE << 4, ONE, ONE << 4, b0, b1);
    }
    UNROLL for (int row = 0; row < 2; row++) {
      const int zero = groups[0].zeros >> 8 * row & 255;
      const int exact = dot[2 * row] + 256 * dot[2 * row + 1] - zero * (sum[2 * row] + 256 * sum[2 * row + 1]);
      acc[row] += exact * unit * groups[0].scale[row];
    }
  }

  INLINE void flush(float2* to, int, int lane) {
    UNROLL for (int row = 0; row < 2; row++) acc[row] += 65536 * __shfl_down_sync(~0u, acc[row], 1);
    if (lane % 4 == 0) to[lane / 4] = {acc[0] / (TINY ? 64 : 1), acc[1] / (TINY ? 1024 : 16)};
    acc[0] = acc[1] = 0;
  }
};

using Input = Select<Config::INTEGER_X, IntegerInput, FloatInput>::type;
