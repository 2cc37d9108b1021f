// CUDA's built-ins for a C++ compiler. Each thread of a block is a fiber, which runs until it must wait for others.
// Blocks run one after another. Warps take turns from the last to the first, so that a missing barrier tends to show.
#pragma once
#include <math.h>
#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include "races.h"

#define __device__
#define __global__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static __attribute__((section("shared"), used))
#define UNWATCHED __attribute__((no_sanitize("thread")))  // hidden from races.cpp

struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(16) int4 { int x, y, z, w; };
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(8) uint2 { unsigned x, y; };
struct alignas(8) float2 { float x, y; };

static uint2 threadIdx, blockIdx, blockDim, gridDim;
alignas(1024) __shared__ unsigned char shared_memory[228 * 1024];
extern "C" char __start_shared[], __stop_shared[];  // from the linker

struct Fiber { jmp_buf state; bool started, done; unsigned exchanges; };
struct Meeting { unsigned expected, arrived, number; bool orders; };
static Fiber fibers[1024];
static Meeting warp_meetings[32], block_meeting;
static jmp_buf scheduler;
static unsigned long events;  // a whole turn without one is a deadlock

UNWATCHED static void yield() { if (!_setjmp(fibers[threadIdx.x].state)) _longjmp(scheduler, 1); }
UNWATCHED static void end_if_all_came(Meeting& meeting) {
  events++;
  if (meeting.arrived != meeting.expected) return;
  if (meeting.orders) end_phase(&meeting);
  meeting.arrived = 0, meeting.orders = false, meeting.number++;
}
UNWATCHED static void meet(Meeting& meeting) {
  const unsigned number = meeting.number;
  meeting.arrived++, end_if_all_came(meeting);
  while (meeting.number == number) yield();
}
static void synchronize(Meeting& meeting) {
  release_to(&meeting), meeting.orders = true;
  meet(meeting);
  acquire_from(&meeting);
}
static void __syncthreads() { synchronize(block_meeting); }
static void __syncwarp() { synchronize(warp_meetings[threadIdx.x / 32]); }
static void __threadfence() {}
static long long clock64() { return ++events; }
static void __nanosleep(unsigned) {}

// What every lane of the warp offered. Two buffers take turns, so one meeting is enough.
struct Offer { unsigned words[6]; };
UNWATCHED static const Offer* exchange(const Offer& offer) {
  static Offer offers[32][2][32];
  Offer* const all = offers[threadIdx.x / 32][fibers[threadIdx.x].exchanges++ % 2];
  all[threadIdx.x % 32] = offer;
  meet(warp_meetings[threadIdx.x / 32]);
  return all;
}

template <typename To, typename From> To bits_as(From from) { return __builtin_bit_cast(To, from); }
template <typename T> T __shfl_sync(unsigned, T value, int lane, int width = 32) {
  return bits_as<T>(exchange({bits_as<unsigned>(value)})[threadIdx.x % 32 / width * width + lane % width].words[0]);
}
static int __shfl_sync(unsigned mask, bool value, int lane) { return __shfl_sync(mask, (int)value, lane); }
template <typename T> T shuffle_or_keep(T value, int lane) {
  return __shfl_sync(0, value, lane < 0 || lane > 31 ? threadIdx.x % 32 : lane);
}
template <typename T> T __shfl_xor_sync(unsigned, T v, int mask) { return shuffle_or_keep(v, threadIdx.x % 32 ^ mask); }
template <typename T> T __shfl_up_sync(unsigned, T v, int by) { return shuffle_or_keep(v, threadIdx.x % 32 - by); }
template <typename T> T __shfl_down_sync(unsigned, T v, int by) { return shuffle_or_keep(v, threadIdx.x % 32 + by); }

template <typename A, typename B> auto min(A a, B b) { return a < b ? a : b; }
template <typename A, typename B> auto max(A a, B b) { return a < b ? b : a; }
static unsigned __reduce_max_sync(unsigned, unsigned value) {
  const Offer* const all = exchange({value});
  for (int lane = 0; lane < 32; lane++) value = max(value, all[lane].words[0]);
  return value;
}
static unsigned __vmaxu2(unsigned a, unsigned b) { return max(a >> 16, b >> 16) << 16 | max(a & 0xffff, b & 0xffff); }
static float __uint_as_float(unsigned bits) { return bits_as<float>(bits); }
static unsigned __float_as_uint(float value) { return bits_as<unsigned>(value); }
static float __fdividef(float a, float b) { return a / b; }
static float __fadd_rn(float a, float b) { return a + b; }
#define __expf expf
#define __logf logf
static int __clz(unsigned value) { return value ? __builtin_clz(value) : 32; }
#define rsqrtf(value) (1 / sqrtf(value))
static unsigned __cvta_generic_to_shared(const void* pointer) { return (const unsigned char*)pointer - shared_memory; }
template <typename T> T __ldcg(const T* from) {
  if ((size_t)from % alignof(T)) fputs("misaligned load\n", stderr), abort();
  return *from;
}
template <typename T> void __stcg(T* to, T value) {
  if ((size_t)to % alignof(T)) fputs("misaligned store\n", stderr), abort();
  *to = value;
}
UNWATCHED static int atomicAdd(int* to, int value) { return note_atomic(to, 4), (*to += value) - value; }
template <typename T> UNWATCHED void atomicMax(T* to, T value) { note_atomic(to, sizeof(T)), *to = max(*to, value); }
static unsigned atomicInc(unsigned* to, unsigned limit) {
  const unsigned old = *to;
  *to = old >= limit ? 0 : old + 1;
  return old;
}

static const void* argument;
static void call_kernel();
static void start_thread() {
  for (;; yield()) {  // a fiber serves block after block, since starting one is slow
    call_kernel();
    fibers[threadIdx.x].done = true;
    block_meeting.expected--, end_if_all_came(block_meeting);
    warp_meetings[threadIdx.x / 32].expected--, end_if_all_came(warp_meetings[threadIdx.x / 32]);
  }
}

UNWATCHED static __attribute__((noinline)) void resume(Fiber& fiber) {
  constexpr size_t STACK = 32 * 1024;
  static char stacks[1024][STACK];
  static ucontext_t context;
  if (_setjmp(scheduler)) return;
  if (fiber.started) _longjmp(fiber.state, 1);
  fiber.started = true;
  getcontext(&context);
  context.uc_stack = {.ss_sp = stacks[threadIdx.x], .ss_size = STACK};
  makecontext(&context, start_thread, 0);
  setcontext(&context);
}

// Says what went wrong, if anything did.
extern "C" UNWATCHED const char* launch(
    const void* args, unsigned across, unsigned down, unsigned threads, unsigned shared_bytes) {
  argument = args, gridDim = {across, down}, blockDim = {threads, 1};
  for (unsigned block = 0; block < across * down; block++) {
    blockIdx = {block % across, block / across}, block_meeting = {threads};
    memset(shared_memory, 0xff, shared_bytes + 4096);
    watch_block(__start_shared, __stop_shared, &threadIdx.x, threads);
    for (Meeting& meeting : warp_meetings) meeting = {32};
    for (unsigned i = 0; i < threads; i++) fibers[i].done = false, fibers[i].exchanges = 0;
    while (block_meeting.expected) {
      const unsigned long at_turn = events;
      for (int warp = threads / 32 - 1; warp >= 0; warp--) {
        for (unsigned long before = -1; before != events;) {
          before = events;
          for (threadIdx.x = warp * 32; threadIdx.x < warp * 32 + 32; threadIdx.x++) {
            if (!fibers[threadIdx.x].done) resume(fibers[threadIdx.x]);
          }
        }
      }
      if (events == at_turn) return "a deadlock";
    }
    if (first_race()) return first_race();
    for (size_t i = shared_bytes; i < shared_bytes + 4096; i++) {
      if (shared_memory[i] != 0xff) return "a write past the shared memory that the launch asked for";
    }
  }
  return nullptr;
}
