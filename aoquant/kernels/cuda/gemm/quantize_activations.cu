// Quantizes one row of activations a block, to int8 or e4m3, and writes it in the column order of the weight's codes.
//
// Config: THREAD_STEPS: k-steps, of 16 columns, that a thread keeps between finding the scale and using it.
// TO_FP8: e4m3, not int8.  FOR_CUBLAS: the order of row-major codes.  PER_TENSOR: args.amax sets every row's scale.
#include "ptx.cuh"

constexpr int THREAD_STEPS = Config::THREAD_STEPS;

INLINE u32 four_codes(float a, float b, float c, float d) {
  if constexpr (Config::TO_FP8) {
    u16 first, second;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(first) : "f"(a), "f"(b));
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(second) : "f"(c), "f"(d));
    return first | (u32)second << 16;
  }
  auto code = [](float value) { return __float_as_uint(__fadd_rn(value, 12582912.f)); };  // rounds into the low byte
  return prmt(prmt(code(a), code(b), 0x40), prmt(code(c), code(d), 0x40), 0x5410);
}

extern "C" __global__ void __launch_bounds__(1024) aoquant_quantize_activations(const __grid_constant__ Args args) {
  __shared__ u32 warp_amax[32];
  pdl_launch_dependents();
  pdl_wait();
  const uint4* const from = (const uint4*)(args.x + blockIdx.x * args.x_stride);
  uint4 held[THREAD_STEPS][2];
  u32 amax = 0;  // magnitudes compare as integers, and NaN is the largest, so it reaches the result
  UNROLL for (int i = 0; i < 2 * THREAD_STEPS; i++) {
    const int vector = (i / 2 * blockDim.x + threadIdx.x) * 2 + i % 2;
    held[i / 2][i % 2] = vector * 8 < args.k ? from[vector] : uint4{};
    UNROLL for (int w = 0; w < 4; w++) amax = __vmaxu2(amax, word_of(held[i / 2][i % 2], w) & ~SIGNS);
  }
  if (Config::PER_TENSOR) {
    amax = *args.amax;
  } else {
    amax = __reduce_max_sync(~0u, max(amax & 0xffff, amax >> 16));
    if (threadIdx.x % 32 == 0) warp_amax[threadIdx.x / 32] = amax;
    __syncthreads();
    amax = __reduce_max_sync(~0u, threadIdx.x % 32 < blockDim.x / 32 ? warp_amax[threadIdx.x % 32] : 0);
  }
  float scale = low(amax) * (Config::TO_FP8 ? 1.f / 448 : 1.f / 127);
  if (scale < 0x1p-126f) scale = 0x1p-126f;
  const float inverse = 1 / scale;
  if (threadIdx.x == 0) args.x_scales[blockIdx.x] = scale;

  UNROLL for (int i = 0; i < THREAD_STEPS; i++) {
    auto word = [&](int t) {
      const u32 near = word_of(held[i][0], t), far = word_of(held[i][1], t);
      return four_codes(__fmul_rn(low(near), inverse), __fmul_rn(low(far), inverse), __fmul_rn(high(near), inverse),
                        __fmul_rn(high(far), inverse));
    };
    uint4 codes = {word(0), word(1), word(2), word(3)};
    if (Config::FOR_CUBLAS) codes = transpose_quad(codes);
    const int step = i * blockDim.x + threadIdx.x;
    if (step < args.k_tiles * 8) args.y[(i64)blockIdx.x * args.k_tiles * 8 + step] = codes;
  }
}
