// The top-k of router products that a matmul has found, with one warp for each token.
#include "topk.cuh"

INLINE float shared_gate_product(const Args& args, i64 token, int lane) {
  float sum = 0;
  _Pragma("unroll 8") for (int vector = lane; vector < ROW_VECTORS; vector += 32) {
    sum += dot(__ldcg(args.x + token * ROW_VECTORS + vector), args.routing[0].shared_gate[vector]);
  }
  return warp_sum(sum);
}

extern "C" __global__ void __launch_bounds__(THREADS) aoquant_moe_topk(const __grid_constant__ Args args) {
  const i64 token = blockIdx.x * Config::NUM_WARPS + threadIdx.x / 32;
  pdl_launch_dependents();
  TopK top(args.routing[0]);
  pdl_wait();
  if (token >= args.num_tokens) return;
  top.choose([&](int i) { return __ldcg(args.products + token * NUM_EXPERTS + i * 32 + top.lane); });
  top.store(token, Config::SHARED_GATE ? shared_gate_product(args, token, top.lane) : 0);
}
