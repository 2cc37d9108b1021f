// What the producers and consumers of gemm.cu share: the pipeline, and the tile scheduler.
//
// Config has the fields of `Gemm` in gemm.py, and:  USE_TMA: for x.  USE_WGMMA: not mma.sync.  MOE: rows are slots,
// gathered by expert.  GATED: a warp's two tiles are a gate's and an up projection's.  EVICT_FIRST: each weight is read
// only once.  WEIGHTED, RESIDUAL: the epilogue applies args.topk_weights, and args.residual.
// BIASED: a gated or weighted result has a bias.  INTERLEAVED: a lane's two rows are a gate's and an up projection's.
#pragma once
#include "record.cuh"
#include "routes.cuh"

constexpr int NUM_WARPS = Config::NUM_WARPS, WARP_TILES = Config::WARP_TILES, BLOCK_M = Config::BLOCK_M;
constexpr int NUM_STAGES = Config::NUM_STAGES, SPLIT_K = Config::SPLIT_K, K_SLICES = Config::K_SLICES;
constexpr int PRODUCERS = 128, THREADS = NUM_WARPS * 32 + PRODUCERS, SLICE_WARPS = NUM_WARPS / K_SLICES;
constexpr int BLOCK_TILES = SLICE_WARPS * WARP_TILES, OUT_TILES = Config::GATED ? SLICE_WARPS : BLOCK_TILES;
constexpr int X_BYTES = Config::QUANTIZED ? 128 : 256, X_TILE = BLOCK_M * X_BYTES;  // of a k-tile: one row, and all
constexpr int X_STAGE = K_SLICES * X_TILE, W_TILE = K_SLICES * RECORD, W_STAGE = BLOCK_TILES * W_TILE;
constexpr bool TMA_WEIGHTS = HOPPER && !Config::ROW_MAJOR, USES_CP_ASYNC = !TMA_WEIGHTS || !Config::USE_TMA;
constexpr bool CLUSTERED = HOPPER && SPLIT_K > 1;
// M-blocks that are scheduled together, so that their x and their weights stay in L2.
constexpr int GROUP_M = Config::EVICT_FIRST ? 1 : 2048 / BLOCK_M;
static_assert(Config::M_STEP % 8 == 0 && BLOCK_M % Config::M_STEP == 0 && NUM_WARPS % K_SLICES == 0);
static_assert(NUM_STAGES >= 2, "a stage is released only while the next is in use");
static_assert(!Config::USE_WGMMA || (HOPPER && SLICE_WARPS % 4 == 0), "a warpgroup must lie in one k-slice");
static_assert(!Config::USE_TMA || (HOPPER && !Config::MOE && BLOCK_M <= 256), "TMA cannot gather rows");
static_assert(!Config::GATED || WARP_TILES == 2);
static_assert(!Config::QUANTIZED || (BITS == 8 && !GROUP_SIZE), "8-bit products are scaled in the epilogue alone");

// A stage is one k-tile for each k-slice: x as [64 columns][row][128 bytes], in wgmma's 128-byte swizzle, and the
// records as [tile][k-slice].
struct Pipeline {
  u8* smem;
  int stage = 0;
  u32 phase = 0;

  INLINE u32 x() const { return smem_address(smem) + stage * X_STAGE; }
  INLINE u8* records() const { return smem + NUM_STAGES * X_STAGE + stage * W_STAGE; }
  INLINE u32 full() const { return smem_address(smem) + NUM_STAGES * (X_STAGE + W_STAGE) + stage * 16; }
  INLINE u32 empty() const { return full() + 8; }
  INLINE void init_barriers() const {
    mbarrier_init(full(), USES_CP_ASYNC * PRODUCERS + TMA_WEIGHTS * 4 + Config::USE_TMA);
    mbarrier_init(empty(), NUM_WARPS * 32);
    if (HOPPER) fence_proxy_async();
  }
  INLINE void advance() {
    if (++stage != NUM_STAGES) return;
    stage = 0;
    phase ^= 1;
  }
};

INLINE int slice_of(int warp) { return K_SLICES == 1 ? 0 : warp / SLICE_WARPS; }
INLINE int warp_in_slice(int warp) { return warp - slice_of(warp) * SLICE_WARPS; }
INLINE int records_offset(int warp) { return warp_in_slice(warp) * WARP_TILES * W_TILE + slice_of(warp) * RECORD; }

// Some rows of x by some of one expert's tiles, over this block's part of K.
struct WorkTile {
  int expert, first_row, rows, first_tile, tiles, first_k_tile, k_tiles;

  static INLINE int out_tiles(const Args& args) { return Config::GATED ? args.n_tiles / 2 : args.n_tiles; }
  static INLINE int grid_m(const Args& args) { return Config::MOE ? args.routes[0] : (args.m + BLOCK_M - 1) / BLOCK_M; }
  static INLINE int grid_n(const Args& args) {
    const int least = (out_tiles(args) + OUT_TILES - 1) / OUT_TILES, clusters = gridDim.x / SPLIT_K;
    return Config::SPREAD ? (least * grid_m(args) + clusters - 1) / clusters * clusters / grid_m(args) : least;
  }
  static INLINE int count(const Args& args) { return grid_n(args) * grid_m(args); }

  INLINE WorkTile(const Args& args, int index) {
    const int rank = blockIdx.x % SPLIT_K, n_blocks = grid_n(args);
    first_k_tile = rank * args.k_tiles / SPLIT_K;
    k_tiles = (rank + 1) * args.k_tiles / SPLIT_K - first_k_tile;
    const int group = index / (GROUP_M * n_blocks), in_group = index - group * GROUP_M * n_blocks;
    const int group_m = min(GROUP_M, grid_m(args) - group * GROUP_M);
    const int m = group * GROUP_M + in_group % group_m, n = in_group / group_m;
    const MBlock block = Config::MOE ? m_blocks(args)[m] : MBlock{0, m * BLOCK_M, min(BLOCK_M, args.m - m * BLOCK_M)};
    expert = block.expert;
    first_row = block.first;
    rows = block.count;
    const int all = out_tiles(args);
    auto start = [&](int at) { return Config::SPREAD ? at * all / n_blocks : min(at * OUT_TILES, all); };
    first_tile = start(n);
    tiles = start(n + 1) - first_tile;
    if (!tiles || (Config::MOE && expert == args.num_experts)) k_tiles = 0;
  }

  // Of the block's tile number `tile`: whether there is one, where its results go, and where it is stored.
  INLINE bool has(int tile) const { return (Config::GATED ? tile / 2 : tile) < tiles; }
  INLINE int out_tile(int tile) const { return first_tile + (Config::GATED ? tile / 2 : tile); }
  INLINE int stored_tile(const Args& args, int tile) const {
    const int at = min(out_tile(tile), out_tiles(args) - 1);
    return expert * args.n_tiles + (Config::GATED ? gated_tile(args, at, tile % 2) : at);
  }
  INLINE int slot(const Args& args, int row) const {
    return Config::MOE ? sorted_slots(args)[first_row + row] : first_row + row;
  }
};
