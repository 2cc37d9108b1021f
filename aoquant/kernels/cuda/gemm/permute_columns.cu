// Puts the columns of x in the stored order of an act-order weight. With ids, each slot gets its own row, in its
// expert's order. A row, or two, is shared out over args.n blocks.
//
// STAGED: the rows fit in shared memory, where picking single columns is cheap.
// ROWS: 1, or 2, whose values lie side by side there, so that one pick serves both.
#include "args.cuh"

constexpr int THREADS = 512, AHEAD = 2;
constexpr u32 LOWS = 0x5410, HIGHS = 0x7632;  // those halves of two words

extern "C" __global__ void __launch_bounds__(THREADS, 2) run(const __grid_constant__ Args args) {
  extern __shared__ uint4 staged[];
  let_next_start();
  const int pieces = args.depth * 16, slot = blockIdx.x / args.n * ROWS, last = min(slot + ROWS, args.rows) - 1;
  if (slot >= args.rows) return keep_place();
  if (args.ids) wait_for_inputs();
  const u64 expert = args.ids ? min((u64)args.ids[slot], (u64)args.experts - 1) : 0;
  const int4* const order = (const int4*)args.order + expert * 4 * pieces;
  const int first = blockIdx.x % args.n * THREADS + threadIdx.x, stride = args.n * THREADS;
  int4 columns[AHEAD][2];
  auto look_up = [&](int i, int piece) {
    if (piece < pieces) columns[i][0] = order[2 * piece], columns[i][1] = order[2 * piece + 1];
  };
  UNROLL for (int i = 0; i < AHEAD; i++) look_up(i, first + i * stride);
  wait_for_inputs();

  auto row = [&](int at) { return (const uint4*)(args.x + at / args.fan * args.x_stride); };
  if (STAGED && ROWS == 1) {
    for (int i = threadIdx.x; i < args.k / 8; i += THREADS) copy16(shared_address(staged + i), row(slot) + i);
    commit_copies();
    wait_for_copies<0>();
  } else if (STAGED) {
    _Pragma("unroll 4") for (int i = threadIdx.x; i < args.k / 8; i += THREADS) {
      const uint4 a = __ldcg(row(slot) + i), b = __ldcg(row(last) + i);
      auto zip = [](u32 a, u32 b, u32 c, u32 d) {
        return uint4{pick_bytes(a, b, LOWS), pick_bytes(a, b, HIGHS), pick_bytes(c, d, LOWS), pick_bytes(c, d, HIGHS)};
      };
      staged[2 * i] = zip(a.x, b.x, a.y, b.y), staged[2 * i + 1] = zip(a.z, b.z, a.w, b.w);
    }
  }
  __syncthreads();

  auto value = [&](int column) -> u32 {
    if (column >= args.k) return 0;
    return ROWS == 2 ? ((const u32*)staged)[column] : ((const u16*)(STAGED ? staged : row(slot)))[column];
  };
  for (int base = first; base < pieces; base += AHEAD * stride) {
    UNROLL for (int i = 0; i < AHEAD; i++) {
      const int piece = base + i * stride;
      if (piece >= pieces) break;
      const int4 a = columns[i][0], b = columns[i][1];
      look_up(i, piece + AHEAD * stride);
      const u32 v[8] = {value(a.x), value(a.y), value(a.z), value(a.w), value(b.x), value(b.y), value(b.z), value(b.w)};
      UNROLL for (int r = 0; r < ROWS && slot + r <= last; r++) {
        auto pair = [&](int at) { return pick_bytes(v[at], v[at + 1], r ? HIGHS : LOWS); };
        ((uint4*)args.y)[(i64)(slot + r) * pieces + piece] = {pair(0), pair(2), pair(4), pair(6)};
      }
    }
  }
}
