// How a decode step is cut into pieces of work, and a piece among its blocks. All is read on the device, so one graph
// serves every length.
//
// A piece is one KV head of one sequence, and up to eight columns: the query heads that share it, for as many of the
// sequence's rows as fit. It has `max_splits` blocks for each of those rows, and its pages are split over them:
//
//   blocks:    | 0 | 1 | ... | splits - 1 | splits | ... | idle |
//   pages:      x   x    x     x, and the new tokens
//   merging:                   x            x        x
//
// So a block only ever waits for those before it, which the GPU has started before it.
#pragma once
#include "heads.cuh"

constexpr int WARPS = 8, THREADS = WARPS * 32;
// A team of warps takes a page, and each of them a slice of its heads. In a round, each team takes one page.
constexpr int SLICE = PADDED_DIM < 128 ? PADDED_DIM : 128, TEAM = PADDED_DIM / SLICE, TEAMS = WARPS / TEAM;
constexpr int ROUND = TEAMS * PAGE_SIZE;
constexpr int HEADS = GROUP < 8 ? GROUP : 8, PIECES_PER_KV_HEAD = (GROUP + 7) / 8;
constexpr int PIECES_PER_ROW = NUM_KV_HEADS * PIECES_PER_KV_HEAD;
constexpr int NEW_TOKENS = Config::NEW_TOKENS, ROWS = NEW_TOKENS > 1 ? 8 / HEADS : 1, COLUMNS = ROWS * HEADS;
constexpr int OUTPUTS_PER_COLUMN = HEAD_DIM / 4, MAX_OUTPUTS = COLUMNS * OUTPUTS_PER_COLUMN;  // of four values each
constexpr int IN_FLIGHT = Config::MERGE_LOADS;
static_assert(NEW_TOKENS == 1 || NEW_TOKENS == WARPS, "a warp takes the key of one new token");

struct Piece {
  int row, rows = 1, earlier = 0;  // its first row, and how many rows of the sequence come before that
  int kv_head, first_head, columns;
  int block, blocks;               // this one's number among the piece's, and their count
  int position, cached;            // of the first row, and how many tokens the pages hold
  int begin, end, splits;          // this block's tokens, and how many blocks have some

  INLINE Piece(const Args& args) {
    const int index = blockIdx.x / args.max_splits, in_group = index % PIECES_PER_KV_HEAD * 8;
    row = index / PIECES_PER_ROW;
    kv_head = index / PIECES_PER_KV_HEAD % NUM_KV_HEADS;
    first_head = kv_head * GROUP + in_group;
    columns = min(HEADS, GROUP - in_group);
    block = blockIdx.x % args.max_splits;
    blocks = args.max_splits;
  }

  // `token` is the block's own row's.
  INLINE void gather_rows(const Args& args, const Token& token) {
    int before = 0;
    if (NEW_TOKENS > 1) {
      const int own = token.earlier_rows;
      before = own % ROWS;
      earlier = own - before;
      rows = before + 1;
      UNROLL for (int i = 1; i < ROWS; i++) {
        const int later = args.tokens[min(row + i, args.num_tokens - 1)].earlier_rows;
        if (row + i < args.num_tokens && before + i < ROWS && later == own + i) rows++;
      }
      row -= before;
      columns *= rows;
      block += before * args.max_splits;
      blocks *= args.may_split ? rows : 1;
    }
    position = max((int)token.position, 0) - before;
    cached = position - earlier;
  }

  // What is fetched before the wait is not worth splitting, since a merge costs more than its rounds.
  INLINE void split_pages() {
    const int start = max(oldest(0), 0) / PAGE_SIZE * PAGE_SIZE, count = max(cached - start, 1);
    // Enough blocks are kept back for a merging thread to have all its packets in flight at once.
    const int lanes = blocks <= IN_FLIGHT ? 1 : blocks <= 2 * IN_FLIGHT + 1 ? 2 : blocks <= 5 * IN_FLIGHT ? 4 : 8;
    const int mergers = min((columns * OUTPUTS_PER_COLUMN * lanes + THREADS - 1) / THREADS, blocks / 4);
    const int workers = count <= Config::UNSPLIT_ROUNDS * ROUND ? 1 : blocks - max(mergers - 1, 0);
    const int length = max(ROUND, (count + workers * PAGE_SIZE - 1) / (workers * PAGE_SIZE) * PAGE_SIZE);
    splits = (count + length - 1) / length;
    begin = start + block * length;
    end = min(cached, begin + length);
  }

  INLINE int row_in_piece(int column) const { return ROWS > 1 ? column / HEADS : 0; }
  INLINE int head_of(int column) const { return first_head + (ROWS > 1 ? column % HEADS : column); }
  INLINE int oldest(int column) const { return WINDOW ? position + row_in_piece(column) - WINDOW + 1 : 0; }
  INLINE int new_tokens() const { return earlier + rows; }

  // Its blocks' packets, MAX_OUTPUTS each. Every block of the grid has room, and a piece takes that of its rows'.
  INLINE uint4* packets(const Args& args) const {
    const int in_row = blockIdx.x / args.max_splits % PIECES_PER_ROW;
    return args.packets + (row * PIECES_PER_ROW + in_row * rows) * args.max_splits * MAX_OUTPUTS;
  }
};
