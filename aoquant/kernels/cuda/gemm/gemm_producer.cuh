// The producers of gemm.cu: four warps that keep the ring full, running ahead into the next piece of work.
#pragma once
#include "gemm.cuh"

// Starts copying x's part of each stage, for one piece of work. Rows and columns past the last become zeros.
template <typename A> INLINE const void* x_map(const A& args) {
  if constexpr (sizeof(A) && Config::USE_TMA) return &args.x_map;
  else return nullptr;
}
struct TmaInput {
  INLINE TmaInput(const Args&, const Work&, int, int) {}

  INLINE void ask(const Args& args, const Work& work, const Ring& ring, int record, int warp) const {
    constexpr int BOXES = X_BYTES / 128;
    const int boxes = BOXES * (Config::K_SLICES == 1 ? 1 : min(Config::K_SLICES, work.records - record));
    if (warp > 0 || !elect_one()) return;
    mbarrier_expect_tx(ring.full(), boxes * Config::BLOCK_M * 128);
    UNROLL for (int i = 0; i < Config::K_SLICES * BOXES; i++) {
      const int byte = (work.first_record + record) * X_BYTES + i * 128;
      if (i < boxes) tma_load_2d(ring.x() + i * Config::BLOCK_M * 128, x_map(args), byte, work.first_row, ring.full());
    }
  }
};
struct LaneInput {
  static constexpr int PIECES = X_BYTES / 16, AT_ONCE = PRODUCERS / PIECES, PASSES = Config::BLOCK_M / AT_ONCE;
  static_assert(Config::BLOCK_M % AT_ONCE == 0);
  int piece, first_row;
  int gathered[(PASSES + PIECES - 1) / PIECES];  // the lanes that copy the same rows each look up one of them

  INLINE LaneInput(const Args& args, const Work& work, int warp, int lane) {
    piece = lane % PIECES, first_row = (warp * 32 + lane) / PIECES;
    UNROLL for (int i = 0; Config::MOE && i * PIECES < PASSES; i++) {
      gathered[i] = work.slot(args, min(first_row + (i * PIECES + piece) * AT_ONCE, work.rows - 1)) / args.top_k;
    }
  }

  INLINE void ask(const Args& args, const Work& work, const Ring& ring, int record, int) const {
    const u32 stride = args.x_stride, place = piece / 8 * Config::BLOCK_M * 128 + first_row * 128 + (piece ^ first_row) % 8 * 16;
    UNROLL for (int team = 0; team < Config::K_SLICES; team++) {
      if (team > 0 && record + team >= work.records) break;
      const u32 offset = (work.first_record + record + team) * X_BYTES + piece * 16;
      const int rows = Config::QUANTIZED_X || offset < 2 * args.k ? work.rows - first_row : 0;
      const u8* const from = pinned(args.x + (Config::MOE ? 0 : (u64)(work.first_row + first_row) * stride) + offset);
      UNROLL for (int i = 0; i < PASSES; i++) {
        const u32 row = Config::MOE ? __shfl_sync(~0u, gathered[i / PIECES], i % PIECES, PIECES) : i * AT_ONCE;
        const u32 to = ring.x() + team * X_RECORD + place + i * AT_ONCE * 128;
        cp_async_zfill(to, from + (u64)row * stride, i * AT_ONCE < rows);
      }
    }
  }
};
using Input = Select<Config::USE_TMA, TmaInput, LaneInput>::type;

INLINE void produce(const Args& args, Ring ring, int warp, int lane) {
  constexpr int OWN_TILES = (BLOCK_TILES + 3) / 4;
  if (Config::USE_TMA && warp == 0 && elect_one()) tma_prefetch_map(x_map(args));
  const u64 policy = cache_policy(Config::EVICT_FIRST);

  bool waited = false;
  const int count = Work::count(args);
  for (int index = blockIdx.x / Config::SPLIT_K; index < count; index += gridDim.x / Config::SPLIT_K) {
    const Work work(args, index);
    const u8* tiles[OWN_TILES];
    UNROLL for (int i = 0; i < OWN_TILES; i++) {
      tiles[i] = tile_at(args, work.stored_tile(args, warp * OWN_TILES + i)).codes + work.first_record * RECORD_STRIDE;
    }
    // A tile that the block does not have keeps whatever the stage held: its results are never stored.
    int own = 0;
    UNROLL for (int i = 0; i < OWN_TILES; i++) own += work.has(warp * OWN_TILES + i);
    auto ask_for_weights = [&](const Ring& at, int record) {
      const u32 to = smem_address(at.records()) + warp * OWN_TILES * W_TILE;
      const int count = Config::K_SLICES == 1 ? 1 : min(Config::K_SLICES, work.records - record);
      if (BULK && elect_one()) {
        mbarrier_expect_tx(at.full(), own * count * RECORD);
        UNROLL for (int i = 0; i < OWN_TILES; i++) {
          if (i < own) tma_load_1d(to + i * W_TILE, tiles[i] + record * RECORD, count * RECORD, at.full(), policy);
        }
      }
      UNROLL for (int i = 0; !BULK && i < OWN_TILES * Config::K_SLICES; i++) {
        const u8* const from = tiles[i / Config::K_SLICES] + (record + i % Config::K_SLICES) * RECORD_STRIDE;
        if (i / Config::K_SLICES < own && i % Config::K_SLICES < count) copy_record(args, to + i * RECORD, from, lane);
      }
    };

    // Weights do not depend on the launch before, so the first lap of them is asked for ahead of the wait.
    int early = 0;
    if (!waited) {
      for (Ring at = ring; early < work.records && !at.lap; at.advance(), early += Config::K_SLICES) ask_for_weights(at, early);
      pdl_wait();
      pdl_launch_dependents();
      waited = true;
    }

    const Input input(args, work, warp, lane);
    for (int record = 0; record < work.records; record += Config::K_SLICES, ring.advance()) {
      if (record >= early) {
        mbarrier_wait(ring.empty(), ring.lap ^ 1);
        ask_for_weights(ring, record);
      }
      input.ask(args, work, ring, record, warp);
      if (BY_LANES) cp_async_mbarrier_arrive(ring.full());
    }
  }
  cp_async_commit();
  cp_async_wait<0>();
}
