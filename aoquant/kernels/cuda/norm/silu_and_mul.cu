// y = silu(gate) * up, for the rows that are too many for the GEMV to gate. A thread takes eight columns.
#include "ptx.cuh"

struct Args {  // stream.py writes it, field for field
  const u16 *gate, *up;
  i64 gate_stride, up_stride;
  uint4* y;
  i64 pieces;  // in a row
};

extern "C" __global__ void __launch_bounds__(256) run(const __grid_constant__ Args args) {
  const i64 row = blockIdx.x, piece = blockIdx.y * 256 + threadIdx.x;
  wait_for_inputs();
  let_next_start();
  if (piece >= args.pieces) return;
  const uint4 gate = __ldcg((const uint4*)(args.gate + row * args.gate_stride) + piece);
  const uint4 up = __ldcg((const uint4*)(args.up + row * args.up_stride) + piece);
  auto pair = [](u32 g, u32 u) { return pair_of(silu(low(g)) * low(u), silu(high(g)) * high(u)); };
  args.y[row * args.pieces + piece] = {pair(gate.x, up.x), pair(gate.y, up.y), pair(gate.z, up.z), pair(gate.w, up.w)};
}
