// Latent attention for prompts on sm_90, on 64 rows by 64 keys at a time. The sums fill half of all registers, so two
// warpgroups divide the latent's values between them:
//
//   first:    | scores, softmax        | its half of the values |
//   second:   | fetches the next stage | its half of the values |      the weights pass through shared memory
#pragma once
#include "latent_work.cuh"

namespace with_wgmma {

constexpr int ROWS = 64, GROUP_THREADS = 128, GROUP_PANELS = (RANK + 127) / 128;

// Each thread of the first warpgroup leaves these for the same thread of the second.
struct Exchange {
  uint4 weights[ROWS / 16][GROUP_THREADS];
  float2 factors[GROUP_THREADS];  // its two rows' fades, and at the end their sums of weights
};

// Swizzled by 128 bytes, with 1,024 bytes from eight rows to the next eight.
INLINE u64 descriptor(u32 address) { return 1ull << 62 | 64ull << 32 | 1 << 16 | (address & 0x3ffff) >> 4; }

#define M64N64K16 "wgmma.mma_async.sync.aligned.m64n64k16.f32." HALF "." HALF " " \
  "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15," \
  "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31}, "
#define FOUR_SUMS(c, i) "+f"(c[i]), "+f"(c[i + 1]), "+f"(c[i + 2]), "+f"(c[i + 3])
#define SIXTEEN_SUMS(c, i) FOUR_SUMS(c, i), FOUR_SUMS(c, i + 4), FOUR_SUMS(c, i + 8), FOUR_SUMS(c, i + 12)

// c += a * transpose(b), with both in shared memory.
INLINE void multiply_keys(float (&c)[32], u64 a, u64 b) {
  asm volatile(M64N64K16 "%32, %33, 1, 1, 1, 0, 0;" : SIXTEEN_SUMS(c, 0), SIXTEEN_SUMS(c, 16) : "l"(a), "l"(b));
}
// c += a * b, with a in registers.
INLINE void multiply_values(float (&c)[32], const uint4& a, u64 b) {
  asm volatile(M64N64K16 "{%32,%33,%34,%35}, %36, 1, 1, 1, 1;"
               : SIXTEEN_SUMS(c, 0), SIXTEEN_SUMS(c, 16) : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b));
}
INLINE void pin_all(float (&values)[32]) {
  UNROLL for (int i = 0; i < 32; i++) pin(values[i]);
}

INLINE void score(float (&scores)[32], u32 queries, u32 keys) {
  pin(queries);  // or else all 36 descriptors would be kept in registers
  const u64 a = descriptor(queries), b = descriptor(keys);
  pin_all(scores);
  wgmma_fence();
  UNROLL for (int k = 0; k < 4 * PANELS; k++) {
    const int step = (k / 4 * PANEL_BYTES + k % 4 * 32) / 16;
    multiply_keys(scores, a + step, b + step);
  }
  wgmma_commit();
  wgmma_wait<0>();
  pin_all(scores);
}

INLINE void soften(RowSoftmax<4> (&softmax)[2], float (&scores)[32], Exchange& exchange, int first) {
  float fades[2];
  UNROLL for (int half = 0; half < 2; half++) {
    auto score = [&](int i) -> float& { return scores[i / 2 * 4 + half * 2 + i % 2]; };
    auto position = [&](int i) { return first + (int)threadIdx.x % 4 * 2 + i / 2 * 8 + i % 2; };
    fades[half] = softmax[half].soften<16>(score, position);
  }
  exchange.factors[threadIdx.x] = {fades[0], fades[1]};
  UNROLL for (int k = 0; k < ROWS / 16; k++) {
    auto pair = [&](int i) { return pair_of(scores[k * 8 + i * 2], scores[k * 8 + i * 2 + 1]); };
    exchange.weights[k][threadIdx.x] = {pair(0), pair(1), pair(2), pair(3)};
  }
}

INLINE void add_values(float (&sums)[GROUP_PANELS][32], u32 panels, const Exchange& exchange) {
  const float2 fades = exchange.factors[threadIdx.x % GROUP_THREADS];
  uint4 weights[ROWS / 16];
  UNROLL for (int k = 0; k < ROWS / 16; k++) weights[k] = exchange.weights[k][threadIdx.x % GROUP_THREADS];
  if (__any_sync(~0u, fades.x != 1 || fades.y != 1)) {
    UNROLL for (int i = 0; i < GROUP_PANELS * 32; i++) sums[i / 32][i % 32] *= i % 4 < 2 ? fades.x : fades.y;
  }
  UNROLL for (int n = 0; n < GROUP_PANELS; n++) pin_all(sums[n]);
  const u64 b = descriptor(panels);
  wgmma_fence();
  UNROLL for (int i = 0; i < ROWS / 16 * GROUP_PANELS; i++) {
    const int k = i / GROUP_PANELS, n = i % GROUP_PANELS;
    multiply_values(sums[n], weights[k], b + (n * PANEL_BYTES + k * 16 * 128) / 16);
  }
  wgmma_commit();
  wgmma_wait<0>();
  UNROLL for (int n = 0; n < GROUP_PANELS; n++) pin_all(sums[n]);
}

// The second warpgroup's threads each take one row of each of a stage's pages.
struct Fetcher {
  const u16* pages[ROWS / PAGE_SIZE];

  INLINE int row() const { return threadIdx.x % GROUP_THREADS / 8; }
  INLINE void look_up(const Work& work, int first) {
    UNROLL for (int i = 0; i < ROWS / PAGE_SIZE; i++) pages[i] = work.page(first + i * PAGE_SIZE + row());
  }
  INLINE void fetch(const Args& args, const Work& work, u32 stage, int first) {
    UNROLL for (int i = 0; i < ROWS / PAGE_SIZE; i++) {
      const int at = i * PAGE_SIZE + row();
      fetch_row(stage, at, work.key(args, pages[i], first + at), args.queries);
    }
    look_up(work, first + ROWS);
  }
};

INLINE void attend(const Args& args, const Work& work, u8* shared) {
  const u32 queries = smem_address(shared), stages = queries + STAGE_BYTES;
  Exchange& exchange = *(Exchange*)(shared + 3 * STAGE_BYTES);
  const int group = __shfl_sync(~0u, threadIdx.x / GROUP_THREADS, 0);
  const int row = threadIdx.x % GROUP_THREADS / 32 * 16 + threadIdx.x % 32 / 4;
  RowSoftmax<4> softmax[2] = {work.token_of(args, row), work.token_of(args, row + 8)};
  Fetcher fetcher;
  fetcher.look_up(work, 0);

  pdl_wait();
  if (work.end && group == 0) {
    UNROLL for (int i = 0; i < ROWS; i += 16) {
      fetch_row(queries, i + fetcher.row(), work.query(args, i + fetcher.row()), args.queries);
    }
  }
  if (work.end && group == 1) fetcher.fetch(args, work, stages, 0);

  float sums[GROUP_PANELS][32] = {};
  _Pragma("unroll 1") for (int first = 0, stage = 0; first < work.end; first += ROWS, stage ^= 1) {
    wait_for_copies();
    fence_proxy_async();
    __syncthreads();
    if (group == 0) {
      float scores[32] = {};
      score(scores, queries, stages + stage * STAGE_BYTES);
      soften(softmax, scores, exchange, first);
    } else if (first + ROWS < work.end) {
      fetcher.fetch(args, work, stages + (stage ^ 1) * STAGE_BYTES, first + ROWS);
    }
    __syncthreads();
    add_values(sums, stages + stage * STAGE_BYTES + group * GROUP_PANELS * PANEL_BYTES, exchange);
  }

  __syncthreads();
  if (group == 0) exchange.factors[threadIdx.x] = {softmax[0].total(), softmax[1].total()};
  __syncthreads();
  const float2 totals = exchange.factors[threadIdx.x % GROUP_THREADS];
  UNROLL for (int i = 0; i < 2 * GROUP_PANELS; i++) {
    work.store(args, sums[i / 2], i % 2, row + i % 2 * 8, group * GROUP_PANELS + i / 2, i % 2 ? totals.y : totals.x);
  }
}

}  // namespace with_wgmma
