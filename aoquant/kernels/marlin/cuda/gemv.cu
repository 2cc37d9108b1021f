// The product for a few rows of x, bound by memory.
//
// One resident block an SM takes a run of tiles over all of K. Its records, in the order in which they are stored:
//
//   | segment 0      | segment 1      | segment 2      | ...     a segment is one tile of one matrix
//   | team 0                  | team 1                  | ...     the warps of a team take turns, record by record
//
// Each warp streams its records through its own ring of DEPTH slots. The ring is filled before the launch waits for its
// input, and a block takes under half an SM, so memory stays busy while the launch before finishes. x is staged once in
// shared memory. Sums are float32, scaled group by group, and the warps' parts are added in a fixed order.
//
// WARPS, TEAM, DEPTH: as above.  ROWS: room for 1, 8 or 16 rows.  ORDER: the weight has a column order.
// INDEXED: blockIdx.y is a slot, whose id picks the expert.
// GATED: an output tile is silu(gate) * up, of two segments.
// SUMMED: if not 0, blockIdx.y is a token, and an output tile is the weighted sum of that many experts' segments.
#include "record.cuh"

constexpr int THREADS = WARPS * 32, TEAMS = WARPS / TEAM;
constexpr int PARTS = GATED ? 2 : SUMMED ? SUMMED : 1;
constexpr int INPUTS = SUMMED ? SUMMED : 1;  // experts that a block reads
constexpr bool BULK = HOPPER && !ROW_MAJOR && USE_BULK;
constexpr int COLUMNS = (ROWS + 7) / 8;

// What turns the sums of one output into its value.
struct Finish {
  float scale[PARTS], bias;
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) run(const __grid_constant__ Args args) {
  extern __shared__ uint4 memory[];
  __shared__ int expert_of[INPUTS];
  if (TRIGGER == 0) let_next_start();
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
  const int depth = args.depth, rows = ROWS == 1 ? 1 : args.rows, first_slot = blockIdx.y * INPUTS;
  const int out_tiles = GATED ? args.tiles / 2 : args.tiles;
  const int first_tile = blockIdx.x * out_tiles / gridDim.x;
  const int tiles = (blockIdx.x + 1) * out_tiles / gridDim.x - first_tile;
  const int records = tiles * PARTS * depth, per_team = (records + TEAMS - 1) / TEAMS;
  const int team = warp / TEAM, start = team * per_team + warp % TEAM;
  const int count = max(0, min(records, (team + 1) * per_team) - start + TEAM - 1) / TEAM;

  u8* const ring = (u8*)memory + warp * DEPTH * RECORD;
  uint4* const staged = memory + WARPS * DEPTH * (RECORD + 8) / 16;
  const int staged_row = depth * 16 + 4;  // the padding puts neighbouring rows in different banks
  float* const sums = (float*)(staged + rows * INPUTS * staged_row);  // [segment + team][member][row][16]

  if (INDEXED) {
    // A summed launch follows a gated one, which lets it start only once the ids are there.
    if (!SUMMED) wait_for_inputs();
    if (threadIdx.x < INPUTS) {
      const u64 id = args.ids[first_slot + threadIdx.x];
      expert_of[threadIdx.x] = id < args.experts ? (int)id : -1;
    }
    __syncthreads();
  }
  auto expert = [&](int part) { return INDEXED ? max(0, expert_of[SUMMED ? part : 0]) : 0; };
  auto tile_of = [&](int tile, int part) {
    return expert(part) * args.tiles + first_tile + tile + (GATED ? part * out_tiles : 0);
  };

  struct Cursor { int segment, record; };
  auto advance = [&](Cursor& at) {
    at.record += TEAM;
    if (at.record < depth) return false;
    do at.record -= depth, at.segment++; while (at.record >= depth);
    return true;
  };
  auto address = [&](Cursor at) {
    return tile_at(args, tile_of(at.segment / PARTS, at.segment % PARTS)) + at.record * RECORD_STRIDE;
  };
  Cursor used = {start / depth, start % depth}, asked = used;
  const u8* source = address(asked);
  const u64 policy = cache_policy(EVICT);
  const u32 arrived = shared_address(memory) + WARPS * DEPTH * RECORD + warp * DEPTH * 8;
#if HOPPER
  if (BULK) {
    if (lane < DEPTH) init_barrier(arrived + lane * 8, 1);
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncwarp();
  }
#endif
  auto ask = [&](int slot, bool more) {
    if (more) {
      if (!BULK) copy_record(args, shared_address(ring) + slot * RECORD, source, lane);
#if HOPPER
      if (BULK && elected()) {
        arrive_expecting(arrived + slot * 8, RECORD);
        copy_bulk(shared_address(ring) + slot * RECORD, source, RECORD, arrived + slot * 8, policy);
      }
#endif
      source += TEAM * RECORD_STRIDE;
      if ((PARTS > 1 || ROW_MAJOR) && advance(asked)) source = address(asked);
    }
    if (!BULK) commit_copies();
  };
  UNROLL for (int i = 0; i < DEPTH; i++) ask(i, i < count);
  if (!ROW_MAJOR && PARTS == 1 && lane < min(args.ahead, count - DEPTH)) prefetch(source + lane * TEAM * RECORD, RECORD);
  if (ORDER && !INDEXED && threadIdx.x == 0 && blockIdx.x == 0) prefetch(args.order + depth * 128, depth * 512);
  for (int i = threadIdx.x; i < (tiles * PARTS + TEAMS) * TEAM * rows * 4; i += THREADS) ((uint4*)sums)[i] = {};

  if (!INDEXED || SUMMED) wait_for_inputs();
  if (TRIGGER == 1) let_next_start();

  // Stage x so that a lane finds the B operands of two steps in 16 bytes.
  const int chunks = depth * 16, all_chunks = rows * INPUTS * chunks;
  for (int base = warp * 32; base < all_chunks; base += 4 * THREADS) {
    uint4 values[4];
    int row[4], chunk[4];
    UNROLL for (int i = 0; i < 4; i++) {
      const int at = base + i * THREADS + lane;
      row[i] = ROWS * INPUTS == 1 ? at >= chunks : at / chunks, chunk[i] = at - row[i] * chunks;
      const u8* from = args.x + (INDEXED ? (first_slot + row[i]) / args.fan : row[i]) * args.x_stride;
      values[i] = at < all_chunks && chunk[i] * 8 < args.k ? __ldcg((const uint4*)from + chunk[i]) : uint4{};
    }
    UNROLL for (int i = 0; i < 4; i++) {
      if (base + i * THREADS >= all_chunks) break;
      if (!ORDER) values[i] = transpose_quad(values[i]);
      if (row[i] >= rows * INPUTS) continue;
      uint4* const to = staged + row[i] * staged_row;
      if (ORDER) {
        const uint4* columns = (const uint4*)(args.order + (i64)(2 * expert(row[i]) + 1) * depth * 128) + 2 * chunk[i];
        const uint4 both[2] = {__ldg(columns), __ldg(columns + 1)};
        UNROLL for (int e = 0; e < 8; e++) {
          const u32 column = word_of(both[e / 4], e % 4);
          ((u16*)to)[(column & ~30) | (column & 6) << 2 | (column & 24) >> 2] = word_of(values[i], e / 2) >> e % 2 * 16;
        }
      } else {
        to[chunk[i]] = values[i];
      }
    }
  }

  const int width = tiles * 16, outputs = rows * width;
  auto finish_of = [&](int output) {
    Finish finish = {};
    const int column = ROWS == 1 ? output : output % width;
    if (output >= outputs || first_tile * 16 + column >= args.n) return finish;
    UNROLL for (int part = 0; part < PARTS; part++) {
      finish.scale[part] = GROUP ? 1 : args.row_scales[(i64)tile_of(column / 16, part) * 16 + column % 16];
      if (SUMMED) finish.scale[part] *= share_of(args, first_slot + part);
    }
    if (args.bias) finish.bias = low(args.bias[(i64)expert(0) * args.n + first_tile * 16 + column]);
    return finish;
  };
  __syncthreads();
  Finish finish = finish_of(threadIdx.x);  // asked for now, so that it has arrived by the end

  float total[COLUMNS][4] = {};
  uint4 b[COLUMNS][4] = {};
  for (int i = 0, slot = 0, lap = 0; i < count; i++) {
    const uint4* const inputs = staged + (SUMMED ? used.segment % PARTS : g) * staged_row + used.record * 16 + t;
    UNROLL for (int c = 0; c < COLUMNS; c++) {
      UNROLL for (int j = 0; j < 4; j++) if (c * 8 + g < rows) b[c][j] = inputs[c * 8 * staged_row + j * 4];
    }
    if (BULK) wait_for_phase(arrived + slot * 8, lap);
    else wait_for_copies<DEPTH - 1>(), __syncwarp();
    Codes codes[2];
    Group groups[8 / GROUP_STEPS];
    UNROLL for (int half = 0; half < 2; half++) codes[half].load(ring + slot * RECORD, half, lane);
    UNROLL for (int j = 0; j < 8 / GROUP_STEPS; j++) groups[j].load(ring + slot * RECORD, j, lane);
    __syncwarp();
    if (!BULK) ask(slot, i + DEPTH < count);
    if (TRIGGER == 2 && i + DEPTH + LEAD >= count) let_next_start();

    UNROLL for (int j = 0; j < 8 / GROUP_STEPS; j++) {
      float dot[COLUMNS][4] = {};
      UNROLL for (int step = j * GROUP_STEPS; step < (j + 1) * GROUP_STEPS; step++) {
        u32 a[4];
        decode<false>(a, codes[step / 4], groups[j], step);
        UNROLL for (int c = 0; c < COLUMNS; c++) {
          mma(GROUP ? dot[c] : total[c], a, word_of(b[c][step / 2], step % 2 * 2), word_of(b[c][step / 2], step % 2 * 2 + 1));
        }
      }
      UNROLL for (int c = 0; c < COLUMNS; c++) {
        UNROLL for (int e = 0; e < 4; e++) if (GROUP) total[c][e] += dot[c][e] * groups[j].scale[e / 2];
      }
    }

    if (BULK) ask(slot, i + DEPTH < count);
    if (++slot == DEPTH) slot = 0, lap ^= 1;
    const int segment = used.segment;
    if (advance(used) || i + 1 == count) {
      float2* const to = (float2*)sums + ((segment + team) * TEAM + warp % TEAM) * rows * 8 + g;
      UNROLL for (int c = 0; c < COLUMNS; c++) {
        UNROLL for (int e = 0; e < (ROWS == 1 ? 1 : 2); e++) {
          const int row = c * 8 + 2 * t + e;
          if (row < rows) to[row * 8] = {total[c][e], total[c][e + 2]};
        }
        UNROLL for (int e = 0; e < 4; e++) total[c][e] = 0;
      }
    }
  }
  if (TRIGGER == 2) let_next_start();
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
      parts[part] = INDEXED && expert_of[SUMMED ? part : 0] < 0 ? 0 : sum * finish.scale[part] + finish.bias;
      value += parts[part];
    }
    if (GATED) value = silu(parts[0]) * parts[PARTS - 1];
    if (first_tile * 16 + column < args.n) {
      ((u16*)args.y)[(i64)(blockIdx.y + row) * args.n + first_tile * 16 + column] = pair_of(value, 0);
    }
  }
}
