// y[row] is the sum of x[row, 0 .. fan): a token's experts, or the parts of a product split along K.
// FLOAT_INPUT: x is float32.  WIDTH: columns a thread, which divides n.
#include "ptx.cuh"

template <typename T> struct alignas(Config::VECTOR_SIZE * sizeof(T)) Run { T values[Config::VECTOR_SIZE]; };

extern "C" __global__ void __launch_bounds__(256) aoquant_sum_partials(const __grid_constant__ Args args) {
  pdl_launch_dependents();
  const int across = args.n / Config::VECTOR_SIZE, column = blockIdx.y * 256 + threadIdx.x;
  pdl_wait();
  if (column >= across) return;
  float sums[Config::VECTOR_SIZE] = {};
  _Pragma("unroll 4") for (int part = 0; part < args.parts; part++) {
    const i64 at = ((i64)blockIdx.x * args.parts + part) * across + column;
    if (Config::FP32_INPUT) {
      const Run<float> got = ((const Run<float>*)args.x)[at];
      UNROLL for (int i = 0; i < Config::VECTOR_SIZE; i++) sums[i] += got.values[i];
    } else {
      const Run<u16> got = ((const Run<u16>*)args.x)[at];
      UNROLL for (int i = 0; i < Config::VECTOR_SIZE; i++) sums[i] += low(got.values[i]);
    }
  }
  Run<u16> out;
  UNROLL for (int i = 0; i < Config::VECTOR_SIZE; i++) out.values[i] = pair_of(sums[i], 0);
  ((Run<u16>*)args.y)[(i64)blockIdx.x * across + column] = out;
}
