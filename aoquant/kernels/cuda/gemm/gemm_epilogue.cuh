// The epilogue of gemm.cu: the split-K reduction, scales, bias, gate and residual. The tensor cores wait for it, so its
// usual form has no branch: with one for each row, a warp would go through its rows one at a time.
#pragma once
#include "activation.cuh"
#include "gemm_mainloop.cuh"

constexpr int RESULTS = Config::GATED ? 1 : WARP_TILES;  // tiles of y for each warp
constexpr int CLUSTER_SIZE = CLUSTERED ? SPLIT_K : 1, PARTIALS = SPLIT_K / CLUSTER_SIZE;  // the latter go to memory
constexpr int SHARERS = CLUSTER_SIZE * K_SLICES;  // warps whose accumulators are added through shared memory
constexpr bool BIASED = Config::BIASED || !(Config::GATED || Config::WEIGHTED);
constexpr bool WEIGHS_BIAS = Config::BIASED && Config::WEIGHTED;
static_assert(SHARERS == 1 || !Config::MOE);
static_assert(!WEIGHS_BIAS || Config::MOE);

// A lane has two neighbouring columns of each tile. It loads its operands before the mainloop, which hides the latency.
template <int M> struct Epilogue {
  float2 scale[WARP_TILES], bias[WARP_TILES];
  int column;         // in the first tile
  int rows[RESULTS];  // that each tile stores, from the lane's first on
  int slots[(M + 31) / 32];  // lane l has these for rows l, l + 32, ...
  float row_factors[(M + 31) / 32], bias_factors[(M + 31) / 32];

  INLINE Epilogue(const Args& args, const WorkTile& work, int warp, int lane) {
    const bool real = !Config::MOE || work.expert < args.num_experts;
    const bool biased = BIASED && real && blockIdx.x % PARTIALS == 0;
    UNROLL for (int tile = 0; tile < WARP_TILES; tile++) {
      const int stored = work.stored_tile(args, warp * WARP_TILES + tile);
      scale[tile] = ROW_SCALES && real ? ((const float2*)tile_at(args, stored).row_scales)[lane / 4] : float2{1, 1};
      const int row = (stored - work.expert * args.n_tiles) * 16 + lane / 4 * 2;
      bias[tile].x = biased && (Config::GATED || row < args.n) ? low(bias_bits(args, work.expert, row)) : 0;
      bias[tile].y = biased && (Config::GATED || row + 1 < args.n) ? low(bias_bits(args, work.expert, row + 1)) : 0;
    }
    column = work.out_tile(warp * WARP_TILES) * 16 + lane / 4 * (Config::INTERLEAVED ? 1 : 2);
    UNROLL for (int i = 0; i < RESULTS; i++) {
      const int own = column + 16 * i;
      const bool inside = work.has(warp * WARP_TILES + i) && own < args.n;
      rows[i] = inside ? work.rows - lane % 4 * 2 : 0;
    }
    UNROLL for (int i = 0; i * 32 < M; i++) {
      slots[i] = work.slot(args, min(i * 32 + lane, work.rows - 1));
      row_factors[i] = Config::QUANTIZED ? args.x_scales[Config::MOE ? slots[i] / args.top_k : slots[i]] : 1;
      bias_factors[i] = Config::WEIGHTED ? topk_weight(args, slots[i]) : 1;
      row_factors[i] *= bias_factors[i];
    }
  }

  INLINE bool has_second(const Args& args, int i) const { return !Config::ODD_N || column + 16 * i + 1 < args.n; }

  // The warps that share a work tile pass their accumulators through the pipeline's memory, as
  // [k-slice][warp][tile][M / 8][lane], and take its runs of eight rows in turn.
  INLINE void reduce_and_store(
      const Args& args, const WorkTile& work, const Accumulators<M>& acc, float4* smem, int warp, int lane) const {
    const int slice = slice_of(warp), member = warp_in_slice(warp);
    auto own = [&](int tile, int j) {
      const Acc* four = acc[tile] + 4 * j;
      return float4{(float)four[0], (float)four[1], (float)four[2], (float)four[3]};
    };
    auto at = [&](int s, int i) { return smem + ((s * SLICE_WARPS + member) * WARP_TILES * M / 8 + i) * 32 + lane; };
    if (SHARERS > 1) {
      sync_first_warps<NUM_WARPS>();
      UNROLL for (int i = 0; i < WARP_TILES * M / 8; i++) *at(slice, i) = own(i / (M / 8), i % (M / 8));
      if (CLUSTERED) cluster_sync();
      else sync_first_warps<NUM_WARPS>();
    }
    const int first = (blockIdx.x % CLUSTER_SIZE * K_SLICES + slice + member * (M / 8)) % SHARERS;
    UNROLL for (int turn = 0; turn < M / 8; turn += SHARERS) {
      const int j = SHARERS > 1 ? turn + first : turn;
      if (SHARERS > 1 && turn + SHARERS > M / 8 && j * 8 >= work.rows) break;
      float4 sums[WARP_TILES];
      UNROLL for (int tile = 0; tile < WARP_TILES; tile++) {
        sums[tile] = SHARERS > 1 ? float4{} : own(tile, turn);
        UNROLL for (int s = 0; SHARERS > 1 && s < K_SLICES; s++) {
          add_from_cluster<CLUSTER_SIZE>(sums[tile], at(s, tile * M / 8 + j));
        }
      }
      float held = row_factors[turn / 4];
      UNROLL for (int i = turn / 4 + 1; SHARERS > 1 && i * 32 < M; i++) held = j >= 4 * i ? row_factors[i] : held;
      UNROLL for (int odd = 0; odd < 2; odd++) {
        const int row = j * 8 + lane % 4 * 2 + odd;
        const int slot = Config::MOE ? __shfl_sync(~0u, slots[turn / 4], row % 32) : work.first_row + row;
        const float factor = Config::QUANTIZED || Config::WEIGHTED ? __shfl_sync(~0u, held, row % 32) : 1;
        float bias_factor = WEIGHS_BIAS ? factor : 1;
        if (WEIGHS_BIAS && Config::QUANTIZED) bias_factor = __shfl_sync(~0u, bias_factors[turn / 4], row % 32);
        store(args, sums, j, odd, slot, factor, bias_factor);
      }
    }
  }

  // `sums` is each tile's m16n8 result number j: {first column, second column} by {even row, odd row}.
  INLINE void store(const Args& args, const float4 (&sums)[WARP_TILES], int j, int odd, u32 slot, float factor,
                    float bias_factor) const {
    float2 values[WARP_TILES];
    UNROLL for (int t = 0; t < WARP_TILES; t++) {
      const float2 sum = {(odd ? sums[t].y : sums[t].x) * factor, (odd ? sums[t].w : sums[t].z) * factor};
      // Left to itself, the compiler fuses this sum for some rows only, and an expert's rows come in any order.
      const float2 added = {bias[t].x * bias_factor, bias[t].y * bias_factor};
      if (Config::GATED && !BIASED) values[t] = {sum.x * scale[t].x, sum.y * scale[t].y};
      else values[t] = {fmaf(sum.x, scale[t].x, added.x), fmaf(sum.y, scale[t].y, added.y)};
    }
    const float2 one = values[0], other = values[WARP_TILES - 1];
    if (Config::INTERLEAVED) values[0] = {activate(one.x, one.y), activate(other.x, other.y)};
    else if (Config::GATED) values[0] = {activate(one.x, other.x), activate(one.y, other.y)};
    const u64 row_bytes = (u64)slot * (2u * args.n);
    UNROLL for (int i = 0; i < RESULTS; i++) {
      const bool first = j * 8 + odd < rows[i], second = first && has_second(args, i);
      float2 value = values[i];
      const u16* const residual = (const u16*)((const u8*)(args.residual + column) + row_bytes) + 16 * i;
      if (Config::RESIDUAL && first) value.x = fmaf(value.x, Config::RESULT_SCALE, low(__ldcg(residual)));
      if (Config::RESIDUAL && second) value.y = fmaf(value.y, Config::RESULT_SCALE, low(__ldcg(residual + 1)));
      if (PARTIALS > 1) {
        float* const to = (float*)args.y + ((i64)slot * PARTIALS + blockIdx.x % PARTIALS) * args.n + column + 16 * i;
        if (first) to[0] = value.x;
        if (second) to[1] = value.y;
      } else {
        u16* const to = (u16*)(pinned(args.y + 2 * column) + row_bytes) + 16 * i;
        const u32 pair = pair_of(value.x, value.y);
        constexpr bool APART = Config::ODD_N || Config::INTERLEAVED;
        if (!APART) store_if((u32*)to, pair, first);
        if (APART && first) to[0] = pair;
        if (APART && second) to[Config::INTERLEAVED ? 8 : 1] = pair >> 16;
      }
    }
  }
};
