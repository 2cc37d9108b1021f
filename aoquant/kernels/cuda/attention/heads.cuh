// What the attention kernels share: the shape of the heads, the layout of a page, and what is done to scores.
//
// A page holds PAGE_SIZE tokens of one sequence. Its address is that of its first layer, and each layer's part is
//
//   16 bits:  [keys, values][NUM_KV_HEADS][PAGE_SIZE][HEAD_DIM]
//   fp8:      [NUM_KV_HEADS] of | keys [PAGE_SIZE][SLOT_BYTES] | values, the same | float scales [8][keys, values][2] |
//
// The scales of tokens g and g + 8 lie together, since one lane needs them all.
#pragma once
#include "ptx.cuh"

constexpr int HEAD_DIM = Config::HEAD_DIM, NUM_HEADS = Config::NUM_HEADS, NUM_KV_HEADS = Config::NUM_KV_HEADS;
constexpr int PAGE_SIZE = Config::PAGE_SIZE, WINDOW = Config::WINDOW;  // how many tokens are seen, or 0 for all
constexpr int GROUP = NUM_HEADS / NUM_KV_HEADS;                        // query heads that share their keys and values
constexpr int PADDED_DIM = Config::PADDED_DIM;                         // with zeros, to a power of two
constexpr bool FP8 = Config::FP8;
constexpr float NO_SCORE = -1e30f, LOG2_E = 1.44269504f;
static_assert(HEAD_DIM % 8 == 0, "heads are read 16 bytes at a time");
static_assert(PADDED_DIM >= HEAD_DIM && PADDED_DIM >= 64 && PADDED_DIM <= 512 && !(PADDED_DIM & (PADDED_DIM - 1)));
static_assert(NUM_HEADS % NUM_KV_HEADS == 0);
static_assert(PAGE_SIZE == 16, "a page is one tensor-core operand high");

enum { QUERY, KEY, VALUE };

// ---- a page ----

constexpr int ITEM_BYTES = FP8 ? 1 : 2, SLOT_BYTES = (HEAD_DIM * ITEM_BYTES + 15) / 16 * 16;
constexpr int KEYS_BYTES = PAGE_SIZE * SLOT_BYTES, SCALES_BYTES = FP8 ? 2 * PAGE_SIZE * 4 : 0;
constexpr int TO_VALUES = FP8 ? KEYS_BYTES : NUM_KV_HEADS * KEYS_BYTES, TO_SCALES = 2 * KEYS_BYTES;  // from the keys

// The bytes from the address of a page, or of a token's slot in it, to this layer's keys of one head.
INLINE i64 keys_offset(const Args& args, int kv_head) {
  return args.layer_offset + kv_head * (FP8 ? TO_SCALES + SCALES_BYTES : KEYS_BYTES);
}
INLINE int scale_index(int kind, int slot) { return slot % 8 * 4 + (kind - KEY) * 2 + slot / 8; }

// With SINGLES, the prefill kernel leaves such tiles to the decode kernel.
INLINE bool is_single(const Args& args, const Tile& tile) {
  return tile.count == 1 && args.tokens[tile.first_token].last_seen == args.tokens[tile.first_token].position;
}

// ---- scores and results ----

// The product of a query and a key as the power of two that is its weight.
INLINE float exponent_of(float product) {
  if constexpr (Config::SOFT_CAP == 0) {
    return product * (Config::SCALE * LOG2_E);
  } else {
    // tanh.approx has 11 bits, which the cap would multiply.
    const float power = fast_exp2(fminf(product * (2 * LOG2_E * Config::SCALE / Config::SOFT_CAP), 60.f));
    return Config::SOFT_CAP * LOG2_E * (1 - __fdividef(2, power + 1)) + 0 * product;  // the last term keeps a NaN
  }
}

INLINE float sink_of(const Args& args, int head) {
  return Config::FLOAT32_SINKS ? ((const float*)args.sinks)[head] : low(((const u16*)args.sinks)[head]);
}

// With GATED, each query head is followed by its gates.
INLINE const u16* query_of(const Args& args, i64 row, int head) {
  return args.qkv[QUERY] + row * args.strides[QUERY] + head * HEAD_DIM * (Config::GATED ? 2 : 1);
}
INLINE u32 gated(u32 pair, u32 gates) {
  auto one = [](float x, float gate) { return __fdividef(x, 1 + fast_exp2(gate < -80 ? 80 : gate * -LOG2_E)); };
  return Config::GATED ? pair_of(one(low(pair), low(gates)), one(high(pair), high(gates))) : pair;
}
