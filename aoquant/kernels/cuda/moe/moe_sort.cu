// Sorts slots by expert, and cuts each expert's slots into m-blocks, as vLLM's moe_align_block_size does. One block
// does it all. The order within an expert varies from run to run, which changes no result: each slot has its own row.
#include "routes.cuh"

constexpr int BLOCK_M = Config::BLOCK_M;

// The first warp turns each expert's count into the place of its first slot, and lists its m-blocks.
INLINE void list_m_blocks(const Args& args, int* places) {
  int slots_before = 0, blocks_before = 0;
  for (int expert = threadIdx.x; expert - (int)threadIdx.x <= args.num_experts; expert += 32) {
    const int count = expert <= args.num_experts ? places[expert] : 0, blocks = (count + BLOCK_M - 1) / BLOCK_M;
    int slots_so_far = count, blocks_so_far = blocks;
    UNROLL for (int by = 1; by < 32; by *= 2) {  // two inclusive scans
      const int more_slots = __shfl_up_sync(~0u, slots_so_far, by);
      const int more_blocks = __shfl_up_sync(~0u, blocks_so_far, by);
      if (threadIdx.x >= by) slots_so_far += more_slots;
      if (threadIdx.x >= by) blocks_so_far += more_blocks;
    }
    const int first = slots_before + slots_so_far - count;
    if (expert <= args.num_experts) places[expert] = first;
    MBlock* const to = m_blocks(args) + blocks_before + blocks_so_far - blocks;
    for (int i = 0; i < blocks; i++) to[i] = {expert, first + i * BLOCK_M, min(BLOCK_M, count - i * BLOCK_M)};
    slots_before += __shfl_sync(~0u, slots_so_far, 31);
    blocks_before += __shfl_sync(~0u, blocks_so_far, 31);
  }
  if (threadIdx.x == 0) args.routes[0] = blocks_before;
}

extern "C" __global__ void __launch_bounds__(1024) aoquant_moe_sort(const __grid_constant__ Args args) {
  extern __shared__ int places[];  // [num_experts + 1]: first each expert's count, then where its next slot goes
  pdl_launch_dependents();
  for (int i = threadIdx.x; i <= args.num_experts; i += blockDim.x) places[i] = 0;
  __syncthreads();
  pdl_wait();
  auto expert_of = [&](int slot) { return (int)min((u64)args.topk_ids[slot], (u64)args.num_experts); };
  auto next_place = [&](int slot) { return atomicAdd(places + expert_of(slot), 1); };
  _Pragma("unroll 4") for (int slot = threadIdx.x; slot < args.m; slot += blockDim.x) next_place(slot);
  __syncthreads();
  if (threadIdx.x < 32) list_m_blocks(args, places);
  __syncthreads();
  _Pragma("unroll 4") for (int slot = threadIdx.x; slot < args.m; slot += blockDim.x) {
    sorted_slots(args)[next_place(slot)] = slot;
  }
}
