// The chunked gated delta rule, last of three kernels: the gated norm of what delta_scan.cu left in args.y, in place.
// A thread takes 16 values of a token. Padding becomes zeros, and runs of one token are left to delta_decode.cu.
#include "delta.cuh"

constexpr int THREADS = 128, PIECES = Y_WIDTH / 16;

extern "C" __global__ void __launch_bounds__(THREADS) aoquant_delta_norm(const __grid_constant__ Args args) {
  pdl_launch_dependents();
  const i64 row = blockIdx.x;
  const int piece = blockIdx.y * THREADS + threadIdx.x, column = piece % PIECES * 16, in_head = column % VALUE_DIM;
  const int index = find_run(args, [&](const Run& run) { return row >= run.first && row < run.first + run.count; });
  const bool is_done = index >= 0 && args.runs[index].count == 1;
  pdl_wait();
  if (is_done) return;
  uint4* const y = (uint4*)(args.y + row * Y_WIDTH + column);
  uint4 outputs[2] = {}, gates[2] = {};
  UNROLL for (int half = 0; half < 2; half++) {
    if (index < 0 || piece >= PIECES) break;
    outputs[half] = __ldcg(y + half);
    gates[half] = Channel(args, column / VALUE_DIM, CONV_CHANNELS + in_head + half * 8).load<uint4>(row);
  }
  const float squares = warp_sum<VALUE_DIM / 16>(dot(outputs[0], outputs[0]) + dot(outputs[1], outputs[1]));
  const float scale = index < 0 ? 0 : rms_scale(squares, VALUE_DIM);
  UNROLL for (int half = 0; half < 2; half++) {
    constexpr int VECTORS = Config::FLOAT_NORM ? 2 : 1;
    uint4 weights[VECTORS];
    UNROLL for (int i = 0; i < VECTORS; i++) weights[i] = ((const uint4*)args.norm)[(in_head / 8 + half) * VECTORS + i];
    auto weight = [&](int i) {
      if (Config::FLOAT_NORM) return __uint_as_float(word_of(weights[i / 4 % VECTORS], i % 4));
      return i % 2 ? high(word_of(weights[0], i / 2)) : low(word_of(weights[0], i / 2));
    };
    auto gated = [&](int w) {
      const u32 output = word_of(outputs[w / 2], w % 2 * 2 + half), gate = word_of(gates[half], w);
      return pair_of(low(output) * scale * weight(2 * w) * silu(low(gate)),
                     high(output) * scale * weight(2 * w + 1) * silu(high(gate)));
    };
    if (piece < PIECES) y[half] = {gated(0), gated(1), gated(2), gated(3)};
  }
}
