// The product for a few rows of x, bound by memory.
//
// One resident block an SM takes a run of tiles over all of K. Its records, in the order in which they are stored:
//
//   | segment 0      | segment 1      | segment 2      | ...     a segment is one tile of one matrix
//   | team 0                  | team 1                  | ...     the warps of a team take turns, record by record
//
// Each warp streams its records through its own ring of DEPTH slots. The ring is filled before the launch waits for its
// input, so memory stays busy while the launch before finishes, the more so if RESIDENT is 2 and the two share an SM.
// x is staged once in shared memory. Sums are float32, scaled group by group, and added in a fixed order.
//
// WARPS, TEAM, DEPTH: as above.  ROWS: room for 1 or 8 rows.  ORDER: the weight has a column order.
// INTEGER: see gemv_input.cuh.  INDEXED: a line of blocks takes a slot, whose id picks the expert.
// GATED: an output tile is silu(gate) * up, of two segments.
// SUMMED: if not 0, a line takes a token, and an output tile is the weighted sum of that many experts' segments.
// NORMED: x goes through an RMS norm first.  WEIGHTED: each row of y is multiplied by its share.
// RESIDUAL: that is added last.
// SHARED: a shared expert, whose matrices are args.more_matrices, is cut into this many experts that follow the others.
#include "gemv_stage.cuh"

constexpr int TEAMS = Config::NUM_WARPS / Config::TEAM_WARPS;
constexpr int PARTS = Config::GATED ? 2 : Config::SUM_TOP_K ? Config::SUM_TOP_K : 1;
// A summed launch always follows a gated one.
constexpr bool KNOWS_WEIGHTS = !Config::MOE || Config::SUM_TOP_K;

// What turns the sums of one output into its value.
struct Finish {
  float scale[PARTS], bias, residual;
};

extern "C" __global__ void __launch_bounds__(THREADS, Config::BLOCKS_PER_SM) aoquant_gemv(const __grid_constant__ Args args) {
  extern __shared__ uint4 memory[];
  __shared__ int experts[INPUTS];
  if (!Config::GATED) pdl_launch_dependents();
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  const int depth = args.k_tiles, rows = Config::MAX_M == 1 ? 1 : args.m;
  const int out_tiles = Config::GATED ? args.n_tiles / 2 : args.n_tiles;
  const int lines = Config::MOE ? args.m : 1, line = line_of(args);
  auto first_block = [&](int of_line) { return (of_line * gridDim.x + lines - 1) / lines; };
  const int block = blockIdx.x - first_block(line), blocks = first_block(line + 1) - first_block(line);
  const int first_tile = block * out_tiles / blocks, tiles = (block + 1) * out_tiles / blocks - first_tile;
  if (!tiles) return hold_half_sm();
  const int records = tiles * PARTS * depth, per_team = (records + TEAMS - 1) / TEAMS;
  const int team = warp / Config::TEAM_WARPS, start = team * per_team + warp % Config::TEAM_WARPS;
  const int count = max(0, min(records, (team + 1) * per_team) - start + Config::TEAM_WARPS - 1) / Config::TEAM_WARPS;

  u8* const ring = (u8*)memory + warp * Config::NUM_STAGES * RECORD;
  u8* const staged = (u8*)memory + Config::NUM_WARPS * Config::NUM_STAGES * RECORD;
  const int row_bytes = depth * Input::BYTES + 64;  // the padding puts neighbouring rows in different banks
  float* const squares = (float*)(staged + rows * INPUTS * row_bytes);
  float* const sums = squares + Config::RMS_NORM * THREADS / 4;  // [segment + team][member][row][16]
  for (int i = threadIdx.x; i < (tiles * PARTS + TEAMS) * Config::TEAM_WARPS * rows * 4; i += THREADS) ((uint4*)sums)[i] = {};

  auto id_of = [&](int slot) { return (int)min((u64)args.topk_ids[slot], (u64)args.num_experts + Config::SHARED_SLOTS); };
  if (!KNOWS_WEIGHTS) wait_for_x();
  const int own_id = Config::MOE && !Config::SUM_TOP_K ? id_of(line) : 0;
  if (Config::SUM_TOP_K) {
    for (int i = threadIdx.x; i < INPUTS; i += THREADS) experts[i] = id_of(line * INPUTS + i);
    __syncthreads();
  }
  auto id = [&](int part) { return Config::SUM_TOP_K ? experts[part] : own_id; };
  auto expert = [&](int part) { return Config::MOE ? min(id(part), args.num_experts - 1) : 0; };
  auto find = [&](int tile, int part) -> Tile {
    const int piece = id(part) - args.num_experts, at = first_tile + tile;
    if (!Config::SHARED_SLOTS || piece < 0 || piece == Config::SHARED_SLOTS) {
      return tile_at(args, expert(part) * args.n_tiles + at + (Config::GATED ? part * out_tiles : 0));
    }
    // The gate and the up projection are cut by rows, and the down projection by columns.
    const Matrix& matrix = args.more_matrices[Config::GATED && part];
    const i64 row = Config::GATED ? piece * out_tiles + at : at;
    return {matrix.codes + (Config::GATED ? row : row * Config::SHARED_SLOTS + piece) * depth * RECORD, matrix.row_scales + row * 16};
  };
  // Asked for after the weights, x would queue behind them.
  if (!KNOWS_WEIGHTS) stage_x(args, staged, row_bytes, 1, expert);

  struct Cursor { int segment, record; };
  auto advance = [&](Cursor& at) {
    at.record += Config::TEAM_WARPS;
    if (at.record < depth) return false;
    do at.record -= depth, at.segment++; while (Config::TEAM_WARPS > 1 && at.record >= depth);
    return true;
  };
  auto address = [&](Cursor at) {
    return find(at.segment / PARTS, at.segment % PARTS).codes + at.record * RECORD_STRIDE;
  };
  Cursor used = {start / depth, start % depth}, asked = used;
  const u8* source = address(asked);
  auto ask = [&](int slot, bool more) {
    if (more) {
      copy_record(args, smem_address(ring) + slot * RECORD, source, lane);
      source += Config::TEAM_WARPS * RECORD_STRIDE;
      if ((PARTS > 1 || Config::ROW_MAJOR || Config::MERGED) && advance(asked)) source = address(asked);
    }
    cp_async_commit();
  };
  UNROLL for (int i = 0; i < Config::NUM_STAGES; i++) ask(i, i < count);

  if (Config::RMS_NORM) stage_normed_x(args, staged, row_bytes, rows, squares);
  else if (KNOWS_WEIGHTS) stage_x(args, staged, row_bytes, rows * INPUTS, expert);

  const int width = tiles * 16, outputs = rows * width;
  auto finish_of = [&](int output) {
    Finish finish = {};
    const int row = Config::MAX_M == 1 ? 0 : output / width, column = output - row * width;
    if (output >= outputs || first_tile * 16 + column >= args.n) return finish;
    UNROLL for (int part = 0; part < PARTS; part++) {
      finish.scale[part] = Config::GROUP_SIZE ? 1 : find(column / 16, part).row_scales[column % 16];
      if (Config::SUM_TOP_K || Config::WEIGHTED) finish.scale[part] *= share_of(args, (line + row) * INPUTS + part);
    }
    const Matrix matrix = matrix_of(args, first_tile + column / 16);
    const i64 in_matrix = (first_tile - matrix.first_tile) * 16 + column;
    if (matrix.bias) finish.bias = low(matrix.bias[(i64)expert(0) * args.n + in_matrix]);
    if (Config::RESIDUAL) finish.residual = low(__ldcg(args.residual + (line + row) * args.n + first_tile * 16 + column));
    return finish;
  };
  __syncthreads();
  Finish finish = finish_of(threadIdx.x);  // asked for now, so that it has arrived by the end

  Input input;
  for (int i = 0, slot = 0; i < count; i++, slot = slot + 1 == Config::NUM_STAGES ? 0 : slot + 1) {
    const u8* const first_row = staged + (Config::SUM_TOP_K ? used.segment % PARTS * row_bytes : 0);
    input.load(first_row + used.record * Input::BYTES, row_bytes, rows, lane);
    cp_async_wait<Config::NUM_STAGES - 1>();
    __syncwarp();
    Codes codes[2];
    Group groups[8 / GROUP_STEPS];
    UNROLL for (int half = 0; half < 2; half++) codes[half].load(ring + slot * RECORD, half, lane);
    UNROLL for (int j = 0; j < 8 / GROUP_STEPS; j++) groups[j].load(ring + slot * RECORD, j, lane);
    __syncwarp();
    ask(slot, i + Config::NUM_STAGES < count);
    input.multiply(codes, groups);
    const int segment = used.segment;
    if (advance(used) || i + 1 == count) {
      input.flush((float2*)sums + (segment * Config::TEAM_WARPS + warp) * rows * 8, rows, lane);
    }
  }
  __syncthreads();

  for (int output = threadIdx.x; output < outputs; output += THREADS, finish = finish_of(output)) {
    const int row = Config::MAX_M == 1 ? 0 : output / width, column = output - row * width;
    float parts[PARTS], value = 0;
    UNROLL for (int part = 0; part < PARTS; part++) {
      const int segment = column / 16 * PARTS + part;
      float sum = 0;
      UNROLL for (int w = 0; w < Config::NUM_WARPS; w++) {
        const int its_start = w / Config::TEAM_WARPS * per_team;
        if (TEAMS == 1 || (its_start < (segment + 1) * depth && its_start + per_team > segment * depth)) {
          sum += sums[((segment * Config::TEAM_WARPS + w) * rows + row) * 16 + column % 16];
        }
      }
      parts[part] = Config::MOE && id(part) == args.num_experts + Config::SHARED_SLOTS ? 0 : sum * finish.scale[part] + finish.bias;
      value += parts[part];
    }
    if (Config::GATED) value = silu(parts[0]) * parts[PARTS - 1];
    if (Config::RESIDUAL) value += finish.residual;
    if (first_tile * 16 + column < args.n) {
      ((u16*)args.y)[(i64)(line + row) * args.n + first_tile * 16 + column] = pair_of(value, 0);
    }
  }
}
