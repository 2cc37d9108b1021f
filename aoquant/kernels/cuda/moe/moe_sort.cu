// Sorts slots by expert, and cuts each expert's slots into batches of at most ROWS. One block does it all.
// The order within an expert varies from run to run, which changes no result: each slot is a row of its own.
#include "routes.cuh"

extern "C" __global__ void __launch_bounds__(1024) aoquant_moe_sort(const __grid_constant__ Args args) {
  extern __shared__ int places[];  // [experts + 1]: first each expert's count, then where its next slot goes
  pdl_launch_dependents();
  for (int i = threadIdx.x; i <= args.num_experts; i += blockDim.x) places[i] = 0;
  __syncthreads();
  pdl_wait();
  auto expert_of = [&](int slot) { return (int)min((u64)args.topk_ids[slot], (u64)args.num_experts); };
  _Pragma("unroll 4") for (int slot = threadIdx.x; slot < args.m; slot += blockDim.x) {
    atomicAdd(places + expert_of(slot), 1);
  }
  __syncthreads();

  if (threadIdx.x < 32) {
    int slots_before = 0, batches_before = 0;
    for (int expert = threadIdx.x; expert - (int)threadIdx.x <= args.num_experts; expert += 32) {
      const int count = expert <= args.num_experts ? places[expert] : 0, batches = (count + Config::BLOCK_M - 1) / Config::BLOCK_M;
      int slots_so_far = count, batches_so_far = batches;
      UNROLL for (int distance = 1; distance < 32; distance *= 2) {
        const int more_slots = __shfl_up_sync(~0u, slots_so_far, distance);
        const int more_batches = __shfl_up_sync(~0u, batches_so_far, distance);
        if (threadIdx.x >= distance) slots_so_far += more_slots, batches_so_far += more_batches;
      }
      const int first = slots_before + slots_so_far - count;
      if (expert <= args.num_experts) places[expert] = first;
      MBlock* const to = m_blocks(args) + batches_before + batches_so_far - batches;
      for (int i = 0; i < batches; i++) to[i] = {expert, first + i * Config::BLOCK_M, min(Config::BLOCK_M, count - i * Config::BLOCK_M)};
      slots_before += __shfl_sync(~0u, slots_so_far, 31);
      batches_before += __shfl_sync(~0u, batches_so_far, 31);
    }
    if (threadIdx.x == 0) args.routes[0] = batches_before;
  }
  __syncthreads();
  _Pragma("unroll 4") for (int slot = threadIdx.x; slot < args.m; slot += blockDim.x) {
    sorted_slots(args)[atomicAdd(places + expert_of(slot), 1)] = slot;
  }
}
