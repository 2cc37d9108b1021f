// y[row] is the sum of x[row, 0 .. parts): the outputs of a token's experts, or the partial results of split-K.
// Config: FP32_INPUT.  VECTOR_SIZE: columns a thread, which divides n.
#include "ptx.cuh"

constexpr int SIZE = Config::VECTOR_SIZE;
using Partial = Select<Config::FP32_INPUT, float, u16>::type;
template <typename T> struct alignas(SIZE * sizeof(T)) Vector { T values[SIZE]; };

extern "C" __global__ void __launch_bounds__(256) aoquant_sum_partials(const __grid_constant__ Args args) {
  pdl_launch_dependents();
  const int row_vectors = args.n / SIZE, column = blockIdx.y * 256 + threadIdx.x;
  pdl_wait();
  if (column >= row_vectors) return;
  float sums[SIZE] = {};
  _Pragma("unroll 4") for (int part = 0; part < args.parts; part++) {
    const i64 at = ((i64)blockIdx.x * args.parts + part) * row_vectors + column;
    const Vector<Partial> got = ((const Vector<Partial>*)args.x)[at];
    UNROLL for (int i = 0; i < SIZE; i++) sums[i] += Config::FP32_INPUT ? got.values[i] : low(got.values[i]);
  }
  Vector<u16> out;
  UNROLL for (int i = 0; i < SIZE; i++) out.values[i] = pair_of(sums[i], 0);
  ((Vector<u16>*)args.y)[(i64)blockIdx.x * row_vectors + column] = out;
}
