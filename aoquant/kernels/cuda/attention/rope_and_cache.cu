// The norms, RoPE and the KV cache write, for a step that holds prompts. A block takes one token. In each round a warp
// takes a key, a value and several queries, whose loads are all in flight together.
#include "rope.cuh"

constexpr int WARPS = 8, IN_FLIGHT = QUADS == 1 ? 4 : 2;

extern "C" __global__ void __launch_bounds__(WARPS * 32) aoquant_rope_and_cache(const __grid_constant__ Args args) {
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), row = blockIdx.x;
  const Token token = args.tokens[row];
  Rope rope;
  rope.load(token);
  pdl_wait();
  pdl_launch_dependents();
  const float query_wide = Head<QUERY>::wide_scale(args, row), key_wide = Head<KEY>::wide_scale(args, row);
  const float value_wide = Head<VALUE>::wide_scale(args, row);

  for (int kv_head = warp, first = warp; first < NUM_HEADS || kv_head < NUM_KV_HEADS; kv_head += WARPS) {
    Head<QUERY> queries[IN_FLIGHT];
    Head<KEY> key;
    Head<VALUE> value;
    const bool caches = Config::OWN_KV && kv_head < NUM_KV_HEADS;
    UNROLL for (int i = 0; i < IN_FLIGHT; i++) {
      const int head = min(first + i * WARPS, NUM_HEADS - 1);
      queries[i].load(args, row, head);
      queries[i].load_weights(args, head);
    }
    if (caches) {
      key.load(args, row, kv_head);
      value.load(args, row, kv_head);
      key.load_weights(args, kv_head);
      value.load_weights(args, kv_head);
      key.normalize(key_wide);
      key.turn(rope);
      key.cache(args, token, kv_head, true);
      value.normalize(value_wide);
      value.cache(args, token, kv_head, true);
    }
    UNROLL for (int i = 0; i < IN_FLIGHT; i++, first += WARPS) {
      if (first >= NUM_HEADS) continue;
      queries[i].normalize(query_wide);
      queries[i].turn(rope, token.query_scale);
      queries[i].store(args.queries + ((i64)row * NUM_HEADS + first) * HEAD_DIM);
    }
  }
}
