// The end of a piece of work in gemm.cu. The tensor cores wait for it, so its usual form has no branch: with one for
// each row, a warp would go through its rows one at a time.
#pragma once
#include "gemm.cuh"

constexpr int RESULTS = Config::GATED ? 1 : Config::WARP_TILES;
constexpr int PARTS = CLUSTERED ? 1 : Config::SPLIT_K;  // more than one are float32 copies of y

// Turns a lane's sums into its two neighbouring columns of y, for each of its tiles.
struct Output {
  float2 scale[Config::WARP_TILES], bias[RESULTS];
  int column;         // in the first tile
  int rows[RESULTS];  // that each tile stores, from the lane's first on

  INLINE Output(const Args& args, const Work& work, int warp, int lane) {
    const bool real = !Config::MOE || work.expert < args.num_experts;
    const bool biased = !Config::GATED && !Config::WEIGHTED && real && blockIdx.x % PARTS == 0;
    UNROLL for (int tile = 0; tile < Config::WARP_TILES; tile++) {
      const int stored = work.stored_tile(args, warp * Config::WARP_TILES + tile);
      scale[tile] = !Config::GROUP_SIZE && real ? ((const float2*)tile_at(args, stored).row_scales)[lane / 4] : float2{1, 1};
    }
    column = work.out_tile(warp * Config::WARP_TILES) * 16 + lane / 4 * 2;
    UNROLL for (int i = 0; i < RESULTS; i++) {
      const int own = column + 16 * i;
      const bool inside = work.has(warp * Config::WARP_TILES + i) && own < args.n;
      rows[i] = inside ? work.rows - lane % 4 * 2 : 0;
      const Matrix matrix = matrix_of(args, own / 16);
      const u16* from = matrix.bias + (i64)work.expert * args.n + own - matrix.first_tile * 16;
      bias[i].x = biased && matrix.bias && inside ? low(from[0]) : 0;
      bias[i].y = biased && matrix.bias && inside && has_second(args, i) ? low(from[1]) : 0;
    }
  }

  INLINE bool has_second(const Args& args, int i) const { return !Config::ODD_N || column + 16 * i + 1 < args.n; }

  // `sums` is each tile's m16n8 result number j: {first column, second column} by {even row, odd row}.
  INLINE void store(const Args& args, const float4 (&sums)[Config::WARP_TILES], int j, int odd, u32 slot, float factor) const {
    float2 values[Config::WARP_TILES];
    UNROLL for (int tile = 0; tile < Config::WARP_TILES; tile++) {
      const float2 sum = {(odd ? sums[tile].y : sums[tile].x) * factor, (odd ? sums[tile].w : sums[tile].z) * factor};
      // Left to itself, the compiler fuses this sum for some rows only, and an expert's rows come in any order.
      values[tile] = Config::GATED ? float2{sum.x * scale[tile].x, sum.y * scale[tile].y}
                           : float2{fmaf(sum.x, scale[tile].x, bias[tile].x), fmaf(sum.y, scale[tile].y, bias[tile].y)};
    }
    if (Config::GATED) values[0] = {silu(values[0].x) * values[Config::WARP_TILES - 1].x, silu(values[0].y) * values[Config::WARP_TILES - 1].y};
    const u64 row_at = (u64)slot * (2u * args.n);  // in bytes
    UNROLL for (int i = 0; i < RESULTS; i++) {
      const bool first = j * 8 + odd < rows[i], second = first && has_second(args, i);
      float2 value = values[i];
      const u16* const residual = (const u16*)((const u8*)(args.residual + column) + row_at) + 16 * i;
      if (Config::RESIDUAL && first) value.x = __fadd_rn(value.x, low(__ldcg(residual)));
      if (Config::RESIDUAL && second) value.y = __fadd_rn(value.y, low(__ldcg(residual + 1)));
      if (PARTS > 1) {
        float* const to = (float*)args.y + ((i64)slot * PARTS + blockIdx.x % PARTS) * args.n + column + 16 * i;
        if (first) to[0] = value.x;
        if (second) to[1] = value.y;
      } else {
        u16* const to = (u16*)(pinned(args.y + 2 * column) + row_at) + 16 * i;
        const u32 pair = pair_of(value.x, value.y);
        if (!Config::ODD_N) store_if((u32*)to, pair, first);
        if (Config::ODD_N && first) to[0] = pair;
        if (Config::ODD_N && second) to[1] = pair >> 16;
      }
    }
  }
};
