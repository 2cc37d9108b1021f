// The producers of gemm.cu: four warps that keep the ring full, running ahead into the next piece of work.
#pragma once
#include "gemm.cuh"

INLINE void produce(const Args& args, Ring ring, int warp, int lane) {
  constexpr int OWN_TILES = (BLOCK_TILES + 3) / 4, PIECES = X_BYTES / 16, AT_ONCE = PRODUCERS / PIECES;
  constexpr int PASSES = (ROWS + AT_ONCE - 1) / AT_ONCE;
  const int piece = lane % PIECES, first_row = (warp * 32 + lane) / PIECES;
  const u32 x_place = piece / 8 * ROWS * 128 + first_row * 128 + (piece ^ first_row) % 8 * 16;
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

    // The lanes that copy the same rows each look up one of them, which spares registers.
    int gathered[(PASSES + PIECES - 1) / PIECES];
    UNROLL for (int i = 0; GROUPED && i * PIECES < PASSES; i++) {
      gathered[i] = work.slot(args, min(first_row + (i * PIECES + piece) * AT_ONCE, work.rows - 1)) / args.fan;
    }
    const u32 stride = args.x_stride;
    for (int record = 0; record < work.records; record += TEAMS, ring.advance()) {
      if (record >= early) {
        wait_for_phase(ring.empty(), ring.lap ^ 1);
        ask_for_weights(ring, record);
      }
      // Rows past the last keep whatever the stage held: their results are never stored.
      UNROLL for (int team = 0; team < TEAMS; team++) {
        if (team > 0 && record + team >= work.records) break;
        const int offset = (work.first_record + record + team) * X_BYTES + piece * 16;
        const bool inside = QUANTIZED || offset < 2 * args.k;
        const u8* from = args.x + (inside ? offset : 0) + (GROUPED ? 0 : (u64)(work.first_row + first_row) * stride);
        UNROLL for (int i = 0; i < PASSES; i++) {
          const u32 row = GROUPED ? __shfl_sync(~0u, gathered[i / PIECES], i % PIECES, PIECES) : 0;
          if (!GROUPED && i > 0) from += (u64)AT_ONCE * stride;
          if (first_row + i * AT_ONCE < work.rows) {
            copy16_or_zero(ring.x() + team * X_RECORD + x_place + i * AT_ONCE * 128, from + (u64)row * stride, inside);
          }
        }
      }
      arrive_after_copies(ring.full());
    }
  }
  commit_copies();
  wait_for_copies<0>();
}
