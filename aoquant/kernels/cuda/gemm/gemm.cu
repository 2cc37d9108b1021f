// The pipelined product for many rows of x, dense or grouped by expert.
//
//   producers (4 warps) ──▶ ring of stages in shared memory ──▶ consumers (WARPS warps) ──▶ y
//
// The weight is the tensor cores' A operand, decoded in registers, and x is B, so a block's height can be any multiple
// of eight rows. Blocks are resident and walk through the list of work. Where the list is too short for the GPU, SPLIT
// blocks share each item and add their sums in a fixed order: through each other's shared memory in a cluster, or
// without clusters through float32 copies of y that combine.cu adds. TEAMS do the same inside a block.
#include "gemm_producer.cuh"
#include "gemm_mainloop.cuh"
#include "gemm_epilogue.cuh"

template <int N> INLINE void consume(const Args& args, const Work& work, Ring& ring, int warp, int lane) {
  const int team = team_of(warp), member = member_of(warp);
  const Output output(args, work, member, lane);
  // Lane l fetches what rows l, l + 32, ... need at the end, now, so that the main loop hides the wait.
  int slots[(N + 31) / 32];
  float factors[(N + 31) / 32];
  UNROLL for (int i = 0; i * 32 < N; i++) {
    slots[i] = work.slot(args, min(i * 32 + lane, work.rows - 1));
    factors[i] = Config::QUANTIZED_X ? args.x_scales[Config::MOE ? slots[i] / args.top_k : slots[i]] : 1;
    if (Config::WEIGHTED) factors[i] *= share_of(args, slots[i]);
  }

  Sum sums[Config::WARP_TILES][N / 2] = {};
  if constexpr (Config::USE_WGMMA) multiply_wgmma<N>(sums, ring, work.records, warp, lane);
  else multiply<N>(sums, ring, work.records, warp, lane);
  auto own = [&](int tile, int j) {
    const Sum* four = sums[tile] + 4 * j;
    return float4{(float)four[0], (float)four[1], (float)four[2], (float)four[3]};
  };

  constexpr int SHARERS = CLUSTERED ? Config::SPLIT_K : 1, TAKERS = SHARERS * Config::K_SLICES;
  constexpr bool EXCHANGED = TAKERS > 1;
  static_assert(!EXCHANGED || !Config::MOE);
  // [team][member][tile][N / 8][lane]
  auto exchange = [&](int its_team, int i) {
    return (float4*)ring.memory + ((its_team * MEMBERS + member) * Config::WARP_TILES * N / 8 + i) * 32 + lane;
  };
  if (EXCHANGED) {
    sync_first_warps<Config::NUM_WARPS>();
    UNROLL for (int i = 0; i < Config::WARP_TILES * N / 8; i++) *exchange(team, i) = own(i / (N / 8), i % (N / 8));
    if (!CLUSTERED) sync_first_warps<Config::NUM_WARPS>();
    if (CLUSTERED) cluster_sync();
  }
  // Those that share the work take its runs of eight rows in turn.
  const int first = (blockIdx.x % SHARERS * Config::K_SLICES + team + member * (N / 8)) % TAKERS;
  UNROLL for (int turn = 0; turn < N / 8; turn += TAKERS) {
    const int j = EXCHANGED ? turn + first : turn;
    if (EXCHANGED && turn + TAKERS > N / 8 && j * 8 >= work.rows) break;
    float4 totals[Config::WARP_TILES];
    UNROLL for (int tile = 0; tile < Config::WARP_TILES; tile++) {
      totals[tile] = EXCHANGED ? float4{} : own(tile, turn);
      UNROLL for (int i = 0; EXCHANGED && i < Config::K_SLICES; i++) {
        add_from_cluster<SHARERS>(totals[tile], exchange(i, tile * N / 8 + j));
      }
    }
    float held = factors[turn / 4];
    UNROLL for (int i = turn / 4 + 1; EXCHANGED && i * 32 < N; i++) held = j >= 4 * i ? factors[i] : held;
    UNROLL for (int odd = 0; odd < 2; odd++) {
      const int row = j * 8 + lane % 4 * 2 + odd;
      const int slot = Config::MOE ? __shfl_sync(~0u, slots[turn / 4], row % 32) : work.first_row + row;
      output.store(args, totals, j, odd, slot, Config::QUANTIZED_X || Config::WEIGHTED ? __shfl_sync(~0u, held, row % 32) : 1);
    }
  }
}

// An expert's last batch is seldom full, so it runs the lowest main loop that holds it.
template <int N> INLINE void consume_fitted(const Args& args, const Work& work, Ring& ring, int warp, int lane) {
  if constexpr (N < Config::BLOCK_M) {
    if (work.rows > N) return consume_fitted<N + Config::M_STEP>(args, work, ring, warp, lane);
  }
  consume<N>(args, work, ring, warp, lane);
}

extern "C" __global__ void __launch_bounds__(THREADS, Config::BLOCKS_PER_SM) aoquant_gemm(const __grid_constant__ Args args) {
  extern __shared__ __align__(1024) u8 memory[];
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  if (Config::SPREAD && !Config::GATED) pdl_launch_dependents();
  Ring ring = {memory};
  if (threadIdx.x < Config::NUM_STAGES) {
    const Ring at = {memory, (int)threadIdx.x};
    mbarrier_init(at.full(), BY_LANES * PRODUCERS + BULK * 4 + Config::USE_TMA);
    mbarrier_init(at.empty(), Config::NUM_WARPS * 32);
    if (HOPPER) fence_proxy_async();
  }
  __syncthreads();
  // A weighted launch follows a gated one, which lets it start only once the routes are there.
  if (Config::MOE && !Config::WEIGHTED) pdl_wait();

  if (warp >= Config::NUM_WARPS) {
    if constexpr (Config::CONSUMER_REGISTERS > 0) setmaxnreg_dec<Config::PRODUCER_REGISTERS>();
    produce(args, ring, warp - Config::NUM_WARPS, lane);
    if (CLUSTERED) cluster_sync(), cluster_sync_relaxed();
  } else {
    if constexpr (Config::CONSUMER_REGISTERS > 0) setmaxnreg_inc<Config::CONSUMER_REGISTERS>();
    pdl_wait();
    pdl_launch_dependents();
    const int count = Work::count(args);
    for (int index = blockIdx.x / Config::SPLIT_K; index < count; index += gridDim.x / Config::SPLIT_K) {
      consume_fitted<Config::M_STEP>(args, Work(args, index), ring, warp, lane);
    }
    if (CLUSTERED) cluster_sync_relaxed();
  }
}
