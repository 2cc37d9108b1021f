// The prologue of gemv.cu for one token's experts, which routes the token without a launch of its own:
//
//   residual add, RMSNorm ─▶ this block's rows of the router ─▶ args.board ─▶ all products ─▶ top-k ─▶ its expert
//
// An entry of the board is a product and the count of launches that have written it, in one 8-byte store, so that it
// needs neither a fence nor a reset. Blocks need not run at the same time: one that tires of waiting for the others
// finds all the products itself, with the same arithmetic.
//
// Config: BLOCK_LOGITS: rows of the router for each block.
#pragma once
#include "gemv_stage.cuh"
#include "topk.cuh"

constexpr int BLOCK_LOGITS = Config::BLOCK_LOGITS, MAX_POLLS = 100;  // each takes about half a microsecond
using Products = float[LANE_EXPERTS + 1];  // a lane's experts', then the shared gate's

struct Scratch {
  NormSquares squares;
  BlockDot dots[BLOCK_LOGITS];
  int id;  // of this block's slot, or -1 until it is known
};

INLINE void publish(u64* entry, u64 value) {
  asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" ::"l"(entry), "l"(value) : "memory");
}
INLINE u64 published(const u64* entry) {
  u64 value;
  asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(entry) : "memory");
  return value;
}

INLINE int logit_of(int i, int lane) { return min(i < LANE_EXPERTS ? i * 32 + lane : NUM_LOGITS, NUM_LOGITS - 1); }

INLINE bool poll_products(Products& products, const u64* board, u32 count, int lane) {
  constexpr int POLLED = LANE_EXPERTS + Config::SHARED_GATE;
  _Pragma("unroll 1") for (int poll = 0; poll < MAX_POLLS; poll++) {
    u64 entries[LANE_EXPERTS + 1] = {};
    UNROLL for (int i = 0; i < POLLED; i++) entries[i] = published(board + logit_of(i, lane));
    u32 missing = 0;
    UNROLL for (int i = 0; i < POLLED; i++) missing |= (u32)(entries[i] >> 32) ^ count;
    UNROLL for (int i = 0; i <= LANE_EXPERTS; i++) products[i] = __uint_as_float((u32)entries[i]);
    if (!__reduce_max_sync(~0u, missing)) return true;
  }
  return false;
}

INLINE void find_all_products(Products& products, const Routing& routing, const Row& x, BlockDot* dots, float* all) {
  _Pragma("unroll 1") for (int block = 0; block * BLOCK_LOGITS < NUM_LOGITS; block++) {
    RouterRows<BLOCK_LOGITS> router;
    router.load(routing, block);
    router.offer(x, dots);
    __syncthreads();
    if (threadIdx.x < BLOCK_LOGITS) all[block * BLOCK_LOGITS + threadIdx.x] = dots[threadIdx.x].total();
    __syncthreads();
  }
  UNROLL for (int i = 0; i <= LANE_EXPERTS; i++) products[i] = all[logit_of(i, threadIdx.x % 32)];
}

// Stages x, and gives the expert of `slot`. `spare` is shared memory that is free until then.
// Later kernels read the routing and the board before they wait, so both have been written when this returns.
template <typename Spare>  // a template, so that only the kernels that route compile it
INLINE int stage_routed_x(const Args& args, const StagedX& x, Scratch& scratch, Spare spare, int slot) {
  const int lane = threadIdx.x % 32;
  const bool chooses = threadIdx.x >= THREADS - 32;  // the last warp has the least of x to stage
  const AddRmsNorm norm(args.pending[0], scratch.squares);
  RouterInput input(args.routing[0]);
  RouterRows<BLOCK_LOGITS> router;
  router.load(args.routing[0], blockIdx.x);
  TopK top(args.routing[0]);
  u64* const own_entries = args.board + blockIdx.x * BLOCK_LOGITS;
  const u64 last_entry = chooses ? published(own_entries) : 0;
  Row row;
  load_x_row(args, row);
  norm.add(row, 0, blockIdx.x == 0);
  input.normalize(row, norm);
  router.offer(input.values, scratch.dots);
  __syncthreads();

  const u32 count = (last_entry >> 32) + 1;
  if (chooses && lane < BLOCK_LOGITS) {
    publish(own_entries + lane, (u64)count << 32 | __float_as_uint(scratch.dots[lane].total()));
  }
  stage_row(args, x, row);
  Products products = {};
  auto choose = [&] {
    top.choose([&](int i) { return products[i]; });
    if (lane == min(slot, TOP_K - 1)) scratch.id = slot < TOP_K ? top.chosen : NUM_EXPERTS + slot - TOP_K;
    if (blockIdx.x > 0) return;
    top.store(0, products[LANE_EXPERTS]);
    __threadfence();
  };
  if (chooses) {
    if (poll_products(products, args.board, count, lane)) choose();
    else if (lane == 0) scratch.id = -1;
  }
  __syncthreads();
  if (scratch.id < 0) {
    find_all_products(products, args.routing[0], input.values, scratch.dots, spare);
    if (chooses) choose();
    __threadfence();
    __syncthreads();
  }
  return scratch.id;
}
