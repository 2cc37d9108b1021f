// One row of the residual stream: add the terms that are outstanding, then apply an RMS norm. Before an MoE block,
// go on to route the row:
//
//   blocks:  | experts 0 to 7 | experts 8 to 15 | ... | the last experts, the shared expert's gate |
//
// Each block norms the row for itself and finds its own logits. The last one to finish chooses among them all.
//
// WIDTH: of a row, a multiple of 8.  TERMS: 0 to 2.  WEIGHTED: the first term is multiplied by the row's share.
// EXPERTS: 0 for no routing.  TOP_K: at most 32.  SHARED: there is a gate.  OWN: logits a block.
// NORMALIZE: the chosen experts' shares add up to 1.  CUTS: the shared expert is listed as this many more choices.
#include "rms.cuh"

struct Args {  // stream.py writes it, field for field
  i64 rows;
  const uint4 *x, *terms[2];
  const float* term_shares;
  const uint4* weight;
  uint4 *sum, *y;
  const uint4 *router, *gate;
  float* logits;  // [rows, LOGITS]
  u32* finished;  // [rows], zero between launches
  i64* ids;
  float *shares, *gate_shares;
};

constexpr int WARPS = 8, THREADS = WARPS * 32, PIECES = WIDTH / 8, HOLD = (PIECES + THREADS - 1) / THREADS;

constexpr int LOGITS = EXPERTS + SHARED, BLOCKS = EXPERTS ? (LOGITS + OWN - 1) / (OWN + !OWN) : 1;  // of a row

#if EXPERTS
// One warp picks the largest logits, the lowest expert first among equals.
INLINE void choose(const Args& args, int row, int lane) {
  constexpr int EACH = (LOGITS + 31) / 32;
  i64* const ids = args.ids + row * (TOP_K + CUTS);
  float* const shares = args.shares + row * (TOP_K + CUTS);
  float logits[EACH];
  u32 keys[EACH];  // a logit's 16 bits, made to sort as an integer, then the expert
  UNROLL for (int i = 0; i < EACH; i++) {
    const int expert = i * 32 + lane;
    logits[i] = expert < LOGITS ? __ldcg(args.logits + row * LOGITS + expert) : 0;
    const u32 bits = pair_of(0, logits[i]);
    keys[i] = expert < EXPERTS ? (bits ^ (bits >> 31 ? 0xffff0000 : 0x80000000)) | (0xffff - expert) : 0;
    if (SHARED && expert == EXPERTS) {
      const float share = args.gate_shares[row] = 1 / (1 + __expf(-logits[i]));
      UNROLL for (int j = 0; j < CUTS; j++) ids[TOP_K + j] = EXPERTS + j, shares[TOP_K + j] = share;
    }
  }
  u32 chosen = 0;
  UNROLL for (int place = 0; place < TOP_K; place++) {
    u32 best = 0;
    UNROLL for (int i = 0; i < EACH; i++) best = max(best, keys[i]);
    best = __reduce_max_sync(~0u, best);
    UNROLL for (int i = 0; i < EACH; i++) if (keys[i] == best) keys[i] = 0;
    if (lane == place) chosen = best;
  }
  const float logit = high(chosen ^ (chosen >> 31 ? 0x80000000 : 0xffff0000)), top = __shfl_sync(~0u, logit, 0);
  const float share = lane < TOP_K ? __expf(logit - top) : 0;
  float total = share;
  UNROLL for (int i = 0; !NORMALIZE && i < EACH; i++) if (keys[i]) total += __expf(logits[i] - top);
  total = sum_of_lanes(total);
  if (lane < TOP_K) ids[lane] = 0xffff - (chosen & 0xffff), shares[lane] = share / total;
}
#endif

extern "C" __global__ void __launch_bounds__(THREADS) run(const __grid_constant__ Args args) {
  __shared__ float partial[OWN + 1][WARPS];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, row = blockIdx.x / BLOCKS, block = blockIdx.x % BLOCKS;
  let_next_start();
  if (row >= args.rows) return keep_place();
  auto load = [&](uint4 (&to)[HOLD], const uint4* from, i64 its_row) {
    UNROLL for (int i = 0; i < HOLD; i++) {
      const int piece = i * THREADS + threadIdx.x;
      to[i] = piece < PIECES ? __ldcg(from + its_row * PIECES + piece) : uint4{};
    }
  };
  auto store = [&](uint4* to, const uint4 (&from)[HOLD]) {
    UNROLL for (int i = 0; i < HOLD; i++) {
      const int piece = i * THREADS + threadIdx.x;
      if (block == 0 && piece < PIECES) to[(i64)row * PIECES + piece] = from[i];
    }
  };
  auto offer_dot = [&](int slot, const uint4 (&a)[HOLD], const uint4 (&b)[HOLD]) {
    float sum = 0;
    UNROLL for (int i = 0; i < HOLD; i++) sum += dot(a[i], b[i]);
    sum = sum_of_lanes(sum);
    if (lane == 0) partial[slot][warp] = sum;
  };
  auto total = [&](int slot) {
    float sum = 0;
    UNROLL for (int w = 0; w < WARPS; w++) sum += partial[slot][w];
    return sum;
  };

  uint4 weight[HOLD], x[HOLD], terms[2][HOLD] = {};
  load(weight, args.weight, 0);
#if EXPERTS
  uint4 router[OWN][HOLD];
  UNROLL for (int j = 0; j < OWN; j++) {
    const int expert = min(block * OWN + j, LOGITS - 1);
    load(router[j], expert < EXPERTS ? args.router : args.gate, expert < EXPERTS ? expert : 0);
  }
#endif
  wait_for_inputs();
  load(x, args.x, row);
  if (TERMS > 0) {
    load(terms[0], args.terms[0], row);
    if (TERMS > 1) load(terms[1], args.terms[1], row);
    const float share = WEIGHTED ? __ldcg(args.term_shares + row) : 1;
    UNROLL for (int i = 0; i < HOLD; i++) {
      auto added = [&](int w) {
        const u32 base = word_of(x[i], w), first = word_of(terms[0][i], w), second = word_of(terms[1][i], w);
        return pair_of(low(base) + share * low(first) + low(second), high(base) + share * high(first) + high(second));
      };
      x[i] = {added(0), added(1), added(2), added(3)};
    }
    store(args.sum, x);
  }
  offer_dot(OWN, x, x);
  __syncthreads();
  const float scale = rms_scale(total(OWN), WIDTH);
  UNROLL for (int i = 0; i < HOLD; i++) x[i] = normed(x[i], scale, weight[i]);
  store(args.y, x);

#if EXPERTS
  UNROLL for (int j = 0; j < OWN; j++) offer_dot(j, x, router[j]);
  __syncthreads();
  if (warp > 0) return;
  const int expert = block * OWN + lane;
  if (lane < OWN && expert < LOGITS) args.logits[row * LOGITS + expert] = low(pair_of(total(lane), 0));
  __threadfence();
  __syncwarp();
  if (LOGITS > OWN) {
    if (!__shfl_sync(~0u, lane == 0 && is_last_block(args.finished + row, BLOCKS), 0)) return;
    __syncwarp();
  }
  choose(args, row, lane);
#endif
}
