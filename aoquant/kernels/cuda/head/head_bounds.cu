// The best lower bound of each group's logits, and the norm of each row of x. See screen.cuh.
#include "screen.cuh"

// Every thread gets the result. `of_warp` is in shared memory, and serves one call.
template <typename Combine> INLINE float block_reduce(float value, float* of_warp, Combine combine) {
  UNROLL for (int mask = 16; mask; mask /= 2) value = combine(value, __shfl_xor_sync(~0u, value, mask));
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  value = of_warp[0];
  UNROLL for (int warp = 1; warp < NUM_WARPS; warp++) value = combine(value, of_warp[warp]);
  return value;
}

INLINE float norm_of_row(const Args& args, float* of_warp) {
  float squares = 0;
  for (int vector = threadIdx.x; vector < ROW_VECTORS; vector += THREADS) {
    const uint4 x = __ldcg(args.x + blockIdx.x * ROW_VECTORS + vector);
    squares += dot(x, x);
  }
  return 1.001f * sqrtf(block_reduce(squares, of_warp, [](float a, float b) { return a + b; }));
}

extern "C" __global__ void __launch_bounds__(THREADS) aoquant_head_bounds(const __grid_constant__ Args args) {
  __shared__ float squares[NUM_WARPS], bests[NUM_WARPS];
  Tokens tokens;
  pdl_launch_dependents();
  tokens.load_radii(args);
  pdl_wait();
  tokens.load_logits(args);
  const float norm = norm_of_row(args, squares);
  float best = minus_infinity();  // fmaxf passes over a NaN
  UNROLL for (int i = 0; i < THREAD_TOKENS; i++) {
    if (token_of(i) < Config::VOCABULARY) best = fmaxf(best, tokens.logit[i] - tokens.margin(i, norm));
  }
  best = block_reduce(best, bests, [](float a, float b) { return fmaxf(a, b); });
  if (threadIdx.x) return;
  float* const bounds = args.bounds + blockIdx.x * (Config::GROUPS + 1);
  bounds[blockIdx.y] = best;
  if (blockIdx.y == 0) bounds[Config::GROUPS] = norm;
}
