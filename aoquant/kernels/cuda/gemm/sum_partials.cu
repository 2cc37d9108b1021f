// y[row] is the sum of x[row, 0 .. fan): a token's experts, or the parts of a product split along K.
// FLOAT_INPUT: x is float32.  WIDTH: columns a thread, which divides n.
#include "args.cuh"

template <typename T> struct alignas(WIDTH * sizeof(T)) Run { T values[WIDTH]; };

extern "C" __global__ void __launch_bounds__(256) run(const __grid_constant__ Args args) {
  let_next_start();
  const int across = args.n / WIDTH, column = blockIdx.y * 256 + threadIdx.x;
  wait_for_inputs();
  if (column >= across) return;
  float sums[WIDTH] = {};
  _Pragma("unroll 4") for (int part = 0; part < args.fan; part++) {
    const i64 at = ((i64)blockIdx.x * args.fan + part) * across + column;
    if (FLOAT_INPUT) {
      const Run<float> got = ((const Run<float>*)args.x)[at];
      UNROLL for (int i = 0; i < WIDTH; i++) sums[i] += got.values[i];
    } else {
      const Run<u16> got = ((const Run<u16>*)args.x)[at];
      UNROLL for (int i = 0; i < WIDTH; i++) sums[i] += low(got.values[i]);
    }
  }
  Run<u16> out;
  UNROLL for (int i = 0; i < WIDTH; i++) out.values[i] = pair_of(sums[i], 0);
  ((Run<u16>*)args.y)[(i64)blockIdx.x * across + column] = out;
}
