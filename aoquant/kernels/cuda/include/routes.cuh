// The one argument of a product's kernels. launch.py writes it, field for field.
#pragma once
#include "ptx.cuh"

// One of up to three matrices that are multiplied as if they were stacked, wherever each lies.
struct Matrix {
  const u8* codes;
  const float* row_scales;
  const u16* bias;
  i64 first_tile;
};

struct Args {
  const u8* x;
  i64 x_stride;  // bytes from one row of x to the next
  u8* y;
  const u8* codes;
  const float* row_scales;  // where the records hold no scales
  const int* order;         // [2, 128 * depth]: the input of each stored column, then the stored column of each input
  const u16* bias;
  float* x_scales;  // of quantized activations, one a row
  const i64* ids;   // [slots]: the expert of each slot, which is one choice of one token
  int* routes;      // what route.cu makes of the ids
  const void* shares;
  const u16* largest;  // the largest magnitude in all of x

  int rows;     // of y; with experts, the number of slots
  int n, k;     // columns of y, and of x (a multiple of 8)
  int tiles;    // in one matrix
  int depth;    // records in one tile
  int experts;
  int fan;      // slots that read one row of x
  int batches;  // room in `routes` for batches of slots

  const u16* norm;      // the weight of an RMS norm of x
  const u16* residual;  // added to y
  Matrix later[2];      // those after the first
#if MAPPED
  alignas(128) u8 x_map[128];  // the driver's tensor map of x
#endif
};

#ifdef FLOAT_SHARES
INLINE float share_of(const Args& args, int slot) {
  return FLOAT_SHARES ? ((const float*)args.shares)[slot] : low(((const u16*)args.shares)[slot]);
}
#endif

// Up to one block's worth of slots that chose the same expert. Expert number `experts` stands for none.
struct alignas(16) Batch { int expert, first, count, unused; };
// `routes` holds the number of batches, then the batches, then the slots sorted by expert.
INLINE Batch* batches_of(const Args& args) { return (Batch*)args.routes + 1; }
INLINE int* sorted_slots(const Args& args) { return (int*)(batches_of(args) + args.batches); }
