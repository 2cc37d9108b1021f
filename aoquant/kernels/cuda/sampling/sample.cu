// Sampling a token for each row of logits, with no sort. blockIdx.y is a row. The reference is torch_sampling.py.
//
// The tokens run a race (Gumbel-max), in which each has the score `logit * scale + noise`.
//
//   all of a row's blocks    a warp takes a tile of 256 tokens, and notes its best logit and its winner
//            │
//   the last one to finish   min-p and top-k give a floor, the lowest logit that is kept
//            ▼
//     ┌─▶ the tiles whose winners lie below the floor race again, and the best of all winners is the candidate
//     │      │
//     └── top-p: if the tokens above the candidate hold enough of the probability, the floor moves past it
//
// The noise stays the same, so this finds the winner among the kept tokens, in 1 + ln(1 / top_p) rounds on average.
// Sums have a fixed order and atomics are on integers, so the result depends on nothing but the row.
#include "ptx.cuh"
#include "row.cuh"  // `Row`, from its declaration in Python

constexpr int THREADS = Config::THREADS, WARPS = THREADS / 32, TILE = Config::TILE, PER_LANE = 8;
constexpr int DIGIT_BITS = 11, BINS = 1 << DIGIT_BITS;
constexpr float LARGEST = 3.4028235e38f;
static_assert(WARPS == 32 && TILE == 32 * PER_LANE && BINS == 2 * THREADS);

using Logit = Select<Config::FP32, float, u16>::type;

// A tile's best logit, which is infinite if any is NaN, and its winner. A winning logit of -inf stands for no winner.
struct alignas(16) Tile {
  float best, logit, noise;
  u32 token;
};

INLINE float infinity() { return __uint_as_float(0x7f800000); }

// Keys are integers in the order of their floats.
INLINE u32 key_of(float value) {
  const u32 bits = __float_as_uint(__fadd_rn(value, 0));  // -0 ties with 0
  return bits >> 31 ? ~bits : bits | 1u << 31;
}
INLINE float value_of(u32 key) { return __uint_as_float(key >> 31 ? key ^ 1u << 31 : ~key); }

// ---- reductions over the block, whose results every thread gets ----

__shared__ u32 offers[WARPS];
__shared__ int warp_counts[WARPS], counts[BINS];

// Each warp offers a value, and lane i gets that of warp i.
INLINE u32 exchange_warps(u32 value) {
  if (threadIdx.x % 32 == 0) offers[threadIdx.x / 32] = value;
  __syncthreads();
  value = offers[threadIdx.x % 32];
  __syncthreads();
  return value;
}
INLINE u32 block_max(u32 value) { return __reduce_max_sync(~0u, exchange_warps(__reduce_max_sync(~0u, value))); }
INLINE float block_sum(float value) {
  return warp_sum(__uint_as_float(exchange_warps(__float_as_uint(warp_sum(value)))));
}

// The sum over the threads after this one.
INLINE int block_sum_after(int value) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  int sum = value;
  UNROLL for (int distance = 1; distance < 32; distance *= 2) {
    const int other = __shfl_down_sync(~0u, sum, distance);
    if (lane + distance < 32) sum += other;
  }
  if (lane == 0) warp_counts[warp] = sum;
  __syncthreads();
  return sum - value + (int)warp_sum(lane > warp ? warp_counts[lane] : 0);
}

// ---- one row's logits and noise ----

INLINE u64 splitmix64(u64 value) {
  value += 0x9e3779b97f4a7c15;
  value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9;
  value = (value ^ value >> 27) * 0x94d049bb133111eb;
  return value ^ value >> 31;
}

INLINE float gumbel(u64 key, u32 token) {
  u32 bits = token * 0x9e3779b1 + (u32)key;
  bits = (bits ^ bits >> 16) * 0x7feb352d;
  bits = (bits ^ bits >> 15 ^ (u32)(key >> 32)) * 0x846ca68b;
  const float u = fminf(((bits >> 1) + 0.5f) * 0x1p-31f, 1 - 0x1p-24f);
  // Rare tokens win where u is near 0, and there the fast logarithm of 1 - u is too coarse.
  return -__logf(u < 1 / 64.f ? u * (1 + u * (1 / 2.f + u * (1 / 3.f))) : -__logf(1 - u));
}

INLINE float widen(float logit) { return logit; }
INLINE float widen(u16 logit) { return low(logit); }

struct Logits {
  Row row;
  const Logit* from;
  int vocabulary;
  bool bans_ends;
  u64 noise_key;

  INLINE int num_tiles() const { return (vocabulary + TILE - 1) / TILE; }

  // This lane's part of a tile, after the penalty and the bans. NaN becomes +inf, and what lies past the row -inf.
  INLINE void load(int tile, float (&x)[PER_LANE]) const {
    const int first = tile * TILE + threadIdx.x % 32 * PER_LANE;
    const u64 flags = row.flags && first < vocabulary ? *(const u64*)(row.flags + first) : 0;
    if (__builtin_expect(first + PER_LANE <= vocabulary && (u64)from % 16 == 0, 1)) {
      struct alignas(16) Vector { Logit each[PER_LANE]; };
      const Vector vector = *(const Vector*)(from + first);
      UNROLL for (int i = 0; i < PER_LANE; i++) x[i] = widen(vector.each[i]);
    } else {
      UNROLL for (int i = 0; i < PER_LANE; i++) x[i] = first + i < vocabulary ? widen(from[first + i]) : -infinity();
    }
    UNROLL for (int i = 0; i < PER_LANE; i++) x[i] = fminf(x[i], infinity());
    if (__builtin_expect(!flags, 1)) return;
    UNROLL for (int i = 0; i < PER_LANE; i++) {
      const u32 own = x[i] <= LARGEST ? flags >> 8 * i : 0;
      if (own & Config::SEEN) x[i] = fminf(x[i] < 0 ? x[i] * row.penalty : x[i] / row.penalty, LARGEST);
      if (own & Config::END && bans_ends) x[i] = -infinity();
    }
  }

  // Taking `best` off first keeps the noise that decides a tie from being rounded away at a low temperature.
  INLINE float score(float logit, float best, float noise) const {
    return row.scale ? (logit - best) * row.scale + noise : logit;
  }

  // A warp's race among the tokens of a tile that reach `floor`. The lowest id wins a tie.
  INLINE void race(int tile, float floor, Tile* result) const {
    float x[PER_LANE];
    load(tile, x);
    float best = x[0];
    UNROLL for (int i = 1; i < PER_LANE; i++) best = fmaxf(best, x[i]);
    best = value_of(__reduce_max_sync(~0u, key_of(best)));
    const u32 first = tile * TILE + threadIdx.x % 32 * PER_LANE;
    Tile own = {best, -infinity(), 0, first};
    bool leads = false;
    if (row.scale && best >= floor) {
      float own_score = -infinity();
      UNROLL for (int i = 0; i < PER_LANE; i++) {
        const float noise = gumbel(noise_key, first + i), found = score(x[i], best, noise);
        if (x[i] >= floor && found > own_score) {
          own = {best, x[i], noise, first + i};
          own_score = found;
        }
      }
      leads = key_of(own_score) == __reduce_max_sync(~0u, key_of(own_score));
    } else {  // greedy, or no token takes part
      UNROLL for (int i = PER_LANE - 1; i >= 0; i--) {
        if (x[i] == best) own.token = first + i;
        leads |= x[i] == best;
      }
      if (!row.scale) own.logit = best;
    }
    const u32 winner = ~__reduce_max_sync(~0u, leads ? ~own.token : 0u);
    if (own.token == winner) *result = own;
  }

  // Calls `visit` with each logit of the tiles that reach `floor`, shared out over the block.
  template <typename Visit> INLINE void scan(const Tile* tiles, float floor, Visit visit) const {
    for (int tile = threadIdx.x / 32; tile < num_tiles(); tile += WARPS) {
      if (tiles[tile].best < floor) continue;
      float x[PER_LANE];
      load(tile, x);
      UNROLL for (int i = 0; i < PER_LANE; i++) visit(x[i]);
    }
  }
};

// ---- the last block's work ----

// Radix select: raises `floor` until only the `top_k` largest logits or tiles' bests, and their ties, reach it.
// No key is above `best`, and those of unequal values are at least 2^`spacing` apart.
template <bool OF_TILES>
INLINE u32 radix_select(const Logits& logits, const Tile* tiles, u32 floor, u32 best, int spacing) {
  const int k = logits.row.top_k, lower = 2 * threadIdx.x, upper = lower + 1;
  for (int shift = max(32 - __clz(best - floor) - DIGIT_BITS, 0);; shift = max(shift - DIGIT_BITS, 0)) {
    counts[lower] = counts[upper] = 0;
    __syncthreads();
    const float lowest = value_of(floor);
    const auto count = [&](float value) {
      if (value >= lowest) atomicAdd(&counts[min((key_of(value) - floor) >> shift, BINS - 1u)], 1);
    };
    if constexpr (OF_TILES) {
      for (int tile = threadIdx.x; tile < logits.num_tiles(); tile += THREADS) count(tiles[tile].best);
    } else {
      logits.scan(tiles, lowest, count);
    }
    __syncthreads();
    const int from_upper = block_sum_after(counts[lower] + counts[upper]) + counts[upper];
    floor += block_max(from_upper >= k ? upper : from_upper + counts[lower] >= k ? lower : 0) << shift;
    if (shift <= spacing) return floor;
  }
}

INLINE float top_k_floor(const Logits& logits, const Tile* tiles, float best) {
  const int spacing = Config::FP32 || logits.row.penalty != 1 ? 0 : BF16 ? 16 : 13;
  u32 floor = key_of(-LARGEST);
  // The k best tiles have k logits that reach the worst of their bests, which rules out most of the other tiles.
  if (logits.row.top_k <= logits.num_tiles()) floor = radix_select<true>(logits, tiles, floor, key_of(best), 16);
  return value_of(radix_select<false>(logits, tiles, floor, key_of(best), spacing));
}

// The tile with the winner among the tokens that reach `floor`.
INLINE Tile race_row(const Logits& logits, Tile* tiles, float best, float floor) {
  for (int tile = threadIdx.x / 32; tile < logits.num_tiles(); tile += WARPS) {
    const bool again = tiles[tile].best >= floor && tiles[tile].logit < floor;
    __syncwarp();
    if (again) logits.race(tile, floor, tiles + tile);
  }
  __syncthreads();
  u32 own_key = 0, own_tile = 0;
  for (int tile = threadIdx.x; tile < logits.num_tiles(); tile += THREADS) {
    const Tile each = tiles[tile];
    const u32 key = each.logit >= floor ? key_of(logits.score(each.logit, best, each.noise)) : 0;
    if (key > own_key) {
      own_key = key;
      own_tile = tile;
    }
  }
  const u32 top = block_max(own_key);
  return tiles[~block_max(own_key == top ? ~own_tile : 0)];
}

struct Masses {
  float from_floor, above_candidate;
};

// Sums of probabilities, with that of the best token as the unit.
INLINE Masses weigh(const Logits& logits, const Tile* tiles, float best, float floor, float candidate) {
  Masses own = {0, 0};
  logits.scan(tiles, floor, [&](float logit) {
    const float weight = __expf((logit - best) * logits.row.scale);
    if (logit >= floor) own.from_floor += weight;
    if (logit > candidate) own.above_candidate += weight;
  });
  return {block_sum(own.from_floor), block_sum(own.above_candidate)};
}

// The row's token, or NOT_FINITE.
INLINE int choose(const Logits& logits, const Tile* noted) {
  extern __shared__ Tile tiles[];
  u32 own = 0;
  for (int tile = threadIdx.x; tile < logits.num_tiles(); tile += THREADS) {
    const uint4 words = __ldcg((const uint4*)(noted + tile));
    tiles[tile] = {__uint_as_float(words.x), __uint_as_float(words.y), __uint_as_float(words.z), words.w};
    own = max(own, key_of(__uint_as_float(words.x)));
  }
  const float best = value_of(block_max(own));
  if (fabsf(best) > LARGEST) return Config::NOT_FINITE;
  const float top_k = logits.row.top_k ? top_k_floor(logits, tiles, best) : -LARGEST;
  float floor = fmaxf(top_k, best - logits.row.min_gap);
  float total = 0;  // the mass that top-k keeps, once the first round has found it
  while (true) {
    const Tile winner = race_row(logits, tiles, best, floor);
    if (logits.row.top_p >= 1 || winner.logit == best) return winner.token;
    const Masses masses = weigh(logits, tiles, best, total ? winner.logit : top_k, winner.logit);
    if (!total) total = masses.from_floor;
    if (masses.above_candidate < logits.row.top_p * total) return winner.token;
    floor = value_of(key_of(winner.logit) + 1);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) aoquant_sample(const __grid_constant__ Args args) {
  __shared__ bool is_last;
  pdl_wait();
  Row* const stored = (Row*)args.rows + blockIdx.y;
  const Row row = *stored;
  const int position = row.position + args.steps;
  const Logit* const from = (const Logit*)args.logits + blockIdx.y * args.stride;
  const u64 noise_key = splitmix64(splitmix64(row.seed) + position);
  const Logits logits = {row, from, args.vocabulary, position < row.ends_from, noise_key};
  Tile* const noted = (Tile*)args.tiles + (i64)blockIdx.y * logits.num_tiles();

  // Top-k leaves few tiles, so with it they race only once it is known which.
  for (int tile = blockIdx.x * WARPS + threadIdx.x / 32; tile < logits.num_tiles(); tile += gridDim.x * WARPS) {
    logits.race(tile, row.top_k ? infinity() : -LARGEST, noted + tile);
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    __threadfence();
    is_last = is_last_block(&stored->blocks_done, gridDim.x);
  }
  __syncthreads();
  if (!is_last) return;

  const int token = choose(logits, noted);
  if (threadIdx.x != 0) return;
  args.reported[blockIdx.y] = token;
  args.tokens[blockIdx.y] = max(token, 0);
  if (row.flags) row.flags[max(token, 0)] |= Config::SEEN;
}
