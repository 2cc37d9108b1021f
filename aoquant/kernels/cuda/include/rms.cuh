// The arithmetic of an RMSNorm, which rounds where transformers does: after the scale, and after the weight.
// Config: EPS, unless the caller gives one.
#pragma once
#include "ptx.cuh"

INLINE float dot(u32 a, u32 b) { return low(a) * low(b) + high(a) * high(b); }
INLINE float dot(const uint4& a, const uint4& b) {
  return dot(a.x, b.x) + dot(a.y, b.y) + dot(a.z, b.z) + dot(a.w, b.w);
}

INLINE float rms_scale(float squares, int count, float eps) { return rsqrtf(__fdividef(squares, count) + eps); }
template <typename C = Config> INLINE float rms_scale(float squares, int count) {
  return rms_scale(squares, count, C::EPS);
}

INLINE u32 scaled(u32 pair, float scale) { return pair_of(low(pair) * scale, high(pair) * scale); }

// With `plus_one` it multiplies by 1 + weight and rounds once. So a norm with no weight is that with weights of zero.
INLINE u32 normed(u32 pair, float scale, u32 weights, bool plus_one = false) {
  if (!plus_one) return mul2(scaled(pair, scale), weights);
  return pair_of(low(pair) * scale * (1 + low(weights)), high(pair) * scale * (1 + high(weights)));
}
INLINE uint4 normed(const uint4& v, float scale, const uint4& w, bool plus_one = false) {
  return {normed(v.x, scale, w.x, plus_one), normed(v.y, scale, w.y, plus_one), normed(v.z, scale, w.z, plus_one),
          normed(v.w, scale, w.w, plus_one)};
}
