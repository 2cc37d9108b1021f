// What the two roles of gemm.cu share: the ring of stages, and the list of work.
//
// WARPS: consumer warps, a multiple of four.  TILES: tiles a warp.  ROWS: rows of x a block.  STAGES: of the ring.
// SPLIT: blocks that share one piece of work, each taking part of K.  QUANTIZED: x has eight bits, like the weight.
// GROUPED: the rows are slots, gathered by expert.  GATED: a warp's two tiles are a gate's and an up projection's.
// WEIGHTED: each row of y is multiplied by its slot's share.  EVICT: each weight is read only once.
#pragma once
#include "record.cuh"

constexpr int PRODUCERS = 128, THREADS = WARPS * 32 + PRODUCERS;
constexpr int BLOCK_TILES = WARPS * TILES, OUT_TILES = GATED ? WARPS : BLOCK_TILES;
constexpr int X_BYTES = QUANTIZED ? 128 : 256;  // of one row, in one stage
constexpr int X_STAGE = ROWS * X_BYTES, W_STAGE = BLOCK_TILES * RECORD;
constexpr bool BULK = HOPPER && !ROW_MAJOR;
constexpr bool CLUSTERED = HOPPER && SPLIT > 1;
constexpr int BAND = 2048 / ROWS;  // blocks of rows that are worked on together, so that their x stays in L2

// A stage is 128 columns of everything: x as [64 columns][row][128 bytes], with each row's 16-byte pieces swizzled as
// wgmma wants them, and one record of each tile.
struct Ring {
  u8* memory;
  int stage = 0;
  u32 lap = 0;

  INLINE u32 x() const { return shared_address(memory) + stage * X_STAGE; }
  INLINE u8* records() const { return memory + STAGES * X_STAGE + stage * W_STAGE; }
  INLINE u32 full() const { return shared_address(memory) + STAGES * (X_STAGE + W_STAGE) + stage * 16; }
  INLINE u32 empty() const { return full() + 8; }
  INLINE void advance() {
    if (++stage == STAGES) stage = 0, lap ^= 1;
  }
};

struct Work {
  int expert, first_row, rows, first_tile, first_record, records;

  static INLINE int out_tiles(const Args& args) { return GATED ? args.tiles / 2 : args.tiles; }
  static INLINE int across(const Args& args) { return (out_tiles(args) + OUT_TILES - 1) / OUT_TILES; }
  static INLINE int down(const Args& args) { return GROUPED ? args.routes[0] : (args.rows + ROWS - 1) / ROWS; }
  static INLINE int count(const Args& args) { return across(args) * down(args); }

  INLINE Work(const Args& args, int index) {
    const int rank = blockIdx.x % SPLIT;
    first_record = rank * args.depth / SPLIT;
    records = (rank + 1) * args.depth / SPLIT - first_record;
    if (GROUPED) {
      const Batch batch = batches_of(args)[index / across(args)];
      expert = batch.expert, first_row = batch.first, rows = batch.count;
      first_tile = index % across(args) * OUT_TILES;
      if (expert == args.experts) records = 0;
    } else {
      const int band = index / (BAND * across(args)), inside = index - band * BAND * across(args);
      const int height = min(BAND, down(args) - band * BAND);
      expert = 0, first_row = (band * BAND + inside % height) * ROWS, rows = min(ROWS, args.rows - first_row);
      first_tile = inside / height * OUT_TILES;
    }
  }

  // Of the block's tile number `tile`: where its results go, and where it is stored. One past the end repeats the last.
  INLINE int out_tile(int tile) const { return first_tile + (GATED ? tile / 2 : tile); }
  INLINE int stored_tile(const Args& args, int tile) const {
    return expert * args.tiles + min(out_tile(tile), out_tiles(args) - 1) + (GATED ? tile % 2 * out_tiles(args) : 0);
  }
  INLINE int slot(const Args& args, int row) const {
    return GROUPED ? sorted_slots(args)[first_row + row] : first_row + row;
  }
};
