// The residual add and RMSNorm, with one block for each token.
//
// Config: ONE_NORM, ONE_EPS, TWO_NORM, TWO_EPS: up to two other norms of the same residual, each with its own result.
#include "add_rms_norm.cuh"

template <NormKind KIND>
INLINE void store_other(uint4* y, const RowNorm<KIND>& norm, const Row& x, const BlockDot& squares, float eps) {
  Row own;
  UNROLL for (int i = 0; i < THREAD_VECTORS; i++) own[i] = x[i];
  norm.apply(own, squares, eps);
  store_row(y, blockIdx.x, own, KIND != NO_NORM);
}

extern "C" __global__ void __launch_bounds__(THREADS) aoquant_rms_norm(const __grid_constant__ Args args) {
  __shared__ NormSquares squares;
  const int token = blockIdx.x;
  pdl_launch_dependents();
  if (token >= args.num_tokens) return hold_half_sm();
  const AddRmsNorm norm(args.pending[0], squares);
  RowNorm<Config::ONE_NORM> one;
  RowNorm<Config::TWO_NORM> two;
  one.load(args.other_weights[0]);
  two.load(args.other_weights[1]);
  pdl_wait();
  Row x;
  load_row(x, (const uint4*)(args.residual + token * args.residual_stride), 0);
  norm.add(x, token, true);
  store_other(args.other_ys[0], one, x, squares.last, Config::ONE_EPS);
  store_other(args.other_ys[1], two, x, squares.last, Config::TWO_EPS);
  norm.normalize(x);
  store_row(args.y, token, x, Config::NORM != NO_NORM);
}
