// The decoding of 4-bit codes that index a table of 16 values. A word holds the eight codes of one A fragment.
//
// Any table can be looked up in two ways, which load different parts of an SM, so a kernel may use both:
//
//   in registers      byte permutes pick each value's low and high byte: 21 integer instructions a word
//   in shared memory  a byte of two codes indexes 256 pairs of values, with a copy for each lane so that no two lanes
//                     meet in a bank: four loads a word, and 32 KiB
//
// e2m1 needs no lookup, since its bits are a 16-bit float's once they are moved into place.
//
// Config: TABLE_0 to TABLE_3: the 16 values' low bytes.  TABLE_4 to TABLE_7: their high bytes.
// SHARED_STEPS: how many of a record's eight k-steps are looked up in shared memory.
#pragma once
#include "ptx.cuh"

constexpr int SHARED_STEPS = Config::SHARED_STEPS, TABLE_VECTORS = SHARED_STEPS ? 256 * 8 : 1;
__shared__ uint4 pair_table[TABLE_VECTORS];  // [byte][lane]

INLINE u32 dp4a(u32 a, u32 b, u32 c) {
  asm("dp4a.u32.u32 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
  return c;
}

// One half of a word in both halves, which a 16-bit product can read without an instruction.
INLINE u32 both_halves(u32 word, int half) {
  if (half) asm("{.reg .b16 a, b; mov.b32 {a, b}, %0; mov.b32 %0, {b, b};}" : "+r"(word));
  else asm("{.reg .b16 a, b; mov.b32 {a, b}, %0; mov.b32 %0, {a, a};}" : "+r"(word));
  return word;
}

// Byte i of `word` becomes the pair a[i]. A permute reads three bits of each nibble, so the fourth takes another.
INLINE void look_up_in_registers(u32* a, u32 word) {
  const u32 entries = word & 0x77777777, halves = mask_xor(word >> 1, 0x44444444, 0x32103210);
  UNROLL for (int h = 0; h < 2; h++) {
    const u32 entry = entries >> 16 * h, half = halves >> 16 * h;
    auto bytes = [&](u32 t0, u32 t1, u32 t2, u32 t3) { return prmt(prmt(t0, t1, entry), prmt(t2, t3, entry), half); };
    const u32 lows = bytes(Config::TABLE_0, Config::TABLE_1, Config::TABLE_2, Config::TABLE_3);
    const u32 highs = bytes(Config::TABLE_4, Config::TABLE_5, Config::TABLE_6, Config::TABLE_7);
    a[2 * h] = prmt(lows, highs, 0x5140);
    a[2 * h + 1] = prmt(lows, highs, 0x7362);
  }
}

// Called by the whole block, which must then synchronize before it decodes.
INLINE void fill_pair_table() {
  constexpr int QUARTER = TABLE_VECTORS / 4;
  for (int at = threadIdx.x; at < QUARTER; at += blockDim.x) {
    u32 pairs[4];
    look_up_in_registers(pairs, at / 8 * 0x01010101u + 0xc0804000);
    UNROLL for (int i = 0; i < 4; i++) pair_table[at + i * QUARTER] = {pairs[i], pairs[i], pairs[i], pairs[i]};
  }
}

INLINE void look_up(u32* a, u32 word, int step) {
  if (step * SHARED_STEPS % 8 >= SHARED_STEPS) return look_up_in_registers(a, word);  // the two ways take turns
  UNROLL for (int i = 0; i < 4; i++) {
    a[i] = *(const u32*)((const u8*)pair_table + dp4a(word, 128u << 8 * i, threadIdx.x % 32 * 4));
  }
}

// Pair i of e2m1 codes, 2^126 times too small in bfloat16 and 2^14 in float16. Each half of the word has the codes
// a, b, c and d, with the sign S, the exponent E e and the mantissa m. Three reach a bfloat16's bits by a shift, and a
// product gathers the fourth:
//
//   bit   15  14  13  12  11  10   9   8   7   6   5   4   3   2   1   0
//         Sa  ed  md  Sb  Sd  Ed  Sc  Ea  ea  ma  Eb  eb  mb  Ec  ec  mc
INLINE u32 e2m1_pair(u32 word, int i) {
  const u32 moved = i < 3 ? word << 3 * i : (word >> 7 & 0x00d800d8) * (1 + (1 << 5) + (1 << 11));
  const u32 bits = moved & 0x81c081c0;
  return BF16 ? bits : bits * 9 & 0x8e008e00;
}

// A row's NVFP4 scale for a k-step as a pair, 2^119 times too large in bfloat16 and 2^7 in float16. `word` has the
// scales of two k-steps, as bytes [row][step]. Each is the float16 of 128 times the scale, less its sign and its last
// seven bits, which are zero. So none is subnormal. In bfloat16 a zero counts as 2^-22, where 2^-9 is the next scale.
INLINE u32 nvfp4_scale(u32 word, int step, int row) {
  constexpr int SHIFT = BF16 ? 4 : 7;
  const u32 moved = step % 2 ? word >> 8 - SHIFT : word << SHIFT;
  return both_halves(mask_xor(moved, 0x00ff00ff << SHIFT, BF16 ? 0x70007000 : 0), row);
}
