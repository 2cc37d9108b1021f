// Writes the float matrix, [16 * n_tiles, 128 * k_tiles] in stored column order, for cuBLAS. A warp takes one record.
#include "record.cuh"

extern "C" __global__ void __launch_bounds__(128) aoquant_dequantize(const __grid_constant__ Args args) {
  __shared__ uint4 smem[4][RECORD / 16];
  pdl_wait();
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, tile = blockIdx.x, k_tile = blockIdx.y * 4 + warp;
  if (k_tile >= args.k_tiles) return;
  const u8* const record = (const u8*)smem[warp];
  copy_record(args, smem_address(record), tile_at(args, tile).codes + k_tile * RECORD_STRIDE, lane);
  cp_async_commit();
  cp_async_wait<0>();
  __syncwarp();

  Codes codes;
  Group group;
  const i64 first_row = tile * 16 + lane / 4 * 2;
  UNROLL for (int step = 0; step < 8; step += 2) {
    u32 a[2][4];
    UNROLL for (int i = 0; i < 2; i++) {
      if ((step + i) % 4 == 0) codes.load(record, step / 4, lane);
      if ((step + i) % GROUP_STEPS == 0) group.load(record, (step + i) / GROUP_STEPS, lane);
      decode<false>(a[i], codes, group, step + i);
      UNROLL for (int j = 0; j < 4; j++) {
        const float scale = GROUP_SIZE ? group.scale[j % 2] : args.row_scales[first_row + j % 2];
        a[i][j] = pair_of(low(a[i][j]) * scale, high(a[i][j]) * scale);
      }
    }
    UNROLL for (int row = 0; row < 2; row++) {
      ((uint4*)args.y)[((first_row + row) * args.k_tiles + k_tile) * 16 + step * 2 + lane % 4] =
          transpose_quad({a[0][row], a[0][row + 2], a[1][row], a[1][row + 2]});
    }
  }
}
