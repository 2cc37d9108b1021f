// The producers of gemm.cu: four warps that keep the ring full, running ahead into the next piece of work.
#pragma once
#include "gemm.cuh"

INLINE void produce(const Args& args, Ring ring, int warp, int lane) {
  constexpr int OWN_TILES = BLOCK_TILES / 4, PIECES = X_BYTES / 16, AT_ONCE = PRODUCERS / PIECES;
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
      tiles[i] = tile_at(args, work.stored_tile(args, warp * OWN_TILES + i)) + work.first_record * RECORD_STRIDE;
    }
    auto ask_for_weights = [&](const Ring& at, int record) {
      const u32 to = shared_address(at.records()) + warp * OWN_TILES * RECORD;
#if HOPPER
      if (BULK && elected()) {
        arrive_expecting(at.full(), OWN_TILES * RECORD);
        UNROLL for (int i = 0; i < OWN_TILES; i++) {
          copy_bulk(to + i * RECORD, tiles[i] + record * RECORD, RECORD, at.full(), policy);
        }
      }
#endif
      UNROLL for (int i = 0; i < OWN_TILES; i++) {
        if (!BULK) copy_record(args, to + i * RECORD, tiles[i] + record * RECORD_STRIDE, lane);
      }
    };

    // Weights do not depend on the launch before, so the first lap of them is asked for ahead of the wait.
    int early = 0;
    if (!waited) {
      for (Ring at = ring; early < min(STAGES, work.records); at.advance()) ask_for_weights(at, early++);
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
    for (int record = 0; record < work.records; record++, ring.advance()) {
      if (record >= early) {
        wait_for_phase(ring.empty(), ring.lap ^ 1);
        ask_for_weights(ring, record);
      }
      // Rows past the last keep whatever the stage held: their results are never stored.
      const int offset = (work.first_record + record) * X_BYTES + piece * 16;
      const bool inside = QUANTIZED || offset < 2 * args.k;
      const u8* from = args.x + (inside ? offset : 0) + (GROUPED ? 0 : (u64)(work.first_row + first_row) * stride);
      UNROLL for (int i = 0; i < PASSES; i++) {
        const u32 row = GROUPED ? __shfl_sync(~0u, gathered[i / PIECES], i % PIECES, PIECES) : 0;
        if (!GROUPED && i > 0) from += (u64)AT_ONCE * stride;
        if (first_row + i * AT_ONCE < work.rows) {
          copy16_or_zero(ring.x() + x_place + i * AT_ONCE * 128, from + (u64)row * stride, inside);
        }
      }
      arrive_after_copies(ring.full());
    }
  }
  commit_copies();
  wait_for_copies<0>();
}
