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
#include "activation.cuh"
#include "gemv_route.cuh"
#include "prefetch.cuh"

constexpr int TEAM_WARPS = Config::TEAM_WARPS, TEAMS = Config::NUM_WARPS / TEAM_WARPS, NUM_STAGES = Config::NUM_STAGES;
constexpr int PARTS = Config::GATED ? 2 : INPUTS;  // segments for each output tile
// Whether the weights' addresses are known before pdl_wait. With SUM_TOP_K, the gated kernel before has seen to that.
constexpr bool PREFETCHES = !Config::MOE || Config::SUM_TOP_K, WEIGHTED = Config::WEIGHTED || Config::SUM_TOP_K;
static_assert(Config::NUM_WARPS % TEAM_WARPS == 0 && NUM_STAGES >= 2);
static_assert(!Config::MOE || (MAX_M == 1 && !Config::MERGED), "each slot is a GEMV of one row");
static_assert(!Config::ROUTES || (Config::MOE && Config::GATED && !Config::ACT_ORDER));
static_assert(Config::MOE || !(Config::SUM_TOP_K || Config::SHARED_SLOTS));
static_assert(!Config::GATED || !Config::SUM_TOP_K);

// The block's run of output tiles, and one warp's `count` records of them, from `first_record` on.
struct Work {
  int rows, out_tiles, batch, first_tile, tiles, team_records, first_record, count;

  INLINE Work(const Args& args) {
    rows = MAX_M == 1 ? 1 : args.m;
    out_tiles = Config::GATED ? args.n_tiles / 2 : args.n_tiles;
    batch = batch_index(args);
    const int batch_size = Config::MOE ? args.m : 1;
    auto first_block = [&](int index) { return (index * gridDim.x + batch_size - 1) / batch_size; };
    const int block = blockIdx.x - first_block(batch), blocks = first_block(batch + 1) - first_block(batch);
    first_tile = block * out_tiles / blocks;
    tiles = (block + 1) * out_tiles / blocks - first_tile;
  }
  INLINE void split_k(const Args& args, int warp) {
    const int records = tiles * PARTS * args.k_tiles, team = warp / TEAM_WARPS;
    team_records = (records + TEAMS - 1) / TEAMS;
    first_record = team * team_records + warp % TEAM_WARPS;
    count = max(0, min(records, (team + 1) * team_records) - first_record + TEAM_WARPS - 1) / TEAM_WARPS;
  }
};

// Where the block's segments lie.
struct Weights {
  const Args& args;
  const Work& work;
  int* ids;  // with SUM_TOP_K, in shared memory
  int own_id;

  INLINE void load_ids() {
    auto id_of = [&](int slot) {
      return (int)min((u64)__ldcg(args.topk_ids + slot), (u64)args.num_experts + SHARED_SLOTS);
    };
    own_id = PREFETCHES ? 0 : id_of(work.batch);
    if (Config::SUM_TOP_K) {
      for (int i = threadIdx.x; i < INPUTS; i += THREADS) ids[i] = id_of(work.batch * INPUTS + i);
      __syncthreads();
    }
  }
  INLINE int id(int part) const { return Config::SUM_TOP_K ? ids[part] : own_id; }
  INLINE int expert(int part) const { return Config::MOE ? min(id(part), args.num_experts - 1) : 0; }
  INLINE Tile segment(int tile, int part) const {
    const int slice = id(part) - args.num_experts, at = work.first_tile + tile;
    if (!SHARED_SLOTS || slice < 0 || slice == SHARED_SLOTS) {
      return tile_at(args, expert(part) * args.n_tiles + (Config::GATED ? gated_tile(args, at, part) : at));
    }
    // The shared expert's gate and up projections are sliced by rows, and its down projection by columns.
    const Matrix& matrix = args.more_matrices[Config::GATED && part];
    const i64 row = Config::GATED ? slice * work.out_tiles + at : at;
    const u8* const codes = matrix.codes + (Config::GATED ? row : row * SHARED_SLOTS + slice) * args.k_tiles * RECORD;
    return {codes, matrix.row_scales + row * 16};
  }
};

// A warp's place among its records.
struct Cursor {
  int segment, k_tile;

  INLINE bool advance(int k_tiles) {  // true if it has left its segment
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
      input.flush((float2*)partials + (segment * TEAM_WARPS + warp) * rows * 8, rows, lane);
    }
  }
}

// What turns the partial sums of one of the block's outputs into its value.
struct Epilogue {
  static constexpr bool BIASED = PARTS == 1 || Config::BIASED;
  float scale[PARTS], bias[PARTS], residual;

  // Which of its tile's segments holds a part of a column, and in which row.
  static INLINE int segment_of(int column, int part) { return Config::INTERLEAVED ? column % 16 / 8 : part; }
  static INLINE int row_of(int column, int part) { return Config::INTERLEAVED ? column % 8 * 2 + part : column % 16; }

  static INLINE Epilogue load(const Args& args, const Work& work, const Weights& weights, int output) {
    Epilogue own = {};
    const int block_n = work.tiles * 16, row = MAX_M == 1 ? 0 : output / block_n, column = output - row * block_n;
    if (output >= work.rows * block_n || work.first_tile * 16 + column >= args.n) return own;
    UNROLL for (int part = 0; part < PARTS; part++) {
      const int tile = work.first_tile + column / 16;
      const int segment = segment_of(column, part), in_tile = row_of(column, part);
      const int stored_row = (Config::GATED ? gated_tile(args, tile, segment) : tile) * 16 + in_tile;
      const float weight = WEIGHTED ? topk_weight(args, (work.batch + row) * INPUTS + part) : 1;
      own.scale[part] = weight * (!ROW_SCALES ? 1 : weights.segment(column / 16, segment).row_scales[in_tile]);
      if (BIASED) own.bias[part] = weight * bias_at(args, weights.expert(part), stored_row);
    }
    const u16* const residual = args.residual + (work.batch + row) * args.n + work.first_tile * 16 + column;
    if (Config::RESIDUAL) own.residual = low(__ldcg(residual));
    return own;
  }

  INLINE void store(const Args& args, const Work& work, const Weights& weights, float* partials, int output) const {
    const int block_n = work.tiles * 16, row = MAX_M == 1 ? 0 : output / block_n, column = output - row * block_n;
    float parts[PARTS], value = 0;
    UNROLL for (int part = 0; part < PARTS; part++) {
      const int segment = column / 16 * PARTS + segment_of(column, part);
      float sum = 0;
      UNROLL for (int warp = 0; warp < Config::NUM_WARPS; warp++) {
        const int first = warp / TEAM_WARPS * work.team_records, end = first + work.team_records;
        if (TEAMS == 1 || (first < (segment + 1) * args.k_tiles && end > segment * args.k_tiles)) {
          sum += partials[((segment * TEAM_WARPS + warp) * work.rows + row) * 16 + row_of(column, part)];
        }
      }
      const bool unused = Config::MOE && weights.id(part) == args.num_experts + SHARED_SLOTS;
      parts[part] = unused ? 0 : sum * scale[part] + (BIASED ? bias[part] : 0);
      value += parts[part];
    }
    if (Config::GATED) value = activate(parts[0], parts[PARTS - 1]);
    if (Config::RESIDUAL) value = value * Config::RESULT_SCALE + residual;
    if (work.first_tile * 16 + column < args.n) {
      ((u16*)args.y)[(i64)(work.batch + row) * args.n + work.first_tile * 16 + column] = pair_of(value, 0);
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, Config::BLOCKS_PER_SM)
aoquant_gemv(const __grid_constant__ Args args) {
  extern __shared__ uint4 smem[];  // the pipelines, x, scratch, partials as [segment + team][warp][row][16]
  __shared__ int ids[INPUTS];
  if (!Config::GATED) pdl_launch_dependents();
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  Work work(args);
  if (!work.tiles && !Config::ROUTES) return hold_half_sm();
  work.split_k(args, warp);
  u8* const stages = (u8*)smem + warp * NUM_STAGES * RECORD;
  // The padding of x puts neighbouring rows in different banks.
  const StagedX x = {(u8*)smem + Config::NUM_WARPS * NUM_STAGES * RECORD, args.k_tiles * Input::BYTES + 64};
  u8* const scratch = x.data + work.rows * INPUTS * x.row_bytes;
  float* const partials = (float*)(scratch + Config::SCRATCH_BYTES);
  const int partial_vectors = (work.tiles * PARTS + TEAMS) * TEAM_WARPS * work.rows * 4;
  for (int i = threadIdx.x; i < partial_vectors; i += THREADS) ((uint4*)partials)[i] = {};
  fill_pair_table();

  Weights weights = {args, work, ids};
  auto expert = [&](int part) { return weights.expert(part); };
  const Cursor first = {work.first_record / args.k_tiles, work.first_record % args.k_tiles};
  Pipeline pipeline = {stages, first};
  auto fill_pipeline = [&] {
    pipeline.seek(weights);
    UNROLL for (int stage = 0; stage < NUM_STAGES; stage++) pipeline.load(weights, stage, stage < work.count, lane);
  };
  if constexpr (Config::ROUTES) {
    if (warp == Config::NUM_WARPS - 2) prefetch_later_weights(args, lane);
    stage_routed_x(args, x, *(Scratch*)scratch, (float*)smem, work.batch, [&](int id) {
      weights.own_id = id;
      fill_pipeline();
    });
  } else if constexpr (!PREFETCHES) {
    wait_for_x();
    weights.load_ids();
    stage_x(args, x, 1, expert);  // loaded after the weights, x would queue behind them
    fill_pipeline();
  } else {
    weights.load_ids();
    fill_pipeline();
    if (warp == Config::NUM_WARPS - 1) prefetch_later_weights(args, lane);
    if constexpr (HAS_PENDING) stage_summed_x(args, x, *(NormSquares*)scratch);
    else if constexpr (Config::NORM != NO_NORM) stage_normed_x(args, x, work.rows, (float*)scratch);
    else stage_x(args, x, work.rows * INPUTS, expert);
  }
  const int outputs = work.rows * (work.tiles * 16);
  __syncthreads();

  Epilogue epilogue = Epilogue::load(args, work, weights, threadIdx.x);  // now, so that the mainloop hides the latency
  mainloop(weights, pipeline, first, x, partials, warp);
  __syncthreads();
  for (int output = threadIdx.x; output < outputs; output += THREADS) {
    epilogue.store(args, work, weights, partials, output);
    epilogue = Epilogue::load(args, work, weights, output + THREADS);
  }
}
