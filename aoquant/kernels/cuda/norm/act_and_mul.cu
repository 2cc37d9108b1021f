// y = activate(gate, up). A thread takes eight columns.
#include "activation.cuh"

extern "C" __global__ void __launch_bounds__(256) aoquant_act_and_mul(const __grid_constant__ Args args) {
  const i64 row = blockIdx.x, at = blockIdx.y * 256 + threadIdx.x;
  pdl_wait();
  pdl_launch_dependents();
  if (at >= args.row_vectors) return;
  const uint4 gate = __ldcg((const uint4*)(args.gate + row * args.gate_stride) + at);
  const uint4 up = __ldcg((const uint4*)(args.up + row * args.up_stride) + at);
  auto mul = [](u32 g, u32 u) { return pair_of(activate(low(g), low(u)), activate(high(g), high(u))); };
  args.y[row * args.row_vectors + at] = {mul(gate.x, up.x), mul(gate.y, up.y), mul(gate.z, up.z), mul(gate.w, up.w)};
}
