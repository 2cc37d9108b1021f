// RoPE and the KV cache write, for a step that holds prompts. The queries go to y. A block takes one token, and a
// warp several of its heads, whose loads are all in flight together.
#include "heads.cuh"

constexpr int WARPS = 8, ALL_HEADS = NUM_HEADS + 2 * NUM_KV_HEADS, IN_FLIGHT = 6;

INLINE int kind_of(int index) { return index < NUM_HEADS ? QUERY : KEY + (index - NUM_HEADS) / NUM_KV_HEADS; }
INLINE int head_of(int index) { return index < NUM_HEADS ? index : (index - NUM_HEADS) % NUM_KV_HEADS; }

extern "C" __global__ void __launch_bounds__(WARPS * 32) aoquant_rope_and_cache(const __grid_constant__ Args args) {
  const Token token = args.tokens[blockIdx.x];
  const Rope rope(args, token, threadIdx.x % 32);
  pdl_wait();
  pdl_launch_dependents();
  for (int first = threadIdx.x / 32; first < ALL_HEADS; first += WARPS * IN_FLIGHT) {
    u32 pairs[IN_FLIGHT][Rope::PAIRS];
    UNROLL for (int i = 0; i < IN_FLIGHT; i++) {
      const int index = min(first + i * WARPS, ALL_HEADS - 1);
      rope.load(pairs[i], args, blockIdx.x, kind_of(index), head_of(index));
    }
    UNROLL for (int i = 0; i < IN_FLIGHT; i++) {
      const int index = first + i * WARPS, kind = kind_of(index), head = head_of(index);
      if (index >= ALL_HEADS) break;
      u16* const query = args.y + ((i64)blockIdx.x * NUM_HEADS + head) * HEAD_DIM;
      rope.apply(pairs[i], kind);
      rope.store(pairs[i], kind == QUERY ? query : token.slot + head_offset(args, kind, head));
    }
  }
}
