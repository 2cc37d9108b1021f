// For a prompt: turn each token's queries into y, and write its keys and values to the cache. A warp takes one head.
#include "heads.cuh"

extern "C" __global__ void __launch_bounds__(256) run(const __grid_constant__ Args args) {
  const int token = blockIdx.x, row = token / (int)args.length, column = token % (int)args.length;
  const int index = blockIdx.y * 8 + threadIdx.x / 32;
  wait_for_inputs();
  let_next_start();
  if (index >= HEADS + 2 * KV_HEADS) return;
  const Rotary rotary(args, max(column - (int)args.starts[row], 0), threadIdx.x % 32);
  const int kind = index < HEADS ? QUERY : KEY + (index - HEADS) / KV_HEADS;
  const int head = index < HEADS ? index : (index - HEADS) % KV_HEADS;
  u16* const to = kind == QUERY ? args.y + ((i64)token * HEADS + head) * WIDTH
                                : cached(args, row, kind, head) + (i64)column * WIDTH;
  rotary.apply(args, token, kind, head, to, nullptr);
}
