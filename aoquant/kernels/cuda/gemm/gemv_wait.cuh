// How gemv.cu waits for x. With Config::POLLS_X, x is one of mailbox.py's buffers, and a thread reads it until no value
// is UNWRITTEN. The kernel then calls pdl_wait only before it stores y, so the end of the one before is not waited for.
#pragma once
#include "ptx.cuh"

constexpr u32 UNWRITTEN = 0xffff;  // a NaN that no conversion gives
constexpr int MAX_X_POLLS = 1000;  // after which pdl_wait does as well

INLINE uint4 poll_vector(const uint4* from) {
  uint4 v;
  asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(from) : "memory");
  return v;
}
INLINE bool is_written(const uint4& v) {
  const u32 largest = __vmaxu2(__vmaxu2(v.x, v.y), __vmaxu2(v.z, v.w));
  return (largest & 0xffff) != UNWRITTEN && largest >> 16 != UNWRITTEN;
}

// The writer may run for long, and needs the bandwidth. So at first only one lane of each warp polls.
template <int COUNT> INLINE bool poll_x(uint4 (&values)[COUNT], const uint4* const (&from)[COUNT]) {
  int polls = 0;
  if (threadIdx.x % 32 == 0 && from[0]) {
    while (!is_written(poll_vector(from[0])) && ++polls < MAX_X_POLLS) {}
  }
  __syncwarp();
  bool written[COUNT];
  UNROLL for (int i = 0; i < COUNT; i++) written[i] = !from[i];
  _Pragma("unroll 1") for (; polls < MAX_X_POLLS; polls++) {
    UNROLL for (int i = 0; i < COUNT; i++) if (!written[i]) values[i] = poll_vector(from[i]);
    bool all = true;
    UNROLL for (int i = 0; i < COUNT; i++) all &= written[i] = is_written(values[i]);
    if (all) return true;
  }
  return false;
}

// Waits for x, and loads a thread's vectors of it. Those with no address are zeros. Whole warps call this.
template <int COUNT> INLINE void load_x(uint4 (&values)[COUNT], const uint4* (&from)[COUNT]) {
  UNROLL for (int i = 0; i < COUNT; i++) {
    values[i] = {};
    from[i] = pinned(from[i]);
  }
  if (!Config::POLLS_X || !poll_x(values, from)) {
    pdl_wait();
    UNROLL for (int i = 0; i < COUNT; i++) if (from[i]) values[i] = __ldcg(from[i]);
  }
  if (Config::POLLS_X) __syncwarp();
}
