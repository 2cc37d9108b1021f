// The e4m3 codes and scales of the fp8 KV cache, as fp8_cache.py defines them. No instruction here is newer than sm_80.
#pragma once
#include "ptx.cuh"

// The scale of values whose largest magnitude has these bits. A NaN among them makes it NaN.
INLINE float e4m3_scale(u32 largest) {
  const float scale = __uint_as_float(largest) * (1.f / 448);
  const u32 bits = __float_as_uint(scale < 0x1p-100f ? 0x1p-100f : scale);
  return scale != scale ? scale : __uint_as_float((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000);
}

// The nearest code, with ties to even, of a value whose magnitude is under 464.
INLINE u32 e4m3_code(float value) {
  const u32 bits = __float_as_uint(value) & 0x7fffffff;
  const u32 normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - (120 << 3);
  const u32 denormal = __float_as_uint(__uint_as_float(bits) + 0x1p14f) & 15;  // the sum's last bit is worth 2^-9
  return (__uint_as_float(bits) < 0x1p-6f ? denormal : normal & 0x7f) | (__float_as_uint(value) >> 24 & 0x80);
}

// Two of a word's four codes as 16-bit floats, by moving their bits alone. They come out too small by E4M3_GAP, and
// are never NaN.
constexpr float E4M3_GAP = BF16 ? 0x1p120f : 0x1p8f;
template <int FIRST, int SECOND> INLINE u32 e4m3_pair(u32 codes) {
  const u32 extended = prmt(codes, 0, FIRST * 0x11 + SECOND * 0x1100 + 0x8080);
  return BF16 ? extended << 4 & 0x87f087f0 : extended << 7 & 0xbf80bf80;
}

// Two codes times their scale, rounded once.
template <int FIRST> INLINE u32 e4m3_dequantized(u32 codes, float scale) {
  const u32 pair = e4m3_pair<FIRST, FIRST + 1>(codes);
  if (BF16) return mul2(mul2(pair, pair_of(E4M3_GAP, E4M3_GAP)), pair_of(scale, scale));
  return mul2(pair, pair_of(scale * E4M3_GAP, scale * E4M3_GAP));
}
