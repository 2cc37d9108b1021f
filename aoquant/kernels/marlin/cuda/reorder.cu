// Puts the columns of x in the stored order of an act-order weight, two a thread. With ids, each slot gets its own row,
// in its expert's order.
#include "args.cuh"

extern "C" __global__ void __launch_bounds__(256) run(const __grid_constant__ Args args) {
  let_next_start();
  wait_for_inputs();
  const int pairs = args.depth * 64, slot = blockIdx.x;
  const u64 expert = args.ids ? min((u64)args.ids[slot], (u64)args.experts - 1) : 0;
  const u16* const from = (const u16*)(args.x + slot / args.fan * args.x_stride);
  auto value = [&](int column) -> u32 { return column < args.k ? from[column] : 0; };
  UNROLL for (int i = 0; i < 4; i++) {
    const int pair = (blockIdx.y * 4 + i) * 256 + threadIdx.x;
    if (pair >= pairs) return;
    const int2 columns = ((const int2*)args.order)[expert * 2 * pairs + pair];
    ((u32*)args.y)[(i64)slot * pairs + pair] = value(columns.x) | value(columns.y) << 16;
  }
}
