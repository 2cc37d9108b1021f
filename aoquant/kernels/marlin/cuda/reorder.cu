// Puts the columns of one row of x in the stored order of an act-order weight. With ids, each slot gets its own row, in
// its expert's order. STAGED: the row fits in shared memory, where picking single columns is cheap.
#include "args.cuh"

extern "C" __global__ void __launch_bounds__(512) run(const __grid_constant__ Args args) {
  extern __shared__ uint4 staged[];
  let_next_start();
  wait_for_inputs();
  const int pieces = args.depth * 16, slot = blockIdx.x;
  const u64 expert = args.ids ? min((u64)args.ids[slot], (u64)args.experts - 1) : 0;
  const uint4* const row = (const uint4*)(args.x + slot / args.fan * args.x_stride);
  if (STAGED) {
    _Pragma("unroll 4") for (int i = threadIdx.x; i < args.k / 8; i += blockDim.x) staged[i] = row[i];
    __syncthreads();
  }
  auto value = [&](int column) -> u32 { return column < args.k ? ((const u16*)(STAGED ? staged : row))[column] : 0; };
  auto pair = [&](int first, int second) { return value(first) | value(second) << 16; };
  const int4* const order = (const int4*)args.order + expert * 4 * pieces;
  _Pragma("unroll 4") for (int piece = threadIdx.x; piece < pieces; piece += blockDim.x) {
    const int4 a = order[2 * piece], b = order[2 * piece + 1];
    ((uint4*)args.y)[(i64)slot * pieces + piece] = {pair(a.x, a.y), pair(a.z, a.w), pair(b.x, b.y), pair(b.z, b.w)};
  }
}
