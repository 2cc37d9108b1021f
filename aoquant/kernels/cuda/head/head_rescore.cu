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

// Each thread brings one bound, and finds its rank. Equal bounds are ranked by their groups.
INLINE float kth_best(float own, int k, float* bounds, float& found) {
  bounds[threadIdx.x] = own;
  __syncthreads();
  int better = 0;
  for (int first = 0; first < Config::GROUPS && better < k; first += 16) {
    UNROLL for (int i = first; i < first + 16; i++) better += bounds[i] > own || (bounds[i] == own && i < threadIdx.x);
  }
  if (better == k - 1) found = own;
  __syncthreads();
  return found;
}

// By one warp.
INLINE float exact_logit(const Args& args, int token) {
  const uint4* const weights = args.weight + (i64)token * ROW_VECTORS;
  const uint4* const x = args.x + blockIdx.x * ROW_VECTORS;
  float sum = 0;
  _Pragma("unroll 8") for (int i = threadIdx.x % 32; i < ROW_VECTORS; i += 32) sum += dot(weights[i], __ldcg(x + i));
  return warp_sum(sum);
}

extern "C" __global__ void __launch_bounds__(THREADS) aoquant_head_rescore(const __grid_constant__ Args args) {
  __shared__ int candidates[THREAD_TOKENS * THREADS], count;
  __shared__ float ranked[Config::GROUPS], kth;
  Tokens tokens;
  pdl_launch_dependents();
  tokens.load_radii(args);
  if (threadIdx.x == 0) count = 0;
  pdl_wait();
  tokens.load_logits(args);
  const float* const bounds = args.bounds + blockIdx.x * (Config::GROUPS + 1);
  const float norm = __ldcg(bounds + Config::GROUPS);
  const float threshold = finished(kth_best(__ldcg(bounds + threadIdx.x), args.top_k, ranked, kth));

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
