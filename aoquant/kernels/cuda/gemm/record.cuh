// A record is 16 output rows (a tile) by 128 input columns (a k-tile), as the A fragments of eight m16n8k16 k-steps.
//
//   | codes: 16 bytes a lane, so each read is one conflict-free load | scales: 16 a group | zeros: 16 a group |
//
// Lane 4g + t holds output rows 2g and 2g + 1, so that its two results are neighbours in y. In a step it holds columns
// 2t + e + 8h, for e and h in {0, 1}. Word w of its 16 bytes belongs to step 4 * half + w:
//
//   4 bits: [half][lane]        nibble 4e + 2h + row        8 bits: [half][row][lane]        byte 2e + h
//
// so one shift and one mask leave a pair of codes in the two halves of a register. Codes of a TABLE are in nibble
// 4h + 2 row + e, and tables.cuh draws the bits of e2m1. NVFP4's scales are bytes, in the order
// [half][g][w / 2][row][w % 2]. They are applied as its codes are decoded, which is exact, so to the mainloops it is a
// weight with one scale a row. packing.py writes this layout.
//
// Config: ELEMENT, SCALE_TYPE.  GROUP_SIZE: columns that share a scale, or 0 for one scale a row, kept elsewhere.
// ZERO_POINTS: whether those are stored.  MERGED: the tiles belong to several matrices.
// ROW_MAJOR: in global memory the lanes' 16 bytes lie in [N, K] order, so that cuBLAS can read them too.
#pragma once
#include "tables.cuh"

constexpr Element ELEMENT = Config::ELEMENT;
constexpr ScaleType SCALE_TYPE = Config::SCALE_TYPE;
constexpr int GROUP_SIZE = Config::GROUP_SIZE, BITS = ELEMENT == INT8 || ELEMENT == FP8 ? 8 : 4;
constexpr int GROUPS = GROUP_SIZE ? 128 / (GROUP_SIZE ? GROUP_SIZE : 1) : 0;
constexpr int GROUP_STEPS = GROUP_SIZE ? GROUP_SIZE / 16 : 8;
constexpr bool ROW_SCALES = !GROUP_SIZE;  // the epilogue multiplies each output by its entry of args.row_scales
constexpr int SCALES_AT = 256 * BITS;
constexpr int ZEROS_AT = SCALES_AT + (ELEMENT == NVFP4 ? 128 : GROUPS * (SCALE_TYPE == FLOAT32 ? 64 : 32));
constexpr int RECORD = ZEROS_AT + GROUPS * Config::ZERO_POINTS * 16;
constexpr int RECORD_STRIDE = Config::ROW_MAJOR ? 128 : RECORD;
// In bfloat16, int4 codes are decoded 64 times too small, and their scales make up for it.
constexpr bool TINY = ELEMENT == INT4 && BF16;
// fp8's scales are so small that float16 would round them coarsely, so they take over the codes' factor of 256.
constexpr bool SHIFTED = ELEMENT == FP8 && GROUP_SIZE && !BF16;
static_assert(GROUP_SIZE % 16 == 0 && (!GROUP_SIZE || GROUPS * GROUP_SIZE == 128), "a k-step lies in one group");
static_assert(RECORD % 16 == 0 && (!Config::ROW_MAJOR || RECORD == 16 * 128));

INLINE float topk_weight(const Args& args, int slot) {
  const void* const all = args.topk_weights;
  return Config::FP32_TOPK_WEIGHTS ? ((const float*)all)[slot] : low(((const u16*)all)[slot]);
}

INLINE Matrix matrix_of(const Args& args, int tile) {
  const Matrix* const more = args.more_matrices;
  if (Config::MERGED && tile >= more[0].first_tile) {
    return more[(tile >= more[1].first_tile) + (tile >= more[2].first_tile)];
  }
  return {args.codes, args.row_scales, args.bias, 0};
}
// Of a gated matrix's two tiles for one tile of y, number `part`.
INLINE int gated_tile(const Args& args, int out_tile, int part) {
  return Config::INTERLEAVED ? 2 * out_tile + part : out_tile + part * (args.n_tiles / 2);
}
// The bias of one row of an expert's matrix, or of the merged ones.
INLINE u32 bias_bits(const Args& args, int expert, int row) {
  const Matrix matrix = matrix_of(args, row / 16);
  const i64 before = (i64)expert * args.n * (Config::GATED ? 2 : 1) - matrix.first_tile * 16;
  return matrix.bias ? matrix.bias[before + row] : 0;
}
struct Tile { const u8* codes; const float* row_scales; };
INLINE Tile tile_at(const Args& args, int tile) {
  const Matrix matrix = matrix_of(args, tile);
  const i64 own = tile - matrix.first_tile;
  return {matrix.codes + own * args.k_tiles * RECORD, matrix.row_scales + own * 16};
}

// One warp starts copying one record to shared memory.
INLINE void copy_record(const Args& args, u32 to, const u8* from, int lane) {
  UNROLL for (int i = 0; i * 512 < RECORD; i++) {
    const int offset = Config::ROW_MAJOR ? (lane / 4 * 2 + i % 2) * args.k_tiles * 128 + i / 2 * 64 + lane % 4 * 16
                                         : i * 512 + lane * 16;
    if ((i + 1) * 512 <= RECORD || lane * 16 < RECORD % 512) cp_async(to + i * 512 + lane * 16, from + offset);
  }
}

// A lane's codes for four k-steps.
struct Codes {
  uint4 words[BITS / 4];
  uint2 scales;  // NVFP4's

  INLINE void load(const u8* record, int half, int lane) {
    UNROLL for (int i = 0; i < BITS / 4; i++) words[i] = ((const uint4*)record)[(half * BITS / 4 + i) * 32 + lane];
    if (ELEMENT == NVFP4) scales = ((const uint2*)(record + SCALES_AT))[half * 8 + lane / 4];
  }
  INLINE u32 scale(int step, int row) const { return nvfp4_scale(step % 4 < 2 ? scales.x : scales.y, step, row); }
  INLINE u32 word(int step, int row) const { return word_of(words[BITS == 8 ? row : 0], step % 4); }
};

// The scales and zero points of a lane's two rows.
struct Group {
  float scale[2];
  u32 zeros;             // a byte each
  u32 offset[2];         // added to a pair of raw codes to leave code - zero, exactly
  u32 head[2], tail[2];  // the scale as pairs of 16-bit floats, and what that rounding left over

  INLINE void load(const u8* record, int group, int lane) {
    const int at = group * 8 + lane / 4;
    if (GROUP_SIZE && SCALE_TYPE == FLOAT32) {
      const float2 both = ((const float2*)(record + SCALES_AT))[at];
      scale[0] = both.x;
      scale[1] = both.y;
    } else if (GROUP_SIZE) {
      const u32 both = ((const u32*)(record + SCALES_AT))[at];
      scale[0] = low<SCALE_TYPE == BFLOAT16>(both);
      scale[1] = high<SCALE_TYPE == BFLOAT16>(both);
      head[0] = prmt(both, 0, 0x1010);
      head[1] = prmt(both, 0, 0x3232);
    }
    zeros = Config::ZERO_POINTS ? ((const u16*)(record + ZEROS_AT))[at] : 0x0101 << (BITS - 1);
    UNROLL for (int row = 0; row < 2; row++) {
      if (SHIFTED || TINY) scale[row] *= SHIFTED ? 256 : 64;
      if (TINY && SCALE_TYPE == BFLOAT16) head[row] = mul2(head[row], 0x42804280);
      if (SHIFTED || (GROUP_SIZE && SCALE_TYPE != (BF16 ? BFLOAT16 : FLOAT16))) {
        head[row] = pair_of(scale[row], scale[row]);
        const float rest = scale[row] - low(head[row]);
        tail[row] = pair_of(rest, rest);
      }
      const u32 which = row ? 0x4141 : 0x4040;
      if (ELEMENT == INT8 && BF16) {
        const float centre = 128 - (int)(zeros >> 8 * row & 255);
        offset[row] = pair_of(centre, centre);
      } else if (TINY) {
        offset[row] = mul2(prmt(zeros, 0, which), 0xff00ff00);
      } else if (ELEMENT == INT4 && row) {
        offset[row] = prmt(zeros << 4, 0xd4, which);
      } else {
        offset[row] = prmt(zeros, 0xe4, which);
      }
    }
  }

  INLINE u32 scaled(u32 values, int row) const {
    constexpr bool ROUNDED = SCALE_TYPE == FLOAT32 || (BF16 && SCALE_TYPE == FLOAT16);
    return !GROUP_SIZE ? values : ROUNDED ? fma2(values, head[row], mul2(values, tail[row])) : mul2(values, head[row]);
  }
};

// Two codes as 16-bit floats, less their zero point and without rounding. An integer is written into the mantissa of a
// power of two, which is then subtracted. A float's bits are moved into place, and a product mends the exponent's bias.
INLINE u32 decode_pair(u32 word, int h, int row, u32 offset) {
  if (ELEMENT == INT4) {
    const u32 mask = row ? 0x00f000f0 : 0x000f000f;
    // The upper code reaches into bfloat16's exponent, which only a subnormal number bears. 2^127 brings one to 1 / 64.
    if (TINY) return fma2(word >> 8 * h & mask, row ? 0x7d007d00 : 0x7f007f00, offset);
    return add2(mask_xor(word >> 8 * h, mask, row ? 0x54005400 : 0x64006400), offset);
  }
  if (ELEMENT == INT8) {  // stored in two's complement
    word >>= 8 * h;
    if (!BF16) return add2(mask_xor(word, 0x00ff00ff, 0x64806480), offset);
    // bfloat16 has room for seven bits. The eighth lands in an exponent, and turns -128 into -256.
    const u32 values = add2(mask_xor(word, 0x007f007f, 0x43004300), mask_xor(word, 0x00800080, 0xc300c300));
    return Config::ZERO_POINTS ? add2(values, offset) : values;
  }
  if (ELEMENT == FP8) {
    const u32 extended = prmt(word, 0, h ? 0xb391 : 0xa280);
    if (BF16) return mul2(extended * 16 & 0x87f087f0, 0x7b807b80);
    return SHIFTED ? extended * 128 & 0xbf80bf80 : mul2(extended * 128 & 0xbf80bf80, 0x5c005c00);
  }
  return mul2(e2m1_pair(word, 2 * h + row), BF16 ? 0x7e807e80 : 0x74007400);
}

// The A fragment of one k-step.
template <bool SCALED> INLINE void decode(u32* a, const Codes& codes, const Group& group, int step) {
  if (ELEMENT == TABLE) look_up(a, codes.word(step, 0), step);
  UNROLL for (int i = 0; i < 4; i++) {
    const u32 word = codes.word(step, i % 2);
    if (ELEMENT == NVFP4) a[i] = mul2(e2m1_pair(word, i), codes.scale(step, i % 2));  // row_scales makes up 2^-7
    else if (ELEMENT != TABLE) a[i] = decode_pair(word, i / 2, i % 2, group.offset[i % 2]);
    if (SCALED) a[i] = group.scaled(a[i], i % 2);
  }
}
