// Greedy decoding: append the token with the largest logit to each row, the lowest among equals. blockIdx.y is a row.
#include "ptx.cuh"

constexpr u32 BROKEN = 0xffffffff, MINUS_INFINITY = 0x007fffff;

extern "C" __global__ void __launch_bounds__(1024) aoquant_sample_greedy(const __grid_constant__ Args args) {
  __shared__ u64 best;
  __shared__ bool last;
  if (threadIdx.x == 0) best = 0;
  __syncthreads();
  pdl_wait();
  const i64 column = *args.column + 1, row_at = blockIdx.y * args.vocabulary;
  const float penalty = args.penalties[blockIdx.y];
  u64 own = 0;
  _Pragma("unroll 4")
  for (u32 token = blockIdx.x * 1024 + threadIdx.x; token < args.vocabulary; token += gridDim.x * 1024) {
    const float logit = low(args.logits[row_at + token]), penalized = logit < 0 ? logit * penalty : logit / penalty;
    const u32 bits = __float_as_uint(__fadd_rn(args.seen[row_at + token] ? penalized : logit, 0));  // -0 ties with 0
    const u32 sorted = column < args.first_columns[token] ? MINUS_INFINITY : bits >> 31 ? ~bits : bits | 1u << 31;
    own = max(own, (u64)(logit <= 3.4028235e38f ? sorted : BROKEN) << 32 | ~token);
  }
  const u32 top = __reduce_max_sync(~0u, (u32)(own >> 32));
  const u32 first = __reduce_max_sync(~0u, own >> 32 == top ? (u32)own : 0u);
  if (threadIdx.x % 32 == 0) atomicMax(&best, (u64)top << 32 | first);
  __syncthreads();
  if (threadIdx.x == 0) {
    atomicMax(args.best + blockIdx.y, best);
    __threadfence();
    last = is_last_block((u32*)(args.best + gridDim.y), gridDim.x * gridDim.y);
  }
  __syncthreads();
  if (!last) return;
  for (int row = threadIdx.x; row < gridDim.y; row += 1024) {
    const u64 found = __ldcg(args.best + row);
    const i64 token = ~(u32)found;
    args.tokens[row * args.columns + column] = found >> 32 == BROKEN || found >> 32 == MINUS_INFINITY ? -1 : token;
    args.seen[row * args.vocabulary + token] = 1;
    args.last[row] = token, args.best[row] = 0;
  }
  if (threadIdx.x == 0) *args.column = column;
}
