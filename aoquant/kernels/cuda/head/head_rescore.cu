// Scores again the tokens that the bounds cannot rule out, and applies the logit scale and cap. See screen.cuh.
#include "screen.cuh"

INLINE float rounded(float value) { return low(pair_of(value, 0)); }

// With the model's roundings, which can make ties. It never falls as `logit` rises, so bounds stay bounds.
INLINE float finished(float logit) {
  logit = rounded(logit);
  if (Config::LOGIT_SCALE != 1) logit = rounded(logit * Config::LOGIT_SCALE);
  if (Config::LOGIT_CAP == 0) return logit;
  constexpr float CAP = Config::LOGIT_CAP ? Config::LOGIT_CAP : 1;
  return rounded(rounded(tanhf(rounded(logit * (1 / CAP)))) * CAP);
}

// Each thread brings one bound, and finds its rank. The bounds become integers of the same order, whose low bits tell
// the groups apart. Without those bits the result is a little lower than the k-th best, or NaN for minus infinity.
INLINE float kth_best(float bound, int k, uint4* keys, u32& found) {
  const u32 bits = __float_as_uint(bound), ordered = (bits >> 31 ? ~bits : bits | 1u << 31) / THREADS * THREADS;
  const u32 own = ordered + threadIdx.x;
  ((u32*)keys)[threadIdx.x] = own;
  __syncthreads();
  int better[4] = {};
  _Pragma("unroll 16") for (int i = 0; i < THREADS / 4; i++) {
    const uint4 others = keys[i];
    UNROLL for (int w = 0; w < 4; w++) better[w] += word_of(others, w) > own;
  }
  if (better[0] + better[1] + better[2] + better[3] == k - 1) found = ordered;
  __syncthreads();
  return __uint_as_float(found >> 31 ? found ^ 1u << 31 : ~found);
}

// By one warp, which asks for many of the weights before it waits for any.
INLINE float exact_logit(const Args& args, int token) {
  constexpr int BATCH = 16;
  const uint4* const weights = args.weight + (i64)token * ROW_VECTORS;
  const uint4* const x = args.x + blockIdx.x * ROW_VECTORS;
  float sum = 0;
  for (int first = threadIdx.x % 32; first < ROW_VECTORS; first += 32 * BATCH) {
    uint4 own[BATCH];
    UNROLL for (int i = 0; i < BATCH; i++) own[i] = weights[min(first + 32 * i, ROW_VECTORS - 1)];
    UNROLL for (int i = 0; i < BATCH; i++) {
      const float product = dot(own[i], x[min(first + 32 * i, ROW_VECTORS - 1)]);
      sum += first + 32 * i < ROW_VECTORS ? product : 0;
    }
  }
  return warp_sum(sum);
}

extern "C" __global__ void __launch_bounds__(THREADS) aoquant_head_rescore(const __grid_constant__ Args args) {
  __shared__ int candidates[THREAD_TOKENS * THREADS], count;
  __shared__ uint4 keys[THREADS / 4];
  __shared__ u32 kth;
  Tokens tokens;
  pdl_launch_dependents();
  tokens.load_radii(args);
  if (threadIdx.x == 0) count = 0;
  pdl_wait();
  tokens.load_logits(args);
  const float* const bounds = args.bounds + blockIdx.x * (Config::GROUPS + 1);
  const float norm = __ldcg(bounds + Config::GROUPS);
  const float threshold = finished(kth_best(__ldcg(bounds + threadIdx.x), args.top_k, keys, kth));

  u16* const row = args.logits + (i64)blockIdx.x * Config::VOCABULARY;
  UNROLL for (int i = 0; i < THREAD_TOKENS; i++) {
    if (token_of(i) >= Config::VOCABULARY) continue;
    const bool ruled_out = finished(tokens.logit[i] + tokens.margin(i, norm)) < threshold;  // a NaN is not
    if (!ruled_out) {
      candidates[atomicAdd(&count, 1)] = token_of(i);
    } else if (Config::LOGIT_SCALE != 1 || Config::LOGIT_CAP != 0) {
      row[token_of(i)] = pair_of(finished(tokens.logit[i]), 0);
    }
  }
  __syncthreads();
  for (int i = threadIdx.x / 32; i < count; i += NUM_WARPS) {
    const float logit = finished(exact_logit(args, candidates[i]));
    if (threadIdx.x % 32 == 0) row[candidates[i]] = pair_of(logit, 0);
  }
  if (threadIdx.x == 0 && count) atomicAdd(args.rescored, count);
}
