// For a prompt: turn each token's queries into y, and write its keys and values to the cache. A warp takes one head.
#include "heads.cuh"

extern "C" __global__ void __launch_bounds__(256) aoquant_rope(const __grid_constant__ Args args) {
  const int token = blockIdx.x, row = token / (int)args.length, column = token % (int)args.length;
  const int index = blockIdx.y * 8 + threadIdx.x / 32;
  pdl_wait();
  pdl_launch_dependents();
  if (index >= NUM_HEADS + 2 * NUM_KV_HEADS) return;
  const Rotary rotary(args, max(column - (int)args.starts[row], 0), threadIdx.x % 32);
  const int kind = index < NUM_HEADS ? QUERY : KEY + (index - NUM_HEADS) / NUM_KV_HEADS;
  const int head = index < NUM_HEADS ? index : (index - NUM_HEADS) % NUM_KV_HEADS;
  u16* const to = kind == QUERY ? args.y + ((i64)token * NUM_HEADS + head) * HEAD_DIM
                                : cached(args, row, kind, head) + (i64)column * HEAD_DIM;
  rotary.apply(args, token, kind, head, to, nullptr);
}
