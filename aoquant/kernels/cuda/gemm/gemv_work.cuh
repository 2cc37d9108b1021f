// How gemv.cu deals records out to its blocks and warps, and where those lie.
#pragma once
#include "gemv_stage.cuh"

constexpr int TEAM_WARPS = Config::TEAM_WARPS, TEAMS = Config::NUM_WARPS / TEAM_WARPS, NUM_STAGES = Config::NUM_STAGES;
constexpr int PARTS = Config::GATED ? 2 : INPUTS;  // segments for each output tile
// Whether the weights' addresses are known before pdl_wait. With SUM_TOP_K, the gated kernel before has seen to that.
constexpr bool PREFETCHES = !Config::MOE || Config::SUM_TOP_K;
static_assert(Config::NUM_WARPS % TEAM_WARPS == 0 && NUM_STAGES >= 2);
static_assert(!Config::MOE || (MAX_M == 1 && !Config::MERGED), "each slot is a GEMV of one row");
static_assert(!Config::ROUTES || (Config::MOE && Config::GATED && !Config::ACT_ORDER));
static_assert(Config::MOE || !(Config::SUM_TOP_K || Config::SHARED_SLOTS));
static_assert(!Config::GATED || !Config::SUM_TOP_K);

// The block's run of output tiles, and one warp's `count` records of them, from `first_record` on.
struct Work {
  int rows, out_tiles, batch, first_tile, tiles, team_records, first_record, count;

  INLINE Work(const Args& args) {
    rows = MAX_M == 1 ? 1 : args.m;
    out_tiles = Config::GATED ? args.n_tiles / 2 : args.n_tiles;
    batch = batch_index(args);
    const u32 batch_size = Config::MOE ? args.m : 1;
    auto first_block = [&](int index) { return (index * args.num_blocks + batch_size - 1) / batch_size; };
    const u32 block = blockIdx.x - first_block(batch), blocks = first_block(batch + 1) - first_block(batch);
    first_tile = block * out_tiles / blocks;
    tiles = (block + 1) * out_tiles / blocks - first_tile;
  }
  INLINE void split_k(const Args& args, int warp) {
    const int records = tiles * PARTS * args.k_tiles, team = warp / TEAM_WARPS;
    team_records = (records + TEAMS - 1) / TEAMS;
    first_record = team * team_records + warp % TEAM_WARPS;
    count = max(0, min(records, (team + 1) * team_records) - first_record + TEAM_WARPS - 1) / TEAM_WARPS;
  }
};

// Where the block's segments lie.
struct Weights {
  const Args& args;
  const Work& work;
  int* ids;  // with SUM_TOP_K, in shared memory
  int own_id;

  INLINE void load_ids() {
    auto id_of = [&](int slot) {
      return (int)min((u64)__ldcg(args.topk_ids + slot), (u64)args.num_experts + SHARED_SLOTS);
    };
    own_id = PREFETCHES ? 0 : id_of(work.batch);
    if (Config::SUM_TOP_K) {
      for (int i = threadIdx.x; i < INPUTS; i += THREADS) ids[i] = id_of(work.batch * INPUTS + i);
      __syncthreads();
    }
  }
  INLINE int id(int part) const { return Config::SUM_TOP_K ? ids[part] : own_id; }
  INLINE int expert(int part) const { return Config::MOE ? min(id(part), args.num_experts - 1) : 0; }
  INLINE Tile segment(int tile, int part) const {
    const int slice = id(part) - args.num_experts, at = work.first_tile + tile;
    if (!SHARED_SLOTS || slice < 0 || slice == SHARED_SLOTS) {
      return tile_at(args, expert(part) * args.n_tiles + (Config::GATED ? gated_tile(args, at, part) : at));
    }
    // The shared expert's gate and up projections are sliced by rows, and its down projection by columns.
    const Matrix& matrix = args.more_matrices[Config::GATED && part];
    const i64 row = Config::GATED ? slice * work.out_tiles + at : at;
    const u8* const codes = matrix.codes + (Config::GATED ? row : row * SHARED_SLOTS + slice) * args.k_tiles * RECORD;
    return {codes, matrix.row_scales + row * 16};
  }
};
