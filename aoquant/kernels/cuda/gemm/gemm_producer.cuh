// The producers of gemm.cu: four warps that keep the pipeline full, running ahead into the next work tile.
#pragma once
#include "gemm.cuh"
#include "prefetch.cuh"

// The two loaders of x. Rows and columns past the last become zeros. This one is a template because only the kernels
// that use it have `args.x_map`.
template <typename TmaArgs> struct TmaLoader {
  INLINE TmaLoader(const TmaArgs&, const WorkTile&, int, int) {}
  static INLINE void prefetch(const TmaArgs& args, int warp) {
    if (warp == 0 && elect_one()) tma_prefetch_map(&args.x_map);
  }

  INLINE void load(const TmaArgs& args, const WorkTile& work, const Pipeline& to, int k_tile, int warp) const {
    constexpr int BOXES = X_BYTES / 128;
    const int boxes = BOXES * (K_SLICES == 1 ? 1 : min(K_SLICES, work.k_tiles - k_tile));
    if (warp > 0 || !elect_one()) return;
    mbarrier_expect_tx(to.full(), boxes * BLOCK_M * 128);
    UNROLL for (int i = 0; i < K_SLICES * BOXES; i++) {
      const int byte = (work.first_k_tile + k_tile) * X_BYTES + i * 128;
      if (i < boxes) tma_load_2d(to.x() + i * BLOCK_M * 128, &args.x_map, byte, work.first_row, to.full());
    }
  }
};

struct CpAsyncLoader {
  static constexpr int VECTORS = X_BYTES / 16, PASS_ROWS = PRODUCERS / VECTORS, PASSES = BLOCK_M / PASS_ROWS;
  static_assert(BLOCK_M % PASS_ROWS == 0);
  int vector, first_row;
  int gathered[(PASSES + VECTORS - 1) / VECTORS];  // the lanes that copy the same rows each look up one of them

  INLINE CpAsyncLoader(const Args& args, const WorkTile& work, int warp, int lane)
      : vector(lane % VECTORS), first_row((warp * 32 + lane) / VECTORS) {
    UNROLL for (int i = 0; Config::MOE && i * VECTORS < PASSES; i++) {
      gathered[i] = work.slot(args, min(first_row + (i * VECTORS + vector) * PASS_ROWS, work.rows - 1)) / args.top_k;
    }
  }
  static INLINE void prefetch(const Args&, int) {}

  INLINE void load(const Args& args, const WorkTile& work, const Pipeline& to, int k_tile, int) const {
    const u32 stride = args.x_stride;
    const u32 swizzled = vector / 8 * BLOCK_M * 128 + first_row * 128 + (vector ^ first_row) % 8 * 16;
    UNROLL for (int slice = 0; slice < K_SLICES; slice++) {
      if (slice > 0 && k_tile + slice >= work.k_tiles) break;
      const u32 offset = (work.first_k_tile + k_tile + slice) * X_BYTES + vector * 16;
      const int rows = Config::QUANTIZED || offset < 2 * args.k ? work.rows - first_row : 0;
      const u8* const from = pinned(args.x + (Config::MOE ? 0 : (u64)(work.first_row + first_row) * stride) + offset);
      UNROLL for (int i = 0; i < PASSES; i++) {
        const u32 row = Config::MOE ? __shfl_sync(~0u, gathered[i / VECTORS], i % VECTORS, VECTORS) : i * PASS_ROWS;
        const u32 address = to.x() + slice * X_TILE + swizzled + i * PASS_ROWS * 128;
        cp_async_zfill(address, from + (u64)row * stride, i * PASS_ROWS < rows);
      }
    }
  }
};
using XLoader = Select<Config::USE_TMA, TmaLoader<Args>, CpAsyncLoader>::type;

// One warp's quarter of the tiles. One that the block does not have keeps whatever the stage held, and is never stored.
struct WeightLoader {
  static constexpr int TILES = (BLOCK_TILES + 3) / 4;
  const u8* codes[TILES];
  int tiles;

  INLINE WeightLoader(const Args& args, const WorkTile& work, int warp) {
    UNROLL for (int i = 0; i < TILES; i++) {
      codes[i] = tile_at(args, work.stored_tile(args, warp * TILES + i)).codes + work.first_k_tile * RECORD_STRIDE;
    }
    int own = 0;
    UNROLL for (int i = 0; i < TILES; i++) own += work.has(warp * TILES + i);
    tiles = own;
  }

  INLINE void load(const Args& args, const WorkTile& work, const Pipeline& to, int k_tile, int warp, u64 policy) const {
    const u32 address = smem_address(to.records()) + warp * TILES * W_TILE;
    const int count = K_SLICES == 1 ? 1 : min(K_SLICES, work.k_tiles - k_tile);
    if (TMA_WEIGHTS && elect_one()) {
      mbarrier_expect_tx(to.full(), tiles * count * RECORD);
      UNROLL for (int i = 0; i < TILES; i++) {
        if (i < tiles) tma_load_1d(address + i * W_TILE, codes[i] + k_tile * RECORD, count * RECORD, to.full(), policy);
      }
    }
    UNROLL for (int i = 0; !TMA_WEIGHTS && i < TILES * K_SLICES; i++) {
      const u8* const from = codes[i / K_SLICES] + (k_tile + i % K_SLICES) * RECORD_STRIDE;
      if (i / K_SLICES < tiles && i % K_SLICES < count) copy_record(args, address + i * RECORD, from, threadIdx.x % 32);
    }
  }
};

INLINE void produce(const Args& args, Pipeline pipeline, int warp, int lane) {
  XLoader::prefetch(args, warp);
  const u64 policy = cache_policy(Config::EVICT_FIRST);
  bool waited = false;
  const int count = WorkTile::count(args);
  for (int index = blockIdx.x / SPLIT_K; index < count; index += gridDim.x / SPLIT_K) {
    const WorkTile work(args, index);
    const WeightLoader weights(args, work, warp);
    int prefetched = 0;
    if (!waited) {  // weights do not depend on the previous kernel, so the pipeline is filled with them first
      for (Pipeline at = pipeline; prefetched < work.k_tiles && !at.phase; at.advance()) {
        weights.load(args, work, at, prefetched, warp, policy);
        prefetched += K_SLICES;
      }
      constexpr bool MAY_FETCH_AHEAD = HOPPER && Config::SPREAD && !Config::GATED && !Config::MERGED;
      if (MAY_FETCH_AHEAD && warp == 3) prefetch_later_weights(args.ahead[0], lane);
      pdl_wait();
      pdl_launch_dependents();
      waited = true;
    }
    const XLoader x(args, work, warp, lane);
    for (int k_tile = 0; k_tile < work.k_tiles; k_tile += K_SLICES) {
      if (k_tile >= prefetched) {
        mbarrier_wait(pipeline.empty(), pipeline.phase ^ 1);
        weights.load(args, work, pipeline, k_tile, warp, policy);
      }
      x.load(args, work, pipeline, k_tile, warp);
      if (USES_CP_ASYNC) cp_async_mbarrier_arrive(pipeline.full());
      pipeline.advance();
    }
  }
  cp_async_commit();
  cp_async_wait<0>();
}
