// Causal attention of absorbed queries over the paged latent cache, which already holds the step's own tokens.
//
//   rows:     | token 0: heads 0 .. NUM_HEADS - 1 | token 1 | ...      all heads share the keys, so they are packed
//   columns:  | page | page | ...                                       two stages take turns
//
// Each row's weighted mean of the latents goes to `args.parts`. Where positions are split over blocks, each split has
// its own, with the log2 of its sum of weights in `args.log_sums`, and latent_values.cu merges them. Lengths are read
// on the device, so one graph serves them all.
#include "latent_mma.cuh"
#if HOPPER
#include "latent_wgmma.cuh"
#endif

constexpr bool USE_WGMMA = BLOCK_M == 64;
static_assert(USE_WGMMA ? HOPPER && Config::TILED && RANK % 128 == 0 : BLOCK_M == with_mma::ROWS);
static_assert(PAGE_SIZE == 16 && SPLIT_UNIT % with_mma::ROWS == 0, "a split is whole stages, and a stage whole pages");

extern "C" __global__ void __launch_bounds__(THREADS, Config::BLOCKS_PER_SM)
aoquant_latent_attention(const __grid_constant__ Args args) {
  extern __shared__ __align__(1024) u8 shared[];
  pdl_launch_dependents();
  const Work work(args);
  if (work.num_rows <= 0) return hold_half_sm();
#if HOPPER
  if (USE_WGMMA) return with_wgmma::attend(args, work, shared);
#endif
  with_mma::attend(args, work, shared);
}
