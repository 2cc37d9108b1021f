// All of attention for a decode step: the norms, RoPE, the KV cache write, and the weighted sum of the values.
// A sequence has one new token, or up to NEW_TOKENS in consecutive rows.
//
//   before the PDL wait:   find the piece ─▶ fetch the first pages, the norms' weights and the cosines
//   after it:              new heads ─▶ rounds over the pages ─▶ merge the warps ─▶ merge the blocks
//
// The new tokens are never read back from the cache. Each counts as one more partial result, and so does a sink.
// See decode_piece.cuh for which block does what, decode_softmax.cuh for the rounds, and decode_merge.cuh for the end.
#include "decode_merge.cuh"
#include "decode_softmax.cuh"
#include "rope.cuh"

struct Shared {
  alignas(128) u8 warps[WARPS][WARP_BYTES];
  alignas(16) u16 queries[COLUMNS][QUERY_PITCH];
  alignas(16) u16 keys[NEW_TOKENS][HEAD_DIM], values[NEW_TOKENS][HEAD_DIM];
  float4 scores_of_warps[TEAM > 1 ? 2 * THREADS : 1];
  float new_scores[COLUMNS][NEW_TOKENS + 1];  // the last is the sink's
};
static_assert(sizeof(Shared) <= Config::SMEM_BYTES);

// One warp's share of the new heads: a column's query, and in the piece's last block a token's key and a token's value.
struct NewHeads {
  const Args& args;
  const Piece& piece;
  int column, key_index, value_index;
  bool has_query, has_key, has_value;
  Token query_token, key_token, value_token;
  Rope query_rope, key_rope;
  Head<QUERY> query;
  Head<KEY> key;
  Head<VALUE> value;
  float sink;

  INLINE int query_row() const { return piece.row + piece.row_in_piece(column); }
  INLINE int row_of(int index) const { return piece.row - piece.earlier + (NEW_TOKENS > 1 ? index : 0); }

  INLINE NewHeads(const Args& args, const Piece& piece, const Token& own, int warp) : args(args), piece(piece) {
    const int count = piece.block == piece.splits - 1 ? piece.new_tokens() : 0;
    column = min(warp, piece.columns - 1);
    key_index = WARPS - 1 - warp;
    value_index = (key_index + WARPS - 1) % WARPS;
    has_query = warp < piece.columns;
    has_key = key_index < count;
    has_value = value_index < count;
    query_token = ROWS > 1 ? args.tokens[query_row()] : own;
    key_token = NEW_TOKENS > 1 ? args.tokens[row_of(has_key ? key_index : 0)] : own;
    value_token = NEW_TOKENS > 1 ? args.tokens[row_of(has_value ? value_index : 0)] : own;
  }

  INLINE void load_weights() {
    query_rope.load(query_token);
    if (NEW_TOKENS > 1) key_rope.load(key_token);
    query.load_weights(args, piece.head_of(column));
    key.load_weights(args, piece.kv_head);
    value.load_weights(args, piece.kv_head);
    sink = Config::SINKS ? sink_of(args, piece.head_of(column)) : 0;
  }

  template <int KIND> INLINE void load(Head<KIND>& head, const Token& token, int index) {
    if (Config::OWN_KV) head.load(args, row_of(index), piece.kv_head);
    else head.load_cached(args, token, piece.kv_head);
  }

  template <int KIND> INLINE void finish(Head<KIND>& head, const Token& token, int index, u16* to) {
    if (Config::OWN_KV) {
      head.normalize(head.wide_scale(args, row_of(index)));
      if (KIND == KEY) head.turn(NEW_TOKENS > 1 ? key_rope : query_rope);
      const bool writes = !Config::SINGLES && index >= piece.earlier && piece.first_head % GROUP == 0;
      head.cache(args, token, piece.kv_head, writes);
    }
    head.store(to);
  }

  INLINE void make(Shared& shared) {
    if (has_query) query.load(args, query_row(), piece.head_of(column));
    if (has_key) load(key, key_token, key_index);
    if (has_value) load(value, value_token, value_index);
    if (has_query) {
      query.normalize(query.wide_scale(args, query_row()));
      query.turn(query_rope, query_token.query_scale);
      query.store(shared.queries[column], PADDED_DIM);
      if (Config::SINKS && threadIdx.x % 32 == 0) shared.new_scores[column][NEW_TOKENS] = sink * LOG2_E;
    }
    if (has_key) finish(key, key_token, key_index, shared.keys[key_index]);
    if (has_value) finish(value, value_token, value_index, shared.values[value_index]);
  }
};

// A warp scores the new tokens for its column. Each token has LANES lanes.
INLINE void score_new_tokens(Shared& shared, const Piece& piece, int column) {
  constexpr int LANES = 32 / NEW_TOKENS;
  const int index = threadIdx.x % 32 / LANES, lane = threadIdx.x % LANES;
  const bool seen = index <= piece.earlier + piece.row_in_piece(column) && piece.cached + index >= piece.oldest(column);
  const uint2 *const query = (const uint2*)shared.queries[column], *const key = (const uint2*)shared.keys[index];
  float product = 0;
  UNROLL for (int first = 0; first < HEAD_DIM / 4; first += LANES) {
    const int at = (first + lane + index * LANES) % (HEAD_DIM / 4);  // each token starts in other banks
    if (seen && first + lane < HEAD_DIM / 4) product += dot(query[at].x, key[at].x) + dot(query[at].y, key[at].y);
  }
  product = warp_sum<LANES>(product);
  if (lane == 0) shared.new_scores[column][index] = seen ? exponent_of(product) : NO_SCORE;
}

INLINE Merged merge_warps(const Shared& shared, const Piece& piece, int column, int at) {
  Merged merged;
  UNROLL for (int team = 0; team < TEAMS; team++) {
    const Partial& its = ((const Partial*)shared.warps[team * TEAM + at / SLICE])[column];
    merged.add(*(const float4*)(its.sums + at % SLICE), its.top, its.total);
  }
  if (piece.block != piece.splits - 1) return merged;
  for (int index = 0; index < piece.new_tokens(); index++) {
    const uint2 value = *(const uint2*)(shared.values[index] + at);
    const float score = shared.new_scores[column][index];
    if (score != NO_SCORE) merged.add({low(value.x), high(value.x), low(value.y), high(value.y)}, score, 1);
  }
  if (Config::SINKS) merged.add({}, shared.new_scores[column][NEW_TOKENS], 1);
  return merged;
}

// The block's result goes to y if it is the piece's only one, and else to the mergers.
INLINE void attend(const Args& args, const Piece& piece, const Token& token, Shared& shared) {
  constexpr int OUTPUTS_EACH = (MAX_OUTPUTS + THREADS - 1) / THREADS;
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  const i64 offset = keys_offset(args, piece.kv_head);
  Softmax softmax = {piece, token.pages, offset, shared.warps[warp], shared.scores_of_warps, warp, lane};
  NewHeads heads(args, piece, token, warp);
  heads.load_weights();
  softmax.start();
  constexpr bool VALUES_EARLY = QUADS < 4;  // wider heads need the registers
  if (VALUES_EARLY) softmax.load<VALUE>(0);

  pdl_wait();
  heads.make(shared);
  if (!VALUES_EARLY) softmax.load<VALUE>(0);
  __syncthreads();
  softmax.run(shared.queries[0]);

  const int outputs = piece.columns * OUTPUTS_PER_COLUMN;
  Output output(args, piece, min((int)threadIdx.x, outputs - 1));
  softmax.flush();
  if (piece.block == piece.splits - 1 && warp < piece.columns) score_new_tokens(shared, piece, warp);
  __syncthreads();
  UNROLL for (int i = 0; i < OUTPUTS_EACH; i++) {
    const int index = i * THREADS + threadIdx.x;
    if (index >= outputs) break;
    if (i) output = Output(args, piece, index);
    const Merged merged = merge_warps(shared, piece, output.column, output.at);
    if (piece.splits == 1) output.store(merged);
    else store_volatile(piece.packets(args) + piece.block * MAX_OUTPUTS + index, merged.packet());
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, HOPPER || TEAM == 1 ? 2 : 1)
aoquant_decode_attention(const __grid_constant__ Args args) {
  extern __shared__ __align__(128) u8 memory[];
  pdl_launch_dependents();
  Piece piece(args);
  if (piece.row >= args.num_tokens) return hold_half_sm();
  if (Config::SINGLES) {  // a block for each tile; this step's earlier kernels have written the cache
    const Tile tile = args.tiles[piece.row];
    pdl_wait();
    if (!is_single(args, tile)) return;
    piece.row = tile.first_token;
  }

  // A decode step's tokens and cache were written before its first kernel, which overlaps none.
  const Token token = args.tokens[piece.row];
  piece.gather_rows(args, token);
  piece.split_pages();
  const Mergers mergers(piece);
  if (piece.block < piece.splits) attend(args, piece, token, *(Shared*)memory);
  else if (mergers.include_this_block()) pdl_wait();
  else return hold_half_sm();
  if (mergers.include_this_block()) mergers.merge(args, piece);
}
