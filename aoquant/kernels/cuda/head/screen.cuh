// Logits from an int8 copy of the head become exact wherever that could matter to a top-k.
//
//   logit - margin <= the float head's logit <= logit + margin          margin = |x| * radius + the roundings
//
//   head_bounds    the best lower bound in each of GROUPS groups of tokens
//   head_rescore   k tokens reach the k-th best of those, so a token whose upper bound is below it is not in the top-k,
//                  and neither is its rough logit. Every other token is scored again, from the float head.
//
// A block has one row and one group. Groups are interleaved, since the likely tokens have neighbouring ids.
//
// Config: HIDDEN_SIZE, VOCABULARY, GROUPS.  LOGIT_SCALE, LOGIT_CAP (or 0): what the model does to its head's output.
#pragma once
#include "rms.cuh"

constexpr int THREADS = Config::GROUPS, NUM_WARPS = THREADS / 32, ROW_VECTORS = Config::HIDDEN_SIZE / 8;
constexpr int RUN = 16;  // neighbouring tokens of one group
constexpr int THREAD_TOKENS = (Config::VOCABULARY + Config::GROUPS * THREADS - 1) / (Config::GROUPS * THREADS);
constexpr float EPSILON = BF16 ? 1.f / 128 : 1.f / 1024;
static_assert(Config::HIDDEN_SIZE % 8 == 0 && THREADS % 32 == 0 && (THREADS & (THREADS - 1)) == 0);

INLINE float minus_infinity() { return low<true>(0xff80); }

// The i-th token of this thread, which may be past the vocabulary's end.
INLINE int token_of(int i) {
  const int index = i * THREADS + threadIdx.x;
  return (index / RUN * Config::GROUPS + blockIdx.y) * RUN + index % RUN;
}

// A thread's tokens. The radii are weights, and so can be loaded before the wait for the kernel before.
struct Tokens {
  float radius[THREAD_TOKENS], logit[THREAD_TOKENS];

  INLINE void load_radii(const Args& args) {
    UNROLL for (int i = 0; i < THREAD_TOKENS; i++) {
      radius[i] = token_of(i) < Config::VOCABULARY ? args.radii[token_of(i)] : 0;
    }
  }
  INLINE void load_logits(const Args& args) {
    const u16* const row = args.logits + (i64)blockIdx.x * Config::VOCABULARY;
    UNROLL for (int i = 0; i < THREAD_TOKENS; i++) {
      logit[i] = token_of(i) < Config::VOCABULARY ? low(__ldcg(row + token_of(i))) : 0;
    }
  }
  // Each logit was rounded by at most half of EPSILON, or in float16 by half of the smallest step.
  INLINE float margin(int i, float norm) const {
    const float error = norm * radius[i];
    return error + 1.01f * EPSILON * (fabsf(logit[i]) + error) + 1.2e-7f;
  }
};
