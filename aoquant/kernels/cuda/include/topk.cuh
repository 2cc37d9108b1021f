// One warp's choice of a token's experts. Lane l holds the logits of experts l, l + 32, ... Scores become integer keys
// that sort as they do, so each choice is one or two warp maxima. Among equals the lowest expert comes first.
//
// Config: what `RouterForm` in router.py gives.
#pragma once
#include "add_rms_norm.cuh"

constexpr int NUM_EXPERTS = Config::NUM_EXPERTS, TOP_K = Config::TOP_K, LANE_EXPERTS = (NUM_EXPERTS + 31) / 32;
constexpr int NUM_LOGITS = NUM_EXPERTS + Config::SHARED_GATE, TOKEN_SLOTS = TOP_K + Config::SHARED_SLOTS;
// Whether the logits rank the experts as their scores do, and whether a key then has room for its expert.
constexpr bool BY_LOGITS = !Config::CHOICE_BIAS_BYTES && Config::NUM_GROUPS == 1;
constexpr bool SHORT_KEYS = BY_LOGITS && !Config::FLOAT32_LOGITS;
static_assert(TOP_K <= 32 && Config::NUM_GROUPS <= 32, "a lane holds one choice, and one group's score");
static_assert(NUM_EXPERTS <= 0xffff && NUM_EXPERTS % Config::NUM_GROUPS == 0);

INLINE u32 key_of(u32 bits) { return max(bits ^ (bits >> 31 ? ~0u : 1u << 31), 1u); }  // 0 is left for "taken"
INLINE float score_of(u32 key) { return __uint_as_float(key ^ (key >> 31 ? 1u << 31 : ~0u)); }
INLINE float sigmoid(float x) { return __fdividef(1, 1 + __expf(fminf(-x, 80.f) + (x - x))); }  // NaN stays NaN

template <int COUNT> INLINE u32 largest_key(const u32 (&keys)[COUNT]) {
  u32 best = 0;
  UNROLL for (int i = 0; i < COUNT; i++) best = max(best, keys[i]);
  return __reduce_max_sync(~0u, best);
}
// The largest key that is less than `limit`. The subtraction wraps those keys around to the top.
template <int COUNT> INLINE u32 largest_below(const u32 (&keys)[COUNT], u32 limit) {
  u32 best[2] = {};
  UNROLL for (int i = 0; i < COUNT; i++) best[i % 2] = max(best[i % 2], keys[i] - limit);
  return __reduce_max_sync(~0u, max(best[0], best[1])) + limit;
}
// Removes one key of the value `best`, and gives its number.
template <int COUNT> INLINE int take(u32 (&keys)[COUNT], u32 best, int lane) {
  u32 found = 0;
  UNROLL for (int i = COUNT - 1; i >= 0; i--) found = keys[i] == best ? 0xffff - (i * 32 + lane) : found;
  const int number = 0xffff - __reduce_max_sync(~0u, found);
  UNROLL for (int i = 0; i < COUNT; i++) if (i * 32 + lane == number) keys[i] = 0;
  return number;
}

// Keeps the keys of the TOP_GROUPS groups whose best two scores have the largest sums.
INLINE void keep_top_groups(u32 (&keys)[LANE_EXPERTS], int lane) {
  constexpr int SIZE = NUM_EXPERTS / Config::NUM_GROUPS;
  u32 group_keys[1] = {}, kept = 0;
  UNROLL for (int group = 0; group < Config::NUM_GROUPS; group++) {
    u32 members[LANE_EXPERTS];
    UNROLL for (int i = 0; i < LANE_EXPERTS; i++) members[i] = (u32)(i * 32 + lane) / SIZE == group ? keys[i] : 0;
    const u32 best = largest_key(members);
    take(members, best, lane);
    const float sum = score_of(best) + score_of(largest_key(members));
    if (lane == group) group_keys[0] = key_of(__float_as_uint(sum));
  }
  UNROLL for (int i = 0; i < Config::TOP_GROUPS; i++) {
    kept |= 1u << take(group_keys, largest_key(group_keys), lane);
  }
  UNROLL for (int i = 0; i < LANE_EXPERTS; i++) keys[i] = kept >> min((i * 32 + lane) / SIZE, 31) & 1 ? keys[i] : 0;
}

// It is made before pdl_wait, since it loads only weights.
struct TopK {
  const Routing& routing;
  const int lane;
  float bias[LANE_EXPERTS], choice_bias[LANE_EXPERTS], expert_scales[LANE_EXPERTS];
  float logits[LANE_EXPERTS];
  int chosen;  // in lane r, the expert of rank r

  INLINE TopK(const Routing& routing) : routing(routing), lane(threadIdx.x % 32) {
    UNROLL for (int i = 0; i < LANE_EXPERTS; i++) {
      const int expert = min(i * 32 + lane, NUM_EXPERTS - 1);
      bias[i] = value_at<Config::ROUTER_BIAS_BYTES>(routing.bias, expert, 0);
      choice_bias[i] = value_at<Config::CHOICE_BIAS_BYTES>(routing.choice_bias, expert, 0);
      expert_scales[i] = value_at<Config::EXPERT_SCALE_BYTES>(routing.expert_scales, expert, 1);
    }
  }
  INLINE bool has(int i) const { return NUM_EXPERTS % 32 == 0 || i * 32 + lane < NUM_EXPERTS; }

  INLINE void find_scores(float (&scores)[LANE_EXPERTS]) const {
    u32 keys[LANE_EXPERTS];
    UNROLL for (int i = 0; i < LANE_EXPERTS; i++) keys[i] = has(i) ? key_of(__float_as_uint(logits[i])) : 0;
    const float top = Config::SIGMOID ? 0 : score_of(largest_key(keys));
    float sum = 0;
    UNROLL for (int i = 0; i < LANE_EXPERTS; i++) {
      scores[i] = !has(i) ? 0 : Config::SIGMOID ? sigmoid(logits[i]) : __expf(logits[i] - top);
      sum += scores[i];
    }
    if (Config::SIGMOID || (BY_LOGITS && Config::NORMALIZE)) return;
    const float share = __fdividef(1, warp_sum(sum));
    UNROLL for (int i = 0; i < LANE_EXPERTS; i++) scores[i] *= share;
  }

  // `product(i)` is the dot product of the router's input with the row of the lane's expert number i.
  template <typename Product> INLINE void choose(Product product) {
    UNROLL for (int i = 0; i < LANE_EXPERTS; i++) {
      logits[i] = has(i) ? product(i) * Config::LOGIT_SCALE + bias[i] : 0;
      if (!Config::FLOAT32_LOGITS) logits[i] = low(pair_of(logits[i], 0));
    }
    float scores[LANE_EXPERTS];
    if (!BY_LOGITS) find_scores(scores);
    u32 keys[LANE_EXPERTS];
    UNROLL for (int i = 0; i < LANE_EXPERTS; i++) {
      if (SHORT_KEYS) keys[i] = (key_of(pair_of(0, logits[i])) & 0xffff0000) | (0xffff - (i * 32 + lane));
      else keys[i] = key_of(__float_as_uint(BY_LOGITS ? logits[i] : scores[i] + choice_bias[i]));
      if (!has(i)) keys[i] = 0;
    }
    if (Config::NUM_GROUPS > 1) keep_top_groups(keys, lane);
    u32 key = 0;
    chosen = 0;
    UNROLL for (int rank = 0; rank < TOP_K; rank++) {
      key = SHORT_KEYS ? largest_below(keys, key) : largest_key(keys);
      const int expert = SHORT_KEYS ? 0xffff - (key & 0xffff) : take(keys, key, lane);
      if (lane == rank) chosen = expert;
    }
  }

  INLINE float of_chosen(const float (&values)[LANE_EXPERTS]) const {
    float own = 0;
    UNROLL for (int i = 0; i < LANE_EXPERTS; i++) {
      const float value = __shfl_sync(~0u, values[i], chosen % 32);
      if (chosen / 32 == i) own = value;
    }
    return own;
  }

  // Writes the choices with their weights. The shared expert's slots follow them.
  INLINE void store(i64 token, float shared_product) const {
    float scores[LANE_EXPERTS];
    find_scores(scores);
    float weight = of_chosen(scores);
    if (Config::NORMALIZE) weight /= warp_sum(lane < TOP_K ? weight : 0) + 1e-20f;
    weight *= Config::ROUTED_SCALE * (Config::EXPERT_SCALE_BYTES ? of_chosen(expert_scales) : 1);
    const float shared_weight = Config::SHARED_GATE ? sigmoid(low(pair_of(shared_product, 0))) : 1;
    if (Config::SHARED_GATE && lane == 0) routing.shared_weights[token] = shared_weight;
    for (int slot = lane; slot < TOKEN_SLOTS; slot += 32) {
      routing.topk_ids[token * TOKEN_SLOTS + slot] = slot < TOP_K ? chosen : NUM_EXPERTS + slot - TOP_K;
      routing.topk_weights[token * TOKEN_SLOTS + slot] = slot < TOP_K ? weight : shared_weight;
    }
  }
};

// One block's BLOCK_LOGITS rows of the router, after whose last comes the shared expert's gate.
template <int BLOCK_LOGITS> struct RouterRows {
  static constexpr int WIDTH = Config::FLOAT32_WEIGHT ? 2 : 1;  // vectors for each vector of x
  uint4 rows[BLOCK_LOGITS][THREAD_VECTORS * WIDTH];
  static_assert(WIDTH == 1 || !Config::SHARED_GATE || BLOCK_LOGITS == 0, "the shared expert's gate has 16 bits");

  INLINE void load(const Routing& routing, int block) {
    UNROLL for (int j = 0; j < BLOCK_LOGITS; j++) {
      const int expert = min(block * BLOCK_LOGITS + j, NUM_LOGITS - 1);
      const uint4* row = expert < NUM_EXPERTS ? routing.weight + expert * ROW_VECTORS * WIDTH : routing.shared_gate;
      UNROLL for (int i = 0; i < THREAD_VECTORS * WIDTH; i++) {
        const int vector = i / WIDTH * THREADS + threadIdx.x;
        rows[j][i] = vector < ROW_VECTORS ? __ldcg(row + vector * WIDTH + i % WIDTH) : uint4{};
      }
    }
  }
  INLINE void offer(const Row& x, BlockDot* dots) const {
    UNROLL for (int j = 0; j < BLOCK_LOGITS; j++) {
      float sum = 0;
      UNROLL for (int i = 0; WIDTH == 1 && i < THREAD_VECTORS; i++) sum += dot(x[i], rows[j][i]);
      UNROLL for (int at = 0; WIDTH == 2 && at < 8 * THREAD_VECTORS; at++) {
        sum += value_of(x, at) * __uint_as_float(word_of(rows[j][at / 8 * WIDTH + at / 4 % WIDTH], at % 4));
      }
      dots[j].offer(sum);
    }
  }
};

// What the router reads: x, or its own norm of the residual.
struct RouterInput {
  RowNorm<Config::ROUTER_NORM> own_norm;
  Row values;
  static_assert(Config::ROUTER_NORM == NO_NORM || !Config::SHARED_GATE, "the shared expert's gate reads x");

  INLINE RouterInput(const Routing& routing) { own_norm.load(routing.norm_weight); }
  INLINE void normalize(Row& x, const AddRmsNorm& norm) {  // x too, which is the residual until then
    if (Config::ROUTER_NORM == NO_NORM) norm.normalize(x);
    UNROLL for (int i = 0; i < THREAD_VECTORS; i++) values[i] = x[i];
    own_norm.apply(values, norm.squares.last, Config::ROUTER_EPS);
    if (Config::ROUTER_NORM != NO_NORM) norm.normalize(x);
  }
};
