// A checksum of each row of a matrix, by one warp. A change of any one value changes it.
#include "ptx.cuh"

constexpr int NUM_WARPS = 8;

extern "C" __global__ void __launch_bounds__(NUM_WARPS * 32) aoquant_head_checksum(const __grid_constant__ Args args) {
  const int row = blockIdx.x * NUM_WARPS + threadIdx.x / 32;
  pdl_wait();
  if (row >= args.rows) return;
  const uint4* const words = args.weight + (i64)row * args.row_vectors;
  u64 sum = 0;
  _Pragma("unroll 4") for (int i = threadIdx.x % 32; i < args.row_vectors; i += 32) {
    const uint4 vector = __ldcg(words + i);
    UNROLL for (int w = 0; w < 4; w++) sum += (u64)word_of(vector, w) * ((8 * i + 2 * w + 1) * 0x9e3779b1u);
  }
  UNROLL for (int mask = 16; mask; mask /= 2) {
    const u32 low_word = __shfl_xor_sync(~0u, (u32)sum, mask), high_word = __shfl_xor_sync(~0u, (u32)(sum >> 32), mask);
    sum += (u64)high_word << 32 | low_word;
  }
  if (threadIdx.x % 32 == 0) args.sums[row] = sum;
}
