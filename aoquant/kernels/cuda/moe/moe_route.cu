// The residual add and RMSNorm before an MoE block, then the router's logits, softmax and top-k. A token's blocks:
//
//   | experts 0 to 7 | experts 8 to 15 | ... | the last experts, the shared expert's gate |
//
// Each block normalizes the token for itself and finds its own logits. The last one to finish takes the top-k of all.
//
// Config: NUM_EXPERTS, TOP_K.  BLOCK_LOGITS: logits a block.  RENORMALIZE: the top-k weights add up to 1.
// SHARED_GATE: there is a shared expert's gate.  SHARED_SLOTS: that expert is listed as this many more choices.
#include "add_rms_norm.cuh"

constexpr int NUM_EXPERTS = Config::NUM_EXPERTS, TOP_K = Config::TOP_K, BLOCK_LOGITS = Config::BLOCK_LOGITS;
constexpr int NUM_LOGITS = NUM_EXPERTS + Config::SHARED_GATE, LANE_LOGITS = (NUM_LOGITS + 31) / 32;
constexpr int TOKEN_BLOCKS = (NUM_LOGITS + BLOCK_LOGITS - 1) / BLOCK_LOGITS;
static_assert(TOP_K <= 32 && NUM_EXPERTS <= 0xffff, "a lane holds one choice, and a key has 16 bits for the expert");
static_assert(Config::SHARED_GATE || !Config::SHARED_SLOTS);

// One warp takes the largest logits, the lowest expert first among equals.
INLINE void topk_softmax(const Args& args, int token, int lane) {
  i64* const ids = args.topk_ids + token * (TOP_K + Config::SHARED_SLOTS);
  float* const weights = args.topk_weights + token * (TOP_K + Config::SHARED_SLOTS);
  float logits[LANE_LOGITS];
  u32 keys[LANE_LOGITS];  // a logit's 16 bits, made to sort as an integer, then the expert
  UNROLL for (int i = 0; i < LANE_LOGITS; i++) {
    const int expert = i * 32 + lane;
    logits[i] = expert < NUM_LOGITS ? __ldcg(args.logits + token * NUM_LOGITS + expert) : 0;
    const u32 bits = pair_of(0, logits[i]);
    keys[i] = expert < NUM_EXPERTS ? (bits ^ (bits >> 31 ? 0xffff0000 : 0x80000000)) | (0xffff - expert) : 0;
    if (Config::SHARED_GATE && expert == NUM_EXPERTS) {
      const float sigmoid = 1 / (1 + __expf(-logits[i]));
      args.shared_weights[token] = sigmoid;
      UNROLL for (int j = 0; j < Config::SHARED_SLOTS; j++) {
        ids[TOP_K + j] = NUM_EXPERTS + j;
        weights[TOP_K + j] = sigmoid;
      }
    }
  }
  u32 chosen = 0;
  UNROLL for (int rank = 0; rank < TOP_K; rank++) {
    u32 best = 0;
    UNROLL for (int i = 0; i < LANE_LOGITS; i++) best = max(best, keys[i]);
    best = __reduce_max_sync(~0u, best);
    UNROLL for (int i = 0; i < LANE_LOGITS; i++) if (keys[i] == best) keys[i] = 0;
    if (lane == rank) chosen = best;
  }
  const float logit = high(chosen ^ (chosen >> 31 ? 0x80000000 : 0xffff0000)), top = __shfl_sync(~0u, logit, 0);
  const float weight = lane < TOP_K ? __expf(logit - top) : 0;
  float total = weight;
  UNROLL for (int i = 0; !Config::RENORMALIZE && i < LANE_LOGITS; i++) if (keys[i]) total += __expf(logits[i] - top);
  total = warp_sum(total);
  if (lane >= TOP_K) return;
  ids[lane] = 0xffff - (chosen & 0xffff);
  weights[lane] = weight / total;
}

extern "C" __global__ void __launch_bounds__(THREADS) aoquant_moe_route(const __grid_constant__ Args args) {
  __shared__ BlockDot dots[BLOCK_LOGITS + 1];
  const int lane = threadIdx.x % 32, token = blockIdx.x / TOKEN_BLOCKS, block = blockIdx.x % TOKEN_BLOCKS;
  pdl_launch_dependents();
  if (token >= args.num_tokens) return hold_half_sm();
  Row weight, x, router[BLOCK_LOGITS];
  load_row(weight, args.weight, 0);
  UNROLL for (int j = 0; j < BLOCK_LOGITS; j++) {
    const int expert = min(block * BLOCK_LOGITS + j, NUM_LOGITS - 1);
    load_row(router[j], expert < NUM_EXPERTS ? args.router : args.shared_gate, expert < NUM_EXPERTS ? expert : 0);
  }
  pdl_wait();
  add_rms_norm(args, token, weight, x, dots[BLOCK_LOGITS], block == 0);

  UNROLL for (int j = 0; j < BLOCK_LOGITS; j++) dots[j].offer(x, router[j]);
  __syncthreads();
  if (threadIdx.x >= 32) return;
  const int expert = block * BLOCK_LOGITS + lane;
  if (lane < BLOCK_LOGITS && expert < NUM_LOGITS) {
    args.logits[token * NUM_LOGITS + expert] = low(pair_of(dots[lane].total(), 0));
  }
  __threadfence();
  __syncwarp();
  if (TOKEN_BLOCKS > 1) {
    if (!__shfl_sync(~0u, lane == 0 && is_last_block(args.counters + token, TOKEN_BLOCKS), 0)) return;
    __syncwarp();
  }
  topk_softmax(args, token, lane);
}
