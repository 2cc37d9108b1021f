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
// SHARED: a shared expert, whose matrices are args.later, is cut into this many experts that follow the others.
#include "gemv_stage.cuh"

constexpr int TEAMS = WARPS / TEAM;
constexpr int PARTS = GATED ? 2 : SUMMED ? SUMMED : 1;
// A summed launch always follows a gated one.
constexpr bool KNOWS_WEIGHTS = !INDEXED || SUMMED;

// What turns the sums of one output into its value.
struct Finish {
  float scale[PARTS], bias, residual;
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) run(const __grid_constant__ Args args) {
  extern __shared__ uint4 memory[];
  __shared__ int experts[INPUTS];
  if (!GATED) let_next_start();
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  const int depth = args.depth, rows = ROWS == 1 ? 1 : args.rows;
  const int out_tiles = GATED ? args.tiles / 2 : args.tiles;
  const int lines = INDEXED ? args.rows : 1, line = line_of(args);
  auto first_block = [&](int of_line) { return (of_line * gridDim.x + lines - 1) / lines; };
  const int block = blockIdx.x - first_block(line), blocks = first_block(line + 1) - first_block(line);
  const int first_tile = block * out_tiles / blocks, tiles = (block + 1) * out_tiles / blocks - first_tile;
  if (!tiles) return keep_place();
  const int records = tiles * PARTS * depth, per_team = (records + TEAMS - 1) / TEAMS;
  const int team = warp / TEAM, start = team * per_team + warp % TEAM;
  const int count = max(0, min(records, (team + 1) * per_team) - start + TEAM - 1) / TEAM;

  u8* const ring = (u8*)memory + warp * DEPTH * RECORD;
  u8* const staged = (u8*)memory + WARPS * DEPTH * RECORD;
  const int row_bytes = depth * Input::BYTES + 64;  // the padding puts neighbouring rows in different banks
  float* const squares = (float*)(staged + rows * INPUTS * row_bytes);
  float* const sums = squares + NORMED * THREADS / 4;  // [segment + team][member][row][16]
  for (int i = threadIdx.x; i < (tiles * PARTS + TEAMS) * TEAM * rows * 4; i += THREADS) ((uint4*)sums)[i] = {};

  auto id_of = [&](int slot) { return (int)min((u64)args.ids[slot], (u64)args.experts + SHARED); };
  if (!KNOWS_WEIGHTS) wait_for_x();
  const int own_id = INDEXED && !SUMMED ? id_of(line) : 0;
  if (SUMMED) {
    for (int i = threadIdx.x; i < INPUTS; i += THREADS) experts[i] = id_of(line * INPUTS + i);
    __syncthreads();
  }
  auto id = [&](int part) { return SUMMED ? experts[part] : own_id; };
  auto expert = [&](int part) { return INDEXED ? min(id(part), args.experts - 1) : 0; };
  auto find = [&](int tile, int part) -> Tile {
    const int piece = id(part) - args.experts, at = first_tile + tile;
    if (!SHARED || piece < 0 || piece == SHARED) {
      return tile_at(args, expert(part) * args.tiles + at + (GATED ? part * out_tiles : 0));
    }
    // The gate and the up projection are cut by rows, and the down projection by columns.
    const Matrix& matrix = args.later[GATED && part];
    const i64 row = GATED ? piece * out_tiles + at : at;
    return {matrix.codes + (GATED ? row : row * SHARED + piece) * depth * RECORD, matrix.row_scales + row * 16};
  };
  // Asked for after the weights, x would queue behind them.
  if (!KNOWS_WEIGHTS) stage_x(args, staged, row_bytes, 1, expert);

  struct Cursor { int segment, record; };
  auto advance = [&](Cursor& at) {
    at.record += TEAM;
    if (at.record < depth) return false;
    do at.record -= depth, at.segment++; while (TEAM > 1 && at.record >= depth);
    return true;
  };
  auto address = [&](Cursor at) {
    return find(at.segment / PARTS, at.segment % PARTS).codes + at.record * RECORD_STRIDE;
  };
  Cursor used = {start / depth, start % depth}, asked = used;
  const u8* source = address(asked);
  auto ask = [&](int slot, bool more) {
    if (more) {
      copy_record(args, shared_address(ring) + slot * RECORD, source, lane);
      source += TEAM * RECORD_STRIDE;
      if ((PARTS > 1 || ROW_MAJOR || MERGED) && advance(asked)) source = address(asked);
    }
    commit_copies();
  };
  UNROLL for (int i = 0; i < DEPTH; i++) ask(i, i < count);

  if (NORMED) stage_normed_x(args, staged, row_bytes, rows, squares);
  else if (KNOWS_WEIGHTS) stage_x(args, staged, row_bytes, rows * INPUTS, expert);

  const int width = tiles * 16, outputs = rows * width;
  auto finish_of = [&](int output) {
    Finish finish = {};
    const int row = ROWS == 1 ? 0 : output / width, column = output - row * width;
    if (output >= outputs || first_tile * 16 + column >= args.n) return finish;
    UNROLL for (int part = 0; part < PARTS; part++) {
      finish.scale[part] = GROUP ? 1 : find(column / 16, part).row_scales[column % 16];
      if (SUMMED || WEIGHTED) finish.scale[part] *= share_of(args, (line + row) * INPUTS + part);
    }
    const Matrix matrix = matrix_of(args, first_tile + column / 16);
    const i64 in_matrix = (first_tile - matrix.first_tile) * 16 + column;
    if (matrix.bias) finish.bias = low(matrix.bias[(i64)expert(0) * args.n + in_matrix]);
    if (RESIDUAL) finish.residual = low(__ldcg(args.residual + (line + row) * args.n + first_tile * 16 + column));
    return finish;
  };
  __syncthreads();
  Finish finish = finish_of(threadIdx.x);  // asked for now, so that it has arrived by the end

  Input input;
  for (int i = 0, slot = 0; i < count; i++, slot = slot + 1 == DEPTH ? 0 : slot + 1) {
    const u8* const first_row = staged + (SUMMED ? used.segment % PARTS * row_bytes : 0);
    input.load(first_row + used.record * Input::BYTES, row_bytes, rows, lane);
    wait_for_copies<DEPTH - 1>();
    __syncwarp();
    Codes codes[2];
    Group groups[8 / GROUP_STEPS];
    UNROLL for (int half = 0; half < 2; half++) codes[half].load(ring + slot * RECORD, half, lane);
    UNROLL for (int j = 0; j < 8 / GROUP_STEPS; j++) groups[j].load(ring + slot * RECORD, j, lane);
    __syncwarp();
    ask(slot, i + DEPTH < count);
    input.multiply(codes, groups);
    const int segment = used.segment;
    if (advance(used) || i + 1 == count) {
      input.flush((float2*)sums + (segment * TEAM + warp) * rows * 8, rows, lane);
    }
  }
  __syncthreads();

  for (int output = threadIdx.x; output < outputs; output += THREADS, finish = finish_of(output)) {
    const int row = ROWS == 1 ? 0 : output / width, column = output - row * width;
    float parts[PARTS], value = 0;
    UNROLL for (int part = 0; part < PARTS; part++) {
      const int segment = column / 16 * PARTS + part;
      float sum = 0;
      UNROLL for (int w = 0; w < WARPS; w++) {
        const int its_start = w / TEAM * per_team;
        if (TEAMS == 1 || (its_start < (segment + 1) * depth && its_start + per_team > segment * depth)) {
          sum += sums[((segment * TEAM + w) * rows + row) * 16 + column % 16];
        }
      }
      parts[part] = INDEXED && id(part) == args.experts + SHARED ? 0 : sum * finish.scale[part] + finish.bias;
      value += parts[part];
    }
    if (GATED) value = silu(parts[0]) * parts[PARTS - 1];
    if (RESIDUAL) value += finish.residual;
    if (first_tile * 16 + column < args.n) {
      ((u16*)args.y)[(i64)(line + row) * args.n + first_tile * 16 + column] = pair_of(value, 0);
    }
  }
}
