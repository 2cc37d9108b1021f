// The epilogue of gemv.cu. Each part of each output is an item, whose thread adds the warps' partial sums of it. An
// output's items lie in neighbouring lanes, which then join them.
//
// Operands are loaded before the mainloop and stay as bits until after it, since converting one would wait for it.
//
// Config: CONSTANT_BIAS: no kernel writes the bias, so it may be read before pdl_wait.
#pragma once
#include "activation.cuh"
#include "gemv_work.cuh"

constexpr int PART_LANES = PARTS <= 2 ? PARTS : PARTS <= 4 ? 4 : PARTS <= 8 ? 8 : PARTS <= 16 ? 16 : 32;
constexpr bool WEIGHTED = Config::WEIGHTED || Config::SUM_TOP_K, BIASED = PARTS == 1 || Config::BIASED;
static_assert(PARTS <= 32);

// Where a warp leaves its sums of a segment, as [row][16]. The last term spreads the segments over the banks.
INLINE int partials_at(int segment, int warp, int rows) {
  return (segment * TEAM_WARPS + warp) * rows * 16 + segment * 4;
}

struct Epilogue {
  int first = 0, count = 0;  // of its partial sums
  int place = -1;            // in y, if this lane stores the output
  int slot = 0, expert = 0, stored_row = 0;
  float row_scale = 1;
  u32 bias = 0, weight = 0, residual = 0;

  static INLINE int items(const Work& work) { return work.rows * work.tiles * 16 * PART_LANES; }

  // This reads only weights.
  INLINE void prepare(const Args& args, const Work& work, const Weights& weights, u32 item) {
    const int output = item / PART_LANES, part = item % PART_LANES, block_n = work.tiles * 16;
    if (item >= items(work)) return;
    const u32 row = MAX_M == 1 ? 0 : output / block_n, column = output - row * block_n, tile = column / 16;
    if (part >= PARTS || work.first_tile * 16 + column >= args.n) return;
    if (part == 0) place = (work.batch + row) * args.n + work.first_tile * 16 + column;
    if (Config::MOE && weights.id(part) == args.num_experts + SHARED_SLOTS) return;  // a slot with no expert
    const int in_parts = Config::INTERLEAVED ? column % 16 / 8 : part, segment = tile * PARTS + in_parts;
    const int in_tile = Config::INTERLEAVED ? column % 8 * 2 + part : column % 16;
    auto team_of = [&](u32 record) { return TEAMS == 1 ? 0 : record / (u32)work.team_records; };
    const int first_warp = team_of(segment * args.k_tiles) * TEAM_WARPS;
    count = (team_of((segment + 1) * args.k_tiles - 1) + 1) * TEAM_WARPS - first_warp;
    first = partials_at(segment, first_warp, work.rows) + row * 16 + in_tile;
    slot = (work.batch + row) * INPUTS + part;
    if (ROW_SCALES) row_scale = weights.segment(tile, in_parts).row_scales[in_tile];
    const int stored_tile = Config::GATED ? gated_tile(args, work.first_tile + tile, in_parts) : work.first_tile + tile;
    expert = weights.expert(part);
    stored_row = stored_tile * 16 + in_tile;
    if (BIASED && Config::CONSTANT_BIAS) bias = bias_bits(args, expert, stored_row);
  }

  INLINE void load_inputs(const Args& args) {
    if (BIASED && !Config::CONSTANT_BIAS && count) bias = bias_bits(args, expert, stored_row);
    if (WEIGHTED && count && Config::FP32_TOPK_WEIGHTS) weight = __ldcg((const u32*)args.topk_weights + slot);
    if (WEIGHTED && count && !Config::FP32_TOPK_WEIGHTS) weight = __ldcg((const u16*)args.topk_weights + slot);
    if (Config::RESIDUAL && place >= 0) residual = __ldcg(args.residual + place);
  }

  INLINE void store(const Args& args, const Work& work, const float* partials) {  // by whole warps
    float sums[4] = {};
    UNROLL for (int i = 0; i < Config::NUM_WARPS; i++) {
      if (i < count) sums[i % 4] += partials[first + i * work.rows * 16];
    }
    if (BIASED) pin(bias);
    if (Config::RESIDUAL) pin(residual);
    float value = ((sums[0] + sums[1]) + (sums[2] + sums[3])) * row_scale + low(bias);
    if (WEIGHTED) {
      pin(weight);
      value *= Config::FP32_TOPK_WEIGHTS ? __uint_as_float(weight) : low(weight);
    }
    value = Config::GATED ? activate(value, __shfl_xor_sync(~0u, value, 1)) : warp_sum<PART_LANES>(value);
    if (Config::RESIDUAL) value = value * Config::RESULT_SCALE + low(residual);
    if (place >= 0) ((u16*)args.y)[place] = pair_of(value, 0);
  }
};
