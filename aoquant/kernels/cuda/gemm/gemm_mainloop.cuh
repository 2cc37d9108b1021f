// The main loop of gemm.cu: decode records into registers, and multiply them with N rows of x from the ring.
#pragma once
#include "gemm.cuh"

template <bool WHOLE> struct SumOf { using type = float; };
template <> struct SumOf<true> { using type = int; };
using Sum = SumOf<QUANTIZED && ELEMENT == INT8>::type;

constexpr int STEPS = QUANTIZED ? 4 : 8;  // a record; each takes 32 bytes of a row of x
// With few rows there are fewer sums to scale than weights.
constexpr bool SCALED_AFTER = GROUP && ROWS <= 16;

// A lane's view of its warp's records, read from shared memory as the steps come to need it.
struct Operands {
  Codes codes[TILES];
  Group groups[TILES];

  INLINE void get(u32 (&a)[TILES][4], const u8* records, int step, int lane) {
    UNROLL for (int tile = 0; tile < TILES; tile++) {
      if (step % (STEPS / 2) == 0) codes[tile].load(records + tile * W_TILE, step / (STEPS / 2), lane);
      if (QUANTIZED) {
        UNROLL for (int i = 0; i < 4; i++) a[tile][i] = codes[tile].word(2 * step + i / 2, i % 2);
      } else {
        if (step % GROUP_STEPS == 0) groups[tile].load(records + tile * W_TILE, step / GROUP_STEPS, lane);
        decode<!SCALED_AFTER>(a[tile], codes[tile], groups[tile], step);
      }
    }
  }
};

#if WGMMA
template <int N> INLINE void wgmma(Sum (&sums)[N / 2], const u32 (&a)[4], u64 descriptor);
#include "wgmma.cuh"  // written by compiler.py, because an instruction must name each of its registers

template <int PENDING> INLINE void wait_for_wgmma() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}
INLINE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
INLINE void pin(int& value) { asm volatile("" : "+r"(value)::"memory"); }

// Steps are issued in runs of RUN. One run is decoded while the tensor cores work on the run before.
template <int N> INLINE void multiply(Sum (&sums)[TILES][N / 2], Ring& ring, int records, int warp, int lane) {
  constexpr u64 SWIZZLED_128 = 1ull << 62 | 64ull << 32 | 1 << 16;
  auto pin_sums = [&] {
    UNROLL for (int i = 0; i < TILES * N / 2; i++) pin(sums[i / (N / 2)][i % (N / 2)]);
  };
  pin_sums();
  u32 behind = 0;  // the barrier of the stage that the last run may still be reading
  const int team = team_of(warp), own = records_of(warp);
  _Pragma("unroll 1") for (int record = team; record < records; record += TEAMS, ring.advance()) {
    wait_for_phase(ring.full(), ring.lap);
    if (!MAPPED) fence_for_bulk_copies();
    const u64 descriptor = SWIZZLED_128 | ((ring.x() + team * X_RECORD) & 0x3ffff) >> 4;
    Operands operands;
    UNROLL for (int run = 0; run < STEPS / RUN; run++) {
      u32 a[RUN][TILES][4];
      wait_for_wgmma<1>();
      if (run == 1) arrive_if(behind, record >= TEAMS);
      UNROLL for (int i = 0; i < RUN; i++) {
        operands.get(a[i], ring.records() + own, run * RUN + i, lane);
      }
      UNROLL for (int i = 0; i < RUN * TILES * 4; i++) pin(a[i / 4 / TILES][i / 4 % TILES][i % 4]);
      asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
      UNROLL for (int i = 0; i < RUN; i++) {
        const int step = run * RUN + i;
        UNROLL for (int tile = 0; tile < TILES; tile++) {
          wgmma<N>(sums[tile], a[i][tile], descriptor + step / 4 * ROWS * 8 + step % 4 * 2);
        }
      }
      asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    }
    behind = ring.empty();
  }
  wait_for_wgmma<0>();
  pin_sums();
  arrive_if(behind, records > team);
}

#else
INLINE void step_mma(float* c, const u32* a, u32 b0, u32 b1) {
#if QUANTIZED && __CUDA_ARCH__ >= 890
  asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
  static_assert(!QUANTIZED || ELEMENT == INT8, "fp8 arithmetic needs sm_89");
  mma(c, a, b0, b1);
#endif
}
INLINE void step_mma(int* c, const u32* a, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

template <int N> INLINE void multiply(Sum (&sums)[TILES][N / 2], Ring& ring, int records, int warp, int lane) {
  const int team = team_of(warp), own = records_of(warp);
  _Pragma("unroll 1") for (int record = team; record < records; record += TEAMS, ring.advance()) {
    wait_for_phase(ring.full(), ring.lap);
    Operands operands;
    Sum dots[TILES][N / 2] = {};
    UNROLL for (int step = 0; step < STEPS; step += 2) {
      const u32 place = step / 4 * ROWS * 128 + lane % 8 * 128 + ((step % 4 * 2 + lane / 8) ^ lane % 8) * 16;
      uint4 b[N / 8];
      UNROLL for (int j = 0; j < N / 8; j++) b[j] = load_fragments(ring.x() + team * X_RECORD + place + j * 1024);
      UNROLL for (int i = 0; i < 2; i++) {
        u32 a[TILES][4];
        operands.get(a, ring.records() + own, step + i, lane);
        UNROLL for (int at = 0; at < TILES * N / 8; at++) {
          const int tile = at % TILES, j = at / TILES;
          step_mma((SCALED_AFTER ? dots : sums)[tile] + 4 * j, a[tile], word_of(b[j], 2 * i), word_of(b[j], 2 * i + 1));
        }
        UNROLL for (int at = 0; SCALED_AFTER && (step + i + 1) % GROUP_STEPS == 0 && at < TILES * N / 2; at++) {
          const int tile = at % TILES, e = at / TILES;
          sums[tile][e] += dots[tile][e] * operands.groups[tile].scale[e % 4 / 2], dots[tile][e] = 0;
        }
      }
    }
    arrive_if(ring.empty(), true);
  }
}
#endif
