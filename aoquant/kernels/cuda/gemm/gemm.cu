// The GEMM: the warp-specialized matmul for many rows of x, dense or grouped by expert.
//
//   producers (4 warps) ──▶ pipeline of stages in shared memory ──▶ consumers (NUM_WARPS warps) ──▶ epilogue ──▶ y
//
// The weight is the tensor cores' A operand, dequantized in registers, and x is B, so BLOCK_M can be any multiple of
// eight. Blocks are persistent and walk through the work tiles. Where there are too few of those for the GPU, split-K
// gives each to several blocks, which add their accumulators in a fixed order: through distributed shared memory in a
// cluster, or else through float32 copies of y that sum_partials.cu adds. K_SLICES does the same inside a block.
#include "gemm_epilogue.cuh"
#include "gemm_producer.cuh"

// One work tile of at most M rows. An expert's last one is seldom full, so it runs the smallest mainloop that holds it.
template <int M> INLINE void consume(const Args& args, const WorkTile& work, Pipeline& pipeline, int warp, int lane) {
  if constexpr (M < BLOCK_M) {
    if (work.rows > M) return consume<M + Config::M_STEP>(args, work, pipeline, warp, lane);
  }
  const Epilogue<M> epilogue(args, work, warp_in_slice(warp), lane);
  Acc acc[WARP_TILES][M / 2] = {};
  if constexpr (Config::USE_WGMMA) mainloop_wgmma<M>(acc, pipeline, work.k_tiles, warp, lane);
  else mainloop_mma<M>(acc, pipeline, work.k_tiles, warp, lane);
  epilogue.reduce_and_store(args, work, acc, (float4*)pipeline.smem, warp, lane);
}

extern "C" __global__ void __launch_bounds__(THREADS, Config::BLOCKS_PER_SM)
aoquant_gemm(const __grid_constant__ Args args) {
  extern __shared__ __align__(1024) u8 smem[];
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  if (Config::SPREAD && !Config::GATED) pdl_launch_dependents();
  Pipeline pipeline = {smem};
  if (threadIdx.x < NUM_STAGES) Pipeline{smem, (int)threadIdx.x}.init_barriers();
  fill_pair_table();
  __syncthreads();
  // An MoE block's weighted GEMM follows its gated one, which lets it start only once the routes are there.
  if (Config::MOE && !Config::WEIGHTED) pdl_wait();

  if (warp >= NUM_WARPS) {
    if constexpr (Config::CONSUMER_REGISTERS > 0) setmaxnreg_dec<Config::PRODUCER_REGISTERS>();
    produce(args, pipeline, warp - NUM_WARPS, lane);
    if (CLUSTERED) cluster_sync();  // the one in the consumers' epilogue
    if (CLUSTERED) cluster_sync_relaxed();
  } else {
    if constexpr (Config::CONSUMER_REGISTERS > 0) setmaxnreg_inc<Config::CONSUMER_REGISTERS>();
    pdl_wait();
    pdl_launch_dependents();
    const int count = WorkTile::count(args);
    for (int index = blockIdx.x / SPLIT_K; index < count; index += gridDim.x / SPLIT_K) {
      consume<Config::M_STEP>(args, WorkTile(args, index), pipeline, warp, lane);
    }
    if (CLUSTERED) cluster_sync_relaxed();
  }
}
