// The pipelined product for many rows of x, dense or grouped by expert.
//
//   producers (4 warps) ──▶ ring of stages in shared memory ──▶ consumers (WARPS warps) ──▶ y
//
// The weight is the tensor cores' A operand, decoded in registers, and x is B, so a block's height can be any multiple
// of eight rows. Blocks are resident and walk through the list of work. Where the list is too short for the GPU, SPLIT
// blocks share each item and add their sums in a fixed order: through each other's shared memory in a cluster, or
// without clusters through float32 copies of y that combine.cu adds. TEAMS do the same inside a block.
#include "gemm_load.cuh"
#include "gemm_multiply.cuh"

constexpr int RESULTS = GATED ? 1 : TILES;

// Turns a lane's sums into its two neighbouring columns of y, for each of its tiles.
struct Output {
  float2 scale[TILES], bias[RESULTS];
  int column[RESULTS];

  INLINE Output(const Args& args, const Work& work, int warp, int lane) {
    const bool real = !GROUPED || work.expert < args.experts;
    const bool biased = !GATED && !WEIGHTED && real && (CLUSTERED || blockIdx.x % SPLIT == 0);
    UNROLL for (int tile = 0; tile < TILES; tile++) {
      const int stored = work.stored_tile(args, warp * TILES + tile);
      scale[tile] = !GROUP && real ? ((const float2*)tile_at(args, stored).row_scales)[lane / 4] : float2{1, 1};
    }
    UNROLL for (int i = 0; i < RESULTS; i++) {
      column[i] = work.has(warp * TILES + i) ? work.out_tile(warp * TILES + i) * 16 + lane / 4 * 2 : args.n;
      const Matrix matrix = matrix_of(args, column[i] / 16);
      const u16* from = matrix.bias + (i64)work.expert * args.n + column[i] - matrix.first_tile * 16;
      bias[i].x = biased && matrix.bias && column[i] < args.n ? low(from[0]) : 0;
      bias[i].y = biased && matrix.bias && column[i] + 1 < args.n ? low(from[1]) : 0;
    }
  }

  // `sums` is one m16n8 result a tile: {first column, second column} by {even row, odd row}.
  INLINE void store(const Args& args, const float4 (&sums)[TILES], int odd, int slot, float factor) const {
    float2 values[TILES];
    UNROLL for (int tile = 0; tile < TILES; tile++) {
      values[tile] = {(odd ? sums[tile].y : sums[tile].x) * scale[tile].x * factor,
                      (odd ? sums[tile].w : sums[tile].z) * scale[tile].y * factor};
    }
    if (GATED) values[0] = {silu(values[0].x) * values[TILES - 1].x, silu(values[0].y) * values[TILES - 1].y};
    UNROLL for (int i = 0; i < RESULTS; i++) {
      const int left = args.n - column[i];
      const i64 at = (i64)slot * args.n + column[i];
      // Left to itself, the compiler fuses this sum for some rows only, and an expert's rows come in any order.
      float2 value = {__fadd_rn(values[i].x, bias[i].x), __fadd_rn(values[i].y, bias[i].y)};
      if (RESIDUAL && left > 0) value.x += low(__ldcg(args.residual + at));
      if (RESIDUAL && left > 1) value.y += low(__ldcg(args.residual + at + 1));
      if (SPLIT > 1 && !CLUSTERED) {
        float* to = (float*)args.y + ((i64)slot * SPLIT + blockIdx.x % SPLIT) * args.n + column[i];
        if (left > 0) to[0] = value.x;
        if (left > 1) to[1] = value.y;
      } else {
        u16* to = (u16*)args.y + at;
        const u32 pair = pair_of(value.x, value.y);
        if (!ODD_WIDTH && left > 0) *(u32*)to = pair;
        if (ODD_WIDTH && left > 0) to[0] = pair;
        if (ODD_WIDTH && left > 1) to[1] = pair >> 16;
      }
    }
  }
};

template <int N> INLINE void consume(const Args& args, const Work& work, Ring& ring, int warp, int lane) {
  const int team = team_of(warp), member = member_of(warp);
  const Output output(args, work, member, lane);
  // Lane l fetches what rows l, l + 32, ... need at the end, now, so that the main loop hides the wait.
  int slots[(N + 31) / 32];
  float factors[(N + 31) / 32];
  UNROLL for (int i = 0; i * 32 < N; i++) {
    slots[i] = work.slot(args, min(i * 32 + lane, work.rows - 1));
    factors[i] = QUANTIZED ? args.x_scales[GROUPED ? slots[i] / args.fan : slots[i]] : 1;
    if (WEIGHTED) factors[i] *= share_of(args, slots[i]);
  }

  Sum sums[TILES][N / 2] = {};
  multiply<N>(sums, ring, work.records, warp, lane);
  auto own = [&](int tile, int j) {
    const Sum* four = sums[tile] + 4 * j;
    return float4{(float)four[0], (float)four[1], (float)four[2], (float)four[3]};
  };

  constexpr int SHARERS = CLUSTERED ? SPLIT : 1;
  constexpr bool EXCHANGED = SHARERS * TEAMS > 1;
  // [team][member][tile][N / 8][lane]
  auto exchange = [&](int its_team, int i) {
    return (float4*)ring.memory + ((its_team * MEMBERS + member) * TILES * N / 8 + i) * 32 + lane;
  };
  if (EXCHANGED) {
    sync_first<WARPS>();
    UNROLL for (int i = 0; i < TILES * N / 8; i++) *exchange(team, i) = own(i / (N / 8), i % (N / 8));
    if (!CLUSTERED) sync_first<WARPS>();
#if HOPPER
    if (CLUSTERED) sync_cluster();
#endif
  }
  UNROLL for (int j = 0; j < N / 8; j++) {
    const int turn = (member * (N / 8) + j) % (SHARERS * TEAMS);
    if (EXCHANGED && (j * 8 >= work.rows || turn != blockIdx.x % SHARERS * TEAMS + team)) continue;
    float4 totals[TILES];
    UNROLL for (int tile = 0; tile < TILES; tile++) {
      totals[tile] = EXCHANGED ? float4{} : own(tile, j);
      UNROLL for (int i = 0; EXCHANGED && i < TEAMS; i++) {
        add_from_cluster<SHARERS>(totals[tile], exchange(i, tile * N / 8 + j));
      }
    }
    UNROLL for (int odd = 0; odd < 2; odd++) {
      const int row = j * 8 + lane % 4 * 2 + odd;
      const int slot = GROUPED ? __shfl_sync(~0u, slots[j / 4], row % 32) : work.first_row + row;
      const float factor = QUANTIZED || WEIGHTED ? __shfl_sync(~0u, factors[j / 4], row % 32) : 1;
      if (row < work.rows) output.store(args, totals, odd, slot, factor);
    }
  }
}

// An expert's last batch is seldom full, so it runs the lowest main loop that holds it.
template <int N> INLINE void consume_fitted(const Args& args, const Work& work, Ring& ring, int warp, int lane) {
  if constexpr (N < ROWS) {
    if (work.rows > N) return consume_fitted<N + ROW_STEP>(args, work, ring, warp, lane);
  }
  consume<N>(args, work, ring, warp, lane);
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) run(const __grid_constant__ Args args) {
  extern __shared__ __align__(1024) u8 memory[];
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  if (SPREAD && !GATED) let_next_start();
  Ring ring = {memory};
  if (threadIdx.x < STAGES) {
    const Ring at = {memory, (int)threadIdx.x};
    init_barrier(at.full(), PRODUCERS + (BULK ? 4 : 0));
    init_barrier(at.empty(), WARPS * 32);
#if HOPPER
    fence_for_bulk_copies();
#endif
  }
  __syncthreads();
  // A weighted launch follows a gated one, which lets it start only once the routes are there.
  if (GROUPED && !WEIGHTED) wait_for_inputs();

  if (warp >= WARPS) {
#if REGISTERS
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(PRODUCER_REGISTERS));
#endif
    produce(args, ring, warp - WARPS, lane);
#if HOPPER
    if (CLUSTERED) sync_cluster(), leave_cluster();
#endif
  } else {
#if REGISTERS
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
#endif
    wait_for_inputs();
    let_next_start();
    const int count = Work::count(args);
    for (int index = blockIdx.x / SPLIT; index < count; index += gridDim.x / SPLIT) {
      consume_fitted<ROW_STEP>(args, Work(args, index), ring, warp, lane);
    }
#if HOPPER
    if (CLUSTERED) leave_cluster();
#endif
  }
}
