// Applies token bitmasks to some rows of logits, in place. blockIdx.y is a mask. The reference is in bitmasks.py.
//
//   a row of the table    | the row of the logits | the mask: 32 tokens a word, a bit set for each that is allowed |
#include "ptx.cuh"

constexpr int THREADS = Config::THREADS, PER_THREAD = Config::PER_THREAD;
constexpr float LARGEST = 3.4028235e38f;

using Logit = Select<Config::FP32, float, u16>::type;

INLINE float widen(float logit) { return logit; }
INLINE float widen(u16 logit) { return low(logit); }
INLINE void store(float& logit, float value) { logit = value; }
INLINE void store(u16& logit, float value) { logit = pair_of(value, 0); }

extern "C" __global__ void __launch_bounds__(THREADS) aoquant_mask_logits(const __grid_constant__ Args args) {
  pdl_wait();
  const u32* const entry = args.table + (i64)blockIdx.y * (1 + (args.vocabulary + 31) / 32);
  Logit* const row = (Logit*)args.logits + __ldcg(entry) * args.stride;
  const int first = blockIdx.x * THREADS * PER_THREAD + threadIdx.x;
  bool replaced[PER_THREAD];
  UNROLL for (int i = 0; i < PER_THREAD; i++) {
    const int token = first + i * THREADS;
    const bool forbidden = token < args.vocabulary && !(__ldcg(entry + 1 + token / 32) >> token % 32 & 1);
    replaced[i] = forbidden && widen(__ldcg(row + token)) <= LARGEST;  // NaN and +inf stay, for the sampler to report
  }
  UNROLL for (int i = 0; i < PER_THREAD; i++) {
    if (replaced[i]) store(row[first + i * THREADS], args.value);
  }
}
