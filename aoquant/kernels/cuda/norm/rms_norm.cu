// The residual add and RMSNorm, with one block for each token.
#include "add_rms_norm.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) aoquant_rms_norm(const __grid_constant__ Args args) {
  __shared__ NormSquares squares;
  const int token = blockIdx.x;
  pdl_launch_dependents();
  if (token >= args.num_tokens) return hold_half_sm();
  const AddRmsNorm norm(args.pending[0], squares);
  pdl_wait();
  Row x;
  load_row(x, (const uint4*)(args.residual + token * args.residual_stride), 0);
  norm.add(x, token, true);
  norm.normalize(x);
  store_row(args.y, token, x, Config::NORM != NO_NORM);
}
