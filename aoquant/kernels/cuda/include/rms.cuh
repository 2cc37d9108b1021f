// The arithmetic of an RMSNorm, which rounds where transformers does: after the scale, and after the weight.
// Config: EPS.
#pragma once
#include "ptx.cuh"

INLINE float dot(u32 a, u32 b) { return low(a) * low(b) + high(a) * high(b); }
INLINE float dot(const uint4& a, const uint4& b) {
  return dot(a.x, b.x) + dot(a.y, b.y) + dot(a.z, b.z) + dot(a.w, b.w);
}

INLINE float rms_scale(float squares, int count) { return rsqrtf(__fdividef(squares, count) + Config::EPS); }

INLINE u32 normed(u32 pair, float scale, u32 weights) {
  return mul2(pair_of(low(pair) * scale, high(pair) * scale), weights);
}
INLINE uint4 normed(const uint4& v, float scale, const uint4& w) {
  return {normed(v.x, scale, w.x), normed(v.y, scale, w.y), normed(v.z, scale, w.z), normed(v.w, scale, w.w)};
}
