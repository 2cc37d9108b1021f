// The residual add and RMSNorm, with one block for each token.
#include "add_rms_norm.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) aoquant_rms_norm(const __grid_constant__ Args args) {
  __shared__ BlockDot squares;
  const int token = blockIdx.x;
  pdl_launch_dependents();
  if (token >= args.num_tokens) return hold_half_sm();
  Row weight, x;
  load_row(weight, args.weight, 0);
  pdl_wait();
  add_rms_norm(args, token, weight, x, squares, true);
}
