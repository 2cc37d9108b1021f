// Sorts slots by expert, and cuts each expert's slots into m-blocks, as vLLM's moe_align_block_size does. Every
// block counts all slots, and then places its own run of them, since one SM alone is slow to scatter them.
// The order within an expert varies from run to run, which changes no result: each slot has its own row.
#include "routes.cuh"

constexpr int BLOCK_M = Config::BLOCK_M, BATCH = 8;  // ids that a thread loads at once

// The first warp adds the place of each expert's first slot to its `earlier` count, and in block 0 lists its m-blocks.
INLINE void list_m_blocks(const Args& args, int* earlier, const int* later) {
  int slots_before = 0, blocks_before = 0;
  for (int expert = threadIdx.x; expert - (int)threadIdx.x <= args.num_experts; expert += 32) {
    const int count = expert <= args.num_experts ? earlier[expert] + later[expert] : 0;
    const int blocks = (count + BLOCK_M - 1) / BLOCK_M;
    int slots_so_far = count, blocks_so_far = blocks;
    UNROLL for (int by = 1; by < 32; by *= 2) {  // two inclusive scans
      const int more_slots = __shfl_up_sync(~0u, slots_so_far, by);
      const int more_blocks = __shfl_up_sync(~0u, blocks_so_far, by);
      if (threadIdx.x >= by) slots_so_far += more_slots;
      if (threadIdx.x >= by) blocks_so_far += more_blocks;
    }
    const int first = slots_before + slots_so_far - count;
    if (expert <= args.num_experts) earlier[expert] += first;
    MBlock* const to = m_blocks(args) + blocks_before + blocks_so_far - blocks;
    for (int i = 0; blockIdx.x == 0 && i < blocks; i++) {
      to[i] = {expert, first + i * BLOCK_M, min(BLOCK_M, count - i * BLOCK_M)};
    }
    slots_before += __shfl_sync(~0u, slots_so_far, 31);
    blocks_before += __shfl_sync(~0u, blocks_so_far, 31);
  }
  if (blockIdx.x == 0 && threadIdx.x == 0) args.routes[0] = blocks_before;
}

extern "C" __global__ void __launch_bounds__(1024) aoquant_moe_sort(const __grid_constant__ Args args) {
  extern __shared__ int earlier[];  // [num_experts + 1]: slots before this block's, then where its next slot goes
  int* const later = earlier + args.num_experts + 1;
  const int run = (args.m + gridDim.x - 1) / gridDim.x, first = blockIdx.x * run;
  pdl_launch_dependents();
  for (int i = threadIdx.x; i < 2 * args.num_experts + 2; i += blockDim.x) earlier[i] = 0;
  __syncthreads();
  pdl_wait();
  auto expert_of = [&](int slot) { return (int)min((u64)args.topk_ids[slot], (u64)args.num_experts); };
  for (int base = threadIdx.x; base < args.m; base += BATCH * blockDim.x) {
    int experts[BATCH];
    UNROLL for (int i = 0; i < BATCH; i++) experts[i] = expert_of(min((int)(base + i * blockDim.x), args.m - 1));
    UNROLL for (int i = 0; i < BATCH; i++) {
      const int slot = base + i * blockDim.x;
      if (slot < args.m) atomicAdd((slot < first ? earlier : later) + experts[i], 1);
    }
  }
  __syncthreads();
  if (threadIdx.x < 32) list_m_blocks(args, earlier, later);
  __syncthreads();
  for (int slot = first + threadIdx.x; slot < min(first + run, args.m); slot += blockDim.x) {
    sorted_slots(args)[atomicAdd(earlier + expert_of(slot), 1)] = slot;
  }
}
