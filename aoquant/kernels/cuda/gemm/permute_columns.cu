// Puts the columns of x in the stored order of an act-order weight. With ids, each slot gets its own row, in its
// expert's order. A row, or two, is shared out over args.parts blocks.
//
// Config: STAGED: the rows fit in shared memory, where gathering single columns is cheap.
// BLOCK_M: 1, or 2, whose values lie side by side there, so that one load serves both.
#include "ptx.cuh"

constexpr int THREADS = 512, AHEAD = 2, BLOCK_M = Config::BLOCK_M;
static_assert(BLOCK_M == 1 || (BLOCK_M == 2 && Config::STAGED));
constexpr u32 LOWS = 0x5410, HIGHS = 0x7632;  // those halves of two words

extern "C" __global__ void __launch_bounds__(THREADS, 2) aoquant_permute_columns(const __grid_constant__ Args args) {
  extern __shared__ uint4 staged[];
  pdl_launch_dependents();
  const int vectors = args.k_tiles * 16;
  const int slot = blockIdx.x / args.parts * BLOCK_M, last = min(slot + BLOCK_M, args.m) - 1;
  if (slot >= args.m) return hold_half_sm();
  if (args.topk_ids) pdl_wait();
  const u64 expert = args.topk_ids ? min((u64)args.topk_ids[slot], (u64)args.num_experts - 1) : 0;
  const int4* const order = args.order + expert * 4 * vectors;
  const int first = blockIdx.x % args.parts * THREADS + threadIdx.x, stride = args.parts * THREADS;
  int4 columns[AHEAD][2];
  auto look_up = [&](int i, int vector) {
    UNROLL for (int h = 0; h < 2 && vector < vectors; h++) columns[i][h] = order[2 * vector + h];
  };
  UNROLL for (int i = 0; i < AHEAD; i++) look_up(i, first + i * stride);
  pdl_wait();

  auto row = [&](int at) { return (const uint4*)(args.x + at / args.top_k * args.x_stride); };
  if (Config::STAGED && BLOCK_M == 1) {
    for (int i = threadIdx.x; i < args.k / 8; i += THREADS) cp_async(smem_address(staged + i), row(slot) + i);
    cp_async_commit();
    cp_async_wait<0>();
  } else if (Config::STAGED) {
    _Pragma("unroll 4") for (int i = threadIdx.x; i < args.k / 8; i += THREADS) {
      const uint4 a = __ldcg(row(slot) + i), b = __ldcg(row(last) + i);
      auto zip = [](u32 a, u32 b, u32 c, u32 d) {
        return uint4{prmt(a, b, LOWS), prmt(a, b, HIGHS), prmt(c, d, LOWS), prmt(c, d, HIGHS)};
      };
      staged[2 * i] = zip(a.x, b.x, a.y, b.y);
      staged[2 * i + 1] = zip(a.z, b.z, a.w, b.w);
    }
  }
  __syncthreads();

  auto value = [&](int column) -> u32 {
    if (column >= args.k) return 0;
    return BLOCK_M == 2 ? ((const u32*)staged)[column] : ((const u16*)(Config::STAGED ? staged : row(slot)))[column];
  };
  for (int base = first; base < vectors; base += AHEAD * stride) {
    UNROLL for (int i = 0; i < AHEAD; i++) {
      const int vector = base + i * stride;
      if (vector >= vectors) break;
      const int4 a = columns[i][0], b = columns[i][1];
      look_up(i, vector + AHEAD * stride);
      const u32 v[8] = {value(a.x), value(a.y), value(a.z), value(a.w), value(b.x), value(b.y), value(b.z), value(b.w)};
      UNROLL for (int r = 0; r < BLOCK_M && slot + r <= last; r++) {
        auto pair = [&](int at) { return prmt(v[at], v[at + 1], r ? HIGHS : LOWS); };
        args.y[(i64)(slot + r) * vectors + vector] = {pair(0), pair(2), pair(4), pair(6)};
      }
    }
  }
}
