// y = silu(gate) * up, for the rows that are too many for the GEMV to gate. A thread takes eight columns.
#include "ptx.cuh"

extern "C" __global__ void __launch_bounds__(256) aoquant_silu_and_mul(const __grid_constant__ Args args) {
  const i64 row = blockIdx.x, vector = blockIdx.y * 256 + threadIdx.x;
  pdl_wait();
  pdl_launch_dependents();
  if (vector >= args.row_vectors) return;
  const uint4 gate = __ldcg((const uint4*)(args.gate + row * args.gate_stride) + vector);
  const uint4 up = __ldcg((const uint4*)(args.up + row * args.up_stride) + vector);
  auto pair = [](u32 g, u32 u) { return pair_of(silu(low(g)) * low(u), silu(high(g)) * high(u)); };
  args.y[row * args.row_vectors + vector] = {pair(gate.x, up.x), pair(gate.y, up.y), pair(gate.z, up.z), pair(gate.w, up.w)};
}
