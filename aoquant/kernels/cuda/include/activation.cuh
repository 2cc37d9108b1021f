// The gated activations of activation.py. Config: ACTIVATION.
#pragma once
#include "ptx.cuh"

INLINE float times_sigmoid(float x, float of) { return __fdividef(x, 1 + __expf(fminf(-of, 80.f))); }

INLINE float activate(float gate, float up) {
  if (Config::ACTIVATION == CLAMPED) {  // comparisons keep a NaN, which fminf would drop
    gate = gate > 7 ? 7 : gate;
    up = up > 7 ? 7 : up < -7 ? -7 : up;
    return times_sigmoid(gate, 1.702f * gate) * (up + 1);
  }
  if (Config::ACTIVATION == GELU_TANH) {  // (1 + tanh(z)) / 2 is sigmoid(2z)
    return times_sigmoid(gate, gate * fmaf(gate * gate, 0.07135482f, 1.5957691f)) * up;
  }
  return silu(gate) * up;
}
