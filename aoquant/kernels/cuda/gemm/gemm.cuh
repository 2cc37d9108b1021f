// What the two roles of gemm.cu share: the ring of stages, and the list of work.
//
// WARPS: consumer warps, a multiple of four.  TILES: tiles a warp.  ROWS: rows of x a block.  STAGES: of the ring.
// SPLIT: blocks that share one piece of work, each taking part of K.  QUANTIZED: x has eight bits, like the weight.
// TEAMS: groups of consumer warps that do the same inside a block, taking the records of its tiles in turn.
// SPREAD: the tiles are dealt out evenly over all blocks, although that leaves their warps partly idle.
// GROUPED: the rows are slots, gathered by expert.  GATED: a warp's two tiles are a gate's and an up projection's.
// WEIGHTED: each row of y is multiplied by its slot's share.  EVICT: each weight is read only once.
// RESIDUAL: that is added last.  WGMMA: sm_90's instruction is used, not mma.sync.
// MAPPED: the copy engine reads x, through a tensor map.
#pragma once
#include "record.cuh"
#include "routes.cuh"

constexpr int PRODUCERS = 128, THREADS = Config::NUM_WARPS * 32 + PRODUCERS;
constexpr int MEMBERS = Config::NUM_WARPS / Config::K_SLICES, BLOCK_TILES = MEMBERS * Config::WARP_TILES, OUT_TILES = Config::GATED ? MEMBERS : BLOCK_TILES;
constexpr int X_BYTES = Config::QUANTIZED_X ? 128 : 256, X_RECORD = Config::BLOCK_M * X_BYTES;  // of 128 columns: one row, and all
constexpr int X_STAGE = Config::K_SLICES * X_RECORD, W_TILE = Config::K_SLICES * RECORD, W_STAGE = BLOCK_TILES * W_TILE;
constexpr bool BULK = HOPPER && !Config::ROW_MAJOR;
constexpr bool BY_LANES = !BULK || !Config::USE_TMA;  // some of a stage comes through cp.async
constexpr bool CLUSTERED = HOPPER && Config::SPLIT_K > 1;
// Blocks of rows that are worked on together, so that their x and their weights stay in L2.
constexpr int BAND = Config::EVICT_FIRST ? 1 : 2048 / Config::BLOCK_M;

// A stage is 128 columns of everything for each team: x as [64 columns][row][128 bytes], with each row's 16-byte pieces
// swizzled as wgmma wants them, and the records as [tile][team].
struct Ring {
  u8* memory;
  int stage = 0;
  u32 lap = 0;

  INLINE u32 x() const { return smem_address(memory) + stage * X_STAGE; }
  INLINE u8* records() const { return memory + Config::NUM_STAGES * X_STAGE + stage * W_STAGE; }
  INLINE u32 full() const { return smem_address(memory) + Config::NUM_STAGES * (X_STAGE + W_STAGE) + stage * 16; }
  INLINE u32 empty() const { return full() + 8; }
  INLINE void advance() {
    if (++stage == Config::NUM_STAGES) stage = 0, lap ^= 1;
  }
};

INLINE int team_of(int warp) { return Config::K_SLICES == 1 ? 0 : warp / MEMBERS; }
INLINE int member_of(int warp) { return warp - team_of(warp) * MEMBERS; }
INLINE int records_of(int warp) { return member_of(warp) * Config::WARP_TILES * W_TILE + team_of(warp) * RECORD; }  // in a stage

struct Work {
  int expert, first_row, rows, first_tile, tiles, first_record, records;

  static INLINE int out_tiles(const Args& args) { return Config::GATED ? args.n_tiles / 2 : args.n_tiles; }
  static INLINE int down(const Args& args) { return Config::MOE ? args.routes[0] : (args.m + Config::BLOCK_M - 1) / Config::BLOCK_M; }
  static INLINE int across(const Args& args) {
    const int least = (out_tiles(args) + OUT_TILES - 1) / OUT_TILES, clusters = gridDim.x / Config::SPLIT_K;
    return Config::SPREAD ? (least * down(args) + clusters - 1) / clusters * clusters / down(args) : least;
  }
  static INLINE int count(const Args& args) { return across(args) * down(args); }

  INLINE Work(const Args& args, int index) {
    const int rank = blockIdx.x % Config::SPLIT_K, pieces = across(args);
    first_record = rank * args.k_tiles / Config::SPLIT_K;
    records = (rank + 1) * args.k_tiles / Config::SPLIT_K - first_record;
    const int band = index / (BAND * pieces), inside = index - band * BAND * pieces;
    const int height = min(BAND, down(args) - band * BAND);
    const int line = band * BAND + inside % height, piece = inside / height;
    const MBlock batch = Config::MOE ? m_blocks(args)[line] : MBlock{0, line * Config::BLOCK_M, min(Config::BLOCK_M, args.m - line * Config::BLOCK_M)};
    expert = batch.expert, first_row = batch.first, rows = batch.count;
    auto start = [&](int at) { return Config::SPREAD ? at * out_tiles(args) / pieces : min(at * OUT_TILES, out_tiles(args)); };
    first_tile = start(piece), tiles = start(piece + 1) - first_tile;
    if (!tiles || (Config::MOE && expert == args.num_experts)) records = 0;
  }

  // Of the block's tile number `tile`: whether there is one, where its results go, and where it is stored.
  INLINE bool has(int tile) const { return (Config::GATED ? tile / 2 : tile) < tiles; }
  INLINE int out_tile(int tile) const { return first_tile + (Config::GATED ? tile / 2 : tile); }
  INLINE int stored_tile(const Args& args, int tile) const {
    return expert * args.n_tiles + min(out_tile(tile), out_tiles(args) - 1) + (Config::GATED ? tile % 2 * out_tiles(args) : 0);
  }
  INLINE int slot(const Args& args, int row) const {
    return Config::MOE ? sorted_slots(args)[first_row + row] : first_row + row;
  }
};
