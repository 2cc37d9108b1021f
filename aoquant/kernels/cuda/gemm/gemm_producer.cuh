// The producers of gemm.cu: four warps that keep the ring full, running ahead into the next piece of work.
#pragma once
#include "gemm.cuh"

// Starts copying x's part of each stage, for one piece of work. Rows and columns past the last become zeros.
#if MAPPED
struct Input {
  INLINE Input(const Args&, const Work&, int, int) {}

  INLINE void ask(const Args& args, const Work& work, const Ring& ring, int record, int warp) const {
    constexpr int BOXES = X_BYTES / 128;
    const int boxes = BOXES * (TEAMS == 1 ? 1 : min(TEAMS, work.records - record));
    if (warp > 0 || !elected()) return;
    arrive_expecting(ring.full(), boxes * ROWS * 128);
    UNROLL for (int i = 0; i < TEAMS * BOXES; i++) {
      const int byte = (work.first_record + record) * X_BYTES + i * 128;
      if (i < boxes) copy_box(ring.x() + i * ROWS * 128, args.x_map, byte, work.first_row, ring.full());
    }
  }
};
#else
struct Input {
  static constexpr int PIECES = X_BYTES / 16, AT_ONCE = PRODUCERS / PIECES, PASSES = ROWS / AT_ONCE;
  static_assert(ROWS % AT_ONCE == 0);
  int piece, first_row;
  int gathered[(PASSES + PIECES - 1) / PIECES];  // the lanes that copy the same rows each look up one of them

  INLINE Input(const Args& args, const Work& work, int warp, int lane) {
    piece = lane % PIECES, first_row = (warp * 32 + lane) / PIECES;
    UNROLL for (int i = 0; GROUPED && i * PIECES < PASSES; i++) {
      gathered[i] = work.slot(args, min(first_row + (i * PIECES + piece) * AT_ONCE, work.rows - 1)) / args.fan;
    }
  }

  INLINE void ask(const Args& args, const Work& work, const Ring& ring, int record, int) const {
    const u32 stride = args.x_stride, place = piece / 8 * ROWS * 128 + first_row * 128 + (piece ^ first_row) % 8 * 16;
    UNROLL for (int team = 0; team < TEAMS; team++) {
      if (team > 0 && record + team >= work.records) break;
      const u32 offset = (work.first_record + record + team) * X_BYTES + piece * 16;
      const int rows = QUANTIZED || offset < 2 * args.k ? work.rows - first_row : 0;
      const u8* const from = pinned(args.x + (GROUPED ? 0 : (u64)(work.first_row + first_row) * stride) + offset);
      UNROLL for (int i = 0; i < PASSES; i++) {
        const u32 row = GROUPED ? __shfl_sync(~0u, gathered[i / PIECES], i % PIECES, PIECES) : i * AT_ONCE;
        const u32 to = ring.x() + team * X_RECORD + place + i * AT_ONCE * 128;
        copy16_or_zero(to, from + (u64)row * stride, i * AT_ONCE < rows);
      }
    }
  }
};
#endif

INLINE void produce(const Args& args, Ring ring, int warp, int lane) {
  constexpr int OWN_TILES = (BLOCK_TILES + 3) / 4;
#if MAPPED
  if (warp == 0 && elected()) prefetch_map(args.x_map);
#endif
  const u64 policy = cache_policy(EVICT);

  bool waited = false;
  const int count = Work::count(args);
  for (int index = blockIdx.x / SPLIT; index < count; index += gridDim.x / SPLIT) {
    const Work work(args, index);
    const u8* tiles[OWN_TILES];
    UNROLL for (int i = 0; i < OWN_TILES; i++) {
      tiles[i] = tile_at(args, work.stored_tile(args, warp * OWN_TILES + i)).codes + work.first_record * RECORD_STRIDE;
    }
    // A tile that the block does not have keeps whatever the stage held: its results are never stored.
    int own = 0;
    UNROLL for (int i = 0; i < OWN_TILES; i++) own += work.has(warp * OWN_TILES + i);
    auto ask_for_weights = [&](const Ring& at, int record) {
      const u32 to = shared_address(at.records()) + warp * OWN_TILES * W_TILE;
      const int count = TEAMS == 1 ? 1 : min(TEAMS, work.records - record);
#if HOPPER
      if (BULK && elected()) {
        arrive_expecting(at.full(), own * count * RECORD);
        UNROLL for (int i = 0; i < OWN_TILES; i++) {
          if (i < own) copy_bulk(to + i * W_TILE, tiles[i] + record * RECORD, count * RECORD, at.full(), policy);
        }
      }
#endif
      UNROLL for (int i = 0; !BULK && i < OWN_TILES * TEAMS; i++) {
        const u8* const from = tiles[i / TEAMS] + (record + i % TEAMS) * RECORD_STRIDE;
        if (i / TEAMS < own && i % TEAMS < count) copy_record(args, to + i * RECORD, from, lane);
      }
    };

    // Weights do not depend on the launch before, so the first lap of them is asked for ahead of the wait.
    int early = 0;
    if (!waited) {
      for (Ring at = ring; early < work.records && !at.lap; at.advance(), early += TEAMS) ask_for_weights(at, early);
      wait_for_inputs();
      let_next_start();
      waited = true;
    }

    const Input input(args, work, warp, lane);
    for (int record = 0; record < work.records; record += TEAMS, ring.advance()) {
      if (record >= early) {
        wait_for_phase(ring.empty(), ring.lap ^ 1);
        ask_for_weights(ring, record);
      }
      input.ask(args, work, ring, record, warp);
      if (BY_LANES) arrive_after_copies(ring.full());
    }
  }
  commit_copies();
  wait_for_copies<0>();
}
