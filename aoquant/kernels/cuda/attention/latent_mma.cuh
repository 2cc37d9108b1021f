// Latent attention with mma.sync, on 32 rows by 32 keys at a time. The warps divide each phase differently:
//
//   scores:    16 rows by a quarter of the WIDTH, so that a warp's queries stay in registers
//   softmax:   4 rows, whose quarters it adds
//   values:    all rows by 64 of the latent's values
//
// The queries pass through the second stage. With PDL, what earlier steps cached of the first is fetched early.
#pragma once
#include "latent_work.cuh"

namespace with_mma {

constexpr int ROWS = 32, PITCH = ROWS + 8;  // the pitch avoids bank conflicts

struct Exchange {
  float scores[4][ROWS][PITCH];
  u16 weights[ROWS][PITCH];
  float fades[ROWS];
  RowSoftmax<8> softmaxes[THREADS];  // which the registers have no room for
};

struct Scorer {
  int first_row, quarter, lane;
  u32 queries[PANELS][4];  // a quarter is 16 columns of each panel

  INLINE void load(u32 matrix) {
    UNROLL for (int k = 0; k < PANELS; k++) {
      const uint4 q = ldmatrix_x4(swizzled(matrix, first_row + lane % 16, quarter * 2 + lane / 16) + k * PANEL_BYTES);
      UNROLL for (int i = 0; i < 4; i++) queries[k][i] = word_of(q, i);
    }
  }

  // Of the sixteen keys from `first`.
  INLINE void score(u32 keys, int first, Exchange& exchange) const {
    float scores[2][4] = {};
    const u32 from = swizzled(keys, lane / 16 * 8 + lane % 8, quarter * 2 + lane / 8 % 2) + first * 128;
    UNROLL for (int k = 0; k < PANELS; k++) {
      const uint4 b = ldmatrix_x4(from + k * PANEL_BYTES);
      mma(scores[0], queries[k], b.x, b.y);
      mma(scores[1], queries[k], b.z, b.w);
    }
    UNROLL for (int i = 0; i < 4; i++) {
      float* const to = exchange.scores[quarter][first_row + i % 2 * 8 + lane / 4] + first + i / 2 * 8 + lane % 4 * 2;
      *(float2*)to = {scores[i / 2][i % 2 * 2], scores[i / 2][i % 2 * 2 + 1]};
    }
  }
};

INLINE void soften(Exchange& exchange, int first) {
  RowSoftmax<8> softmax = exchange.softmaxes[threadIdx.x];
  const int row = threadIdx.x / 8, column = threadIdx.x % 8 * 4;
  float scores[4] = {};
  UNROLL for (int quarter = 0; quarter < 4; quarter++) {
    const float4 part = *(const float4*)(exchange.scores[quarter][row] + column);
    scores[0] += part.x;
    scores[1] += part.y;
    scores[2] += part.z;
    scores[3] += part.w;
  }
  auto score = [&](int i) -> float& { return scores[i]; };
  const float fade = softmax.soften<4>(score, [&](int i) { return first + column + i; });
  *(uint2*)(exchange.weights[row] + column) = {pair_of(scores[0], scores[1]), pair_of(scores[2], scores[3])};
  if (column == 0) exchange.fades[row] = fade;
  exchange.softmaxes[threadIdx.x] = softmax;
}

INLINE void add_values(float (&sums)[2][32], u32 panel, const Exchange& exchange, int lane) {
  UNROLL for (int i = 0; i < 4; i++) {
    const float fade = exchange.fades[i * 8 + lane / 4];
    UNROLL for (int j = 0; j < 16; j++) sums[i / 2][j / 2 * 4 + i % 2 * 2 + j % 2] *= fade;
  }
  UNROLL for (int k = 0; k < ROWS; k += 16) {
    u32 a[2][4];
    UNROLL for (int m = 0; m < 2; m++) {
      const uint4 weights = ldmatrix_x4(smem_address(exchange.weights[m * 16 + lane % 16] + k + lane / 16 * 8));
      UNROLL for (int i = 0; i < 4; i++) a[m][i] = word_of(weights, i);
    }
    UNROLL for (int n = 0; n < 8; n += 2) {
      const uint4 b = ldmatrix_x4_trans(swizzled(panel, lane % 16, n + lane / 16) + k * 128);
      UNROLL for (int m = 0; m < 2; m++) {
        mma(sums[m] + n * 4, a[m], b.x, b.y);
        mma(sums[m] + n * 4 + 4, a[m], b.z, b.w);
      }
    }
  }
}

INLINE void attend(const Args& args, const Work& work, u8* shared) {
  const u32 stages = smem_address(shared);
  Exchange& exchange = *(Exchange*)(shared + 2 * STAGE_BYTES);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32, row = threadIdx.x / 8;
  exchange.softmaxes[threadIdx.x] = work.token_of(args, row);
  const RowSource first_key = work.key(args, work.page(work.begin + row), work.begin + row);
  const u16* page = work.page(work.begin + ROWS + row);
  const bool early = work.begin + row < work.settled || !first_key.exists;
  if (early) fetch_row(stages, row, first_key, args.queries);

  pdl_wait();
  if (!early) fetch_row(stages, row, first_key, args.queries);
  fetch_row(stages + STAGE_BYTES, row, work.query(args, row), args.queries);
  wait_for_copies();
  __syncthreads();
  Scorer scorer = {warp % 2 * 16, warp / 2, lane};
  scorer.load(stages + STAGE_BYTES);

  float sums[2][32] = {};
  for (int first = work.begin, stage = 0; first < work.end; first += ROWS, stage ^= 1) {
    cp_async_wait<0>();
    __syncthreads();
    if (first + ROWS < work.end) {
      fetch_row(stages + (stage ^ 1) * STAGE_BYTES, row, work.key(args, page, first + ROWS + row), args.queries);
      cp_async_commit();
      page = work.page(first + 2 * ROWS + row);
    }
    UNROLL for (int key = 0; key < ROWS; key += 16) scorer.score(stages + stage * STAGE_BYTES, key, exchange);
    __syncthreads();
    soften(exchange, first);
    __syncthreads();
    if (warp * 64 < RANK) add_values(sums, stages + stage * STAGE_BYTES + warp * PANEL_BYTES, exchange, lane);
  }

  // The scores' memory is free by now, while slower warps may still be reading the fades.
  float* const totals = exchange.scores[0][0];
  const RowSoftmax<8> softmax = exchange.softmaxes[threadIdx.x];
  const float total = softmax.total();
  if (lane % 8 == 0) totals[row] = total;
  if (!Config::TILED && lane % 8 == 0 && row < work.num_rows) {
    args.log_sums[work.part(args, row)] = softmax.top + log2f(total);
  }
  __syncthreads();
  UNROLL for (int i = 0; i < 4; i++) {
    work.store(args, sums[i / 2], i % 2, i * 8 + lane / 4, warp, totals[i * 8 + lane / 4]);
  }
}

}  // namespace with_mma
