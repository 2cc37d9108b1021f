// The main loop of gemm.cu: decode records into registers, and multiply them with N rows of x from the ring.
#pragma once
#include "gemm.cuh"

using Sum = Select<Config::QUANTIZED_X && Config::ELEMENT == INT8, int, float>::type;
using Acc = Sum;

constexpr int STEPS = Config::QUANTIZED_X ? 4 : 8;  // a record; each takes 32 bytes of a row of x
// With few rows there are fewer sums to scale than weights.
constexpr bool SCALED_AFTER = Config::GROUP_SIZE && Config::BLOCK_M <= 16;

// A lane's view of its warp's records, read from shared memory as the steps come to need it.
struct Operands {
  Codes codes[Config::WARP_TILES];
  Group groups[Config::WARP_TILES];

  INLINE void get(u32 (&a)[Config::WARP_TILES][4], const u8* records, int step, int lane) {
    UNROLL for (int tile = 0; tile < Config::WARP_TILES; tile++) {
      if (step % (STEPS / 2) == 0) codes[tile].load(records + tile * W_TILE, step / (STEPS / 2), lane);
      if (Config::QUANTIZED_X) {
        UNROLL for (int i = 0; i < 4; i++) a[tile][i] = codes[tile].word(2 * step + i / 2, i % 2);
      } else {
        if (step % GROUP_STEPS == 0) groups[tile].load(records + tile * W_TILE, step / GROUP_STEPS, lane);
        decode<!SCALED_AFTER>(a[tile], codes[tile], groups[tile], step);
      }
    }
  }
};

template <int N> INLINE void wgmma(Sum (&sums)[N / 2], const u32 (&a)[4], u64 descriptor);
#include "wgmma.cuh"  // written by compiler.py, because an instruction must name each of its registers

// Steps are issued in runs of RUN. One run is decoded while the tensor cores work on the run before.
template <int N> INLINE void multiply_wgmma(Sum (&sums)[Config::WARP_TILES][N / 2], Ring& ring, int records, int warp, int lane) {
  constexpr u64 SWIZZLED_128 = 1ull << 62 | 64ull << 32 | 1 << 16;
  auto pin_sums = [&] {
    UNROLL for (int i = 0; i < Config::WARP_TILES * N / 2; i++) pin(sums[i / (N / 2)][i % (N / 2)]);
  };
  pin_sums();
  u32 behind = 0;  // the barrier of the stage that the last run may still be reading
  const int team = team_of(warp), own = records_of(warp);
  _Pragma("unroll 1") for (int record = team; record < records; record += Config::K_SLICES, ring.advance()) {
    mbarrier_wait(ring.full(), ring.lap);
    if (!Config::USE_TMA) fence_proxy_async();
    const u64 descriptor = SWIZZLED_128 | ((ring.x() + team * X_RECORD) & 0x3ffff) >> 4;
    Operands operands;
    UNROLL for (int run = 0; run < STEPS / Config::WGMMA_BATCH; run++) {
      u32 a[Config::WGMMA_BATCH][Config::WARP_TILES][4];
      wgmma_wait<1>();
      if (run == 1) mbarrier_arrive_if(behind, record >= Config::K_SLICES);
      UNROLL for (int i = 0; i < Config::WGMMA_BATCH; i++) {
        operands.get(a[i], ring.records() + own, run * Config::WGMMA_BATCH + i, lane);
      }
      UNROLL for (int i = 0; i < Config::WGMMA_BATCH * Config::WARP_TILES * 4; i++) pin(a[i / 4 / Config::WARP_TILES][i / 4 % Config::WARP_TILES][i % 4]);
      wgmma_fence();
      UNROLL for (int i = 0; i < Config::WGMMA_BATCH; i++) {
        const int step = run * Config::WGMMA_BATCH + i;
        UNROLL for (int tile = 0; tile < Config::WARP_TILES; tile++) {
          wgmma<N>(sums[tile], a[i][tile], descriptor + step / 4 * Config::BLOCK_M * 8 + step % 4 * 2);
        }
      }
      wgmma_commit();
    }
    behind = ring.empty();
  }
  wgmma_wait<0>();
  pin_sums();
  mbarrier_arrive_if(behind, records > team);
}

template <typename T> INLINE void step_mma(T* c, const u32* a, u32 b0, u32 b1) {
  if constexpr (Config::QUANTIZED_X) mma_8bit(c, a, b0, b1);
  else mma(c, a, b0, b1);
}

template <int N> INLINE void multiply(Sum (&sums)[Config::WARP_TILES][N / 2], Ring& ring, int records, int warp, int lane) {
  const int team = team_of(warp), own = records_of(warp);
  _Pragma("unroll 1") for (int record = team; record < records; record += Config::K_SLICES, ring.advance()) {
    mbarrier_wait(ring.full(), ring.lap);
    Operands operands;
    Sum dots[Config::WARP_TILES][N / 2] = {};
    UNROLL for (int step = 0; step < STEPS; step += 2) {
      const u32 place = step / 4 * Config::BLOCK_M * 128 + lane % 8 * 128 + ((step % 4 * 2 + lane / 8) ^ lane % 8) * 16;
      uint4 b[N / 8];
      UNROLL for (int j = 0; j < N / 8; j++) b[j] = ldmatrix_x4(ring.x() + team * X_RECORD + place + j * 1024);
      UNROLL for (int i = 0; i < 2; i++) {
        u32 a[Config::WARP_TILES][4];
        operands.get(a, ring.records() + own, step + i, lane);
        UNROLL for (int at = 0; at < Config::WARP_TILES * N / 8; at++) {
          const int tile = at % Config::WARP_TILES, j = at / Config::WARP_TILES;
          step_mma((SCALED_AFTER ? dots : sums)[tile] + 4 * j, a[tile], word_of(b[j], 2 * i), word_of(b[j], 2 * i + 1));
        }
        UNROLL for (int at = 0; SCALED_AFTER && (step + i + 1) % GROUP_STEPS == 0 && at < Config::WARP_TILES * N / 2; at++) {
          const int tile = at % Config::WARP_TILES, e = at / Config::WARP_TILES;
          sums[tile][e] += dots[tile][e] * operands.groups[tile].scale[e % 4 / 2], dots[tile][e] = 0;
        }
      }
    }
    mbarrier_arrive_if(ring.empty(), true);
  }
}
