// The GEMV: the matmul for up to eight rows of x, which is bound by memory bandwidth.
//
// One persistent block an SM takes a run of tiles over all of K. Its records, in the order in which they are stored:
//
//   | segment 0      | segment 1      | segment 2      | ...     a segment is one tile of one matrix
//   | team 0                  | team 1                  | ...     a team's TEAM_WARPS warps take records in turn
//
// So the warps split K. Each streams its records through its own cp.async pipeline, which it fills before pdl_wait:
// memory stays busy while the previous kernel finishes, the more so if BLOCKS_PER_SM is 2 and the two share an SM.
// x is staged once in shared memory. Accumulators are float32, scaled group by group, and added in a fixed order.
//
// Config: MAX_M: room for 1 or 8 rows.  ACT_ORDER: the weight's columns are permuted.  INTEGER_X: see gemv_input.cuh.
// MOE: a batch of GEMVs, one for each slot, whose id picks the expert.  GATED: a gate's segment and an up projection's.
// SUM_TOP_K: if not 0, a GEMV takes a token, and an output tile is the weighted sum of that many experts' segments.
// SHARED_SLOTS: a shared expert, in args.more_matrices, is sliced into this many experts that follow the others.
// WEIGHTED, RESIDUAL: the epilogue applies args.topk_weights, and args.residual.  BIASED: each segment has a bias.
// x may first go through add_rms_norm.cuh, in SCRATCH_BYTES of shared memory.  ROUTES: see gemv_route.cuh.
// The sizes in `args` may be constants of the compiled kernel, which spares it their divisions.
#include "gemv_epilogue.cuh"
#include "gemv_route.cuh"

// A warp's place among its records.
struct Cursor {
  u32 segment, k_tile;

  INLINE bool advance(u32 k_tiles) {  // true if it has left its segment
    k_tile += TEAM_WARPS;
    if (k_tile < k_tiles) return false;
    do {
      k_tile -= k_tiles;
      segment++;
    } while (TEAM_WARPS > 1 && k_tile >= k_tiles);
    return true;
  }
};

// A warp's NUM_STAGES records in shared memory, and the next one to load.
struct Pipeline {
  u8* stages;
  Cursor next;
  const u8* source;

  INLINE void seek(const Weights& weights) {
    source = weights.segment(next.segment / PARTS, next.segment % PARTS).codes + next.k_tile * RECORD_STRIDE;
  }
  INLINE void load(const Weights& weights, int stage, bool wanted, int lane) {
    if (wanted) {
      copy_record(weights.args, smem_address(stages) + stage * RECORD, source, lane);
      source += TEAM_WARPS * RECORD_STRIDE;
      if ((PARTS > 1 || Config::ROW_MAJOR || Config::MERGED) && next.advance(weights.args.k_tiles)) seek(weights);
    }
    cp_async_commit();
  }
};

// Leaves each warp's sum for each of its segments in `partials`.
INLINE void mainloop(const Weights& weights, Pipeline& pipeline, Cursor at, StagedX x, float* partials, int warp) {
  const int lane = threadIdx.x % 32, rows = weights.work.rows, count = weights.work.count;
  Input input;
  for (int i = 0, stage = 0; i < count; i++, stage = stage + 1 == NUM_STAGES ? 0 : stage + 1) {
    const u8* const first_row = x.data + (Config::SUM_TOP_K ? at.segment % PARTS * x.row_bytes : 0);
    input.load(first_row + at.k_tile * Input::BYTES, x.row_bytes, rows, lane);
    cp_async_wait<NUM_STAGES - 1>();
    __syncwarp();
    Codes codes[2];
    Group groups[8 / GROUP_STEPS];
    UNROLL for (int half = 0; half < 2; half++) codes[half].load(pipeline.stages + stage * RECORD, half, lane);
    UNROLL for (int j = 0; j < 8 / GROUP_STEPS; j++) groups[j].load(pipeline.stages + stage * RECORD, j, lane);
    __syncwarp();
    pipeline.load(weights, stage, i + NUM_STAGES < count, lane);
    input.multiply(codes, groups);
    const int segment = at.segment;
    if (at.advance(weights.args.k_tiles) || i + 1 == count) {
      input.flush((float2*)(partials + partials_at(segment, warp, rows)), rows, lane);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, Config::BLOCKS_PER_SM)
aoquant_gemv(const __grid_constant__ Args args) {
  extern __shared__ uint4 smem[];  // the pipelines, x, the prologue's scratch, and the partial sums
  __shared__ int ids[INPUTS];
  if (!HOLDS_NEXT_BACK) pdl_launch_dependents();
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  Work work(args);
  if (!work.tiles && !Config::ROUTES) return hold_half_sm();
  work.split_k(args, warp);
  u8* const stages = (u8*)smem + warp * NUM_STAGES * RECORD;
  // The padding of x puts neighbouring rows in different banks.
  const StagedX x = {(u8*)smem + Config::NUM_WARPS * NUM_STAGES * RECORD, args.k_tiles * Input::BYTES + 64};
  u8* const scratch = x.data + work.rows * INPUTS * x.row_bytes;
  float* const partials = (float*)(scratch + Config::SCRATCH_BYTES);
  if (TEAM_WARPS > 1) {  // a warp may have no record of a segment that its team has
    const int vectors = partials_at(work.tiles * PARTS, Config::NUM_WARPS, work.rows) / 4;
    _Pragma("unroll 1") for (int i = threadIdx.x; i < vectors; i += THREADS) ((uint4*)partials)[i] = {};
  }
  fill_pair_table();

  Weights weights = {args, work, ids};
  auto expert = [&](int part) { return weights.expert(part); };
  const Cursor first = {work.first_record / (u32)args.k_tiles, work.first_record % (u32)args.k_tiles};
  Pipeline pipeline = {stages, first};
  Epilogue epilogue;
  auto start = [&] {
    pipeline.seek(weights);
    _Pragma("unroll 1") for (int i = 0; i < NUM_STAGES; i++) pipeline.load(weights, i, i < work.count, lane);
    epilogue.prepare(args, work, weights, threadIdx.x);
  };
  if constexpr (Config::ROUTES) {
    weights.own_id = stage_routed_x(args, x, *(Scratch*)scratch, (float*)smem, work.batch);
    pdl_launch_dependents();
    start();
  } else if constexpr (!PREFETCHES) {
    wait_for_x();
    weights.load_ids();
    stage_x(args, x, 1, expert);  // loaded after the weights, x would queue behind them
    start();
  } else {
    weights.load_ids();
    start();
    if constexpr (HAS_PENDING) stage_summed_x(args, x, *(NormSquares*)scratch);
    else if constexpr (Config::NORM != NO_NORM) stage_normed_x(args, x, work.rows, (float*)scratch);
    else stage_x(args, x, work.rows * INPUTS, expert);
  }
  if (!Config::ROUTES) __syncthreads();

  epilogue.load_inputs(args);
  mainloop(weights, pipeline, first, x, partials, warp);
  __syncthreads();
  for (int item = threadIdx.x; item - lane < Epilogue::items(work);) {
    epilogue.store(args, work, partials);
    item += THREADS;
    if (item - lane >= Epilogue::items(work)) break;
    epilogue = {};
    epilogue.prepare(args, work, weights, item);
    epilogue.load_inputs(args);
  }
}
