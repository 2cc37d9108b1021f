// The residual add and RMSNorm before an MoE block, then the router's logits and top-k. A token's blocks:
//
//   | experts 0 to 7 | experts 8 to 15 | ... | the last experts, the shared expert's gate |
//
// Each block normalizes the token for itself and finds its own logits. The last one to finish takes the top-k of all.
//
// Config: BLOCK_LOGITS: logits a block.
#include "topk.cuh"

constexpr int BLOCK_LOGITS = Config::BLOCK_LOGITS, TOKEN_BLOCKS = (NUM_LOGITS + BLOCK_LOGITS - 1) / BLOCK_LOGITS;

extern "C" __global__ void __launch_bounds__(THREADS) aoquant_moe_route(const __grid_constant__ Args args) {
  __shared__ NormSquares squares;
  __shared__ BlockDot dots[BLOCK_LOGITS];
  const int lane = threadIdx.x % 32, token = blockIdx.x / TOKEN_BLOCKS, block = blockIdx.x % TOKEN_BLOCKS;
  pdl_launch_dependents();
  if (token >= args.num_tokens) return hold_half_sm();
  const AddRmsNorm norm(args.pending[0], squares);
  RouterInput input(args.routing[0]);
  RouterRows<BLOCK_LOGITS> router;
  router.load(args.routing[0], block);
  TopK top(args.routing[0]);
  pdl_wait();
  Row x;
  load_row(x, (const uint4*)(args.residual + token * args.residual_stride), 0);
  norm.add(x, token, block == 0);
  input.normalize(x, norm);
  store_row(args.y, token, x, block == 0);

  router.offer(input.values, dots);
  __syncthreads();
  if (threadIdx.x >= 32) return;
  float* const products = args.products + token * NUM_LOGITS;
  const int expert = block * BLOCK_LOGITS + lane;
  if (lane < BLOCK_LOGITS && expert < NUM_LOGITS) products[expert] = dots[lane].total();
  __threadfence();
  __syncwarp();
  if (TOKEN_BLOCKS > 1) {
    if (!__shfl_sync(~0u, lane == 0 && is_last_block(args.counters + token, TOKEN_BLOCKS), 0)) return;
    __syncwarp();
  }
  const float shared_product = __ldcg(products + NUM_LOGITS - 1);
  top.choose([&](int i) { return __ldcg(products + i * 32 + lane); });
  top.store(token, shared_product);
}
