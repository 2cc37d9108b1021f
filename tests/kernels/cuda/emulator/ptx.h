// The functions of ptx.cuh that are written in PTX, as the PTX manual describes their instructions.
#pragma once
#include "cuda.h"

#define NOT_EMULATED(...) fprintf(stderr, "the emulator lacks the PTX of %s\n", __func__), abort()

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

UNWATCHED static float from_f16(u16 bits) { return __builtin_bit_cast(_Float16, bits); }
UNWATCHED static float from_half(u32 bits) { return BF16 ? __builtin_bit_cast(float, bits << 16) : from_f16(bits); }
static u32 to_half(double value) {
  if (!BF16) return bits_as<u16>((_Float16)(float)value);
  const u32 bits = __float_as_uint(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
static u32 pair_of(float first, float second) { return to_half(first) | to_half(second) << 16; }
static u32 fma2(u32 a, u32 b, u32 c) {
  auto one = [&](int at) { return to_half((double)from_half(a >> at) * from_half(b >> at) + from_half(c >> at)); };
  return one(0) | one(16) << 16;
}
static float fast_exp2(float x) { return exp2f(x); }
static u32 mask_xor(u32 word, u32 mask, u32 flip) { return (word & mask) ^ flip; }
static u32 dp4a(u32 a, u32 b, u32 c) {
  for (int shift = 0; shift < 32; shift += 8) c += (a >> shift & 255) * (b >> shift & 255);
  return c;
}
static u32 both_halves(u32 word, int half) { return (word >> 16 * half & 0xffff) * 0x10001; }
static u32 prmt(u32 a, u32 b, u32 which) {
  u32 out = 0;
  for (int i = 0; i < 4; i++, which >>= 4) {
    const u8 byte = ((u64)b << 32 | a) >> 8 * (which & 7);
    out |= (which & 8 ? (byte >> 7) * 255u : byte) << 8 * i;
  }
  return out;
}

template <typename T> void pin(T&) {}
template <typename T> T* pinned(T* address) { return address; }
static void store_if(u32* to, u32 value, bool wanted) { if (wanted) *to = value; }
template <int COUNT> void sync_first_warps() {
  static Meeting meeting = {COUNT * 32};
  synchronize(meeting);
}
static void publish(u64* entry, u64 value) { *entry = value; }
static u64 published(const u64* entry) { return *entry; }
template <int COUNT> void sync_team(int team) {
  static Meeting meetings[4] = {{COUNT * 32}, {COUNT * 32}, {COUNT * 32}, {COUNT * 32}};
  synchronize(meetings[team]);
}
// It is used to poll for words that are not zero. Waiting for a later block shows as a deadlock.
UNWATCHED static uint4 load_volatile(const uint4* from) {
  while (!((volatile uint4*)from)->x) yield();
  return events++, __ldcg(from);
}
static void store_volatile(uint4* to, uint4 v) { *to = v, events++; }
static void pdl_wait() {}
static void pdl_launch_dependents() {}
static u64 cache_policy(bool) { return 0; }

UNWATCHED static void cp_async_zfill(u32 to, const void* from, bool inside) {
  // Static shared arrays may lie before the dynamic memory.
  uint4* const place = (uint4*)(shared_memory + (int)to);
  note_copy(place, 16), *place = inside ? __ldcg((const uint4*)from) : uint4{};
}
static void cp_async(u32 to, const void* from) { cp_async_zfill(to, from, true); }
static void cp_async_commit() { note_commit(); }
template <int PENDING> void cp_async_wait() { note_wait(PENDING); }

struct Barrier { u16 expected, arrived, phase; };
static void mbarrier_init(u32 at, int arrivals) { *(Barrier*)(shared_memory + at) = {(u16)arrivals}; }
UNWATCHED static void arrive(u32 at) {
  Barrier& barrier = *(Barrier*)(shared_memory + at);
  note_atomic(&barrier, sizeof barrier);
  if (++barrier.arrived == barrier.expected) end_phase(&barrier), barrier.arrived = 0, barrier.phase ^= 1, events++;
}
static void mbarrier_arrive_if(u32 at, bool wanted) { if (wanted) release_to(shared_memory + at), arrive(at); }
static void cp_async_mbarrier_arrive(u32 at) { release_copies_to(shared_memory + at), arrive(at); }
UNWATCHED static void mbarrier_wait(u32 at, u32 parity) {
  note_atomic(shared_memory + at, sizeof(Barrier));
  while (((volatile Barrier*)(shared_memory + at))->phase == parity) yield();
  acquire_from(shared_memory + at), events++;
}

// Result i of lane 4g + t is row g + 8 * (i / 2) and column 2t + i % 2. `product` multiplies a word of A by one of B.
template <typename Sum, typename Product> UNWATCHED void multiply_fragments(Sum* c, const Offer& own, Product product) {
  const Offer* const all = exchange(own);
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int i = 0; i < 4; i++) {
    for (int k = 0; k < 8; k++) {
      c[i] += product(all[4 * g + k % 4].words[i / 2 + k / 4 * 2], all[4 * (2 * t + i % 2) + k % 4].words[4 + k / 4]);
    }
  }
}
static void mma(float* c, const u32* a, u32 b0, u32 b1) {
  multiply_fragments(c, {a[0], a[1], a[2], a[3], b0, b1}, [](u32 x, u32 y) UNWATCHED {
    return from_half(x) * from_half(y) + from_half(x >> 16) * from_half(y >> 16);
  });
}
static void mma_u8s8(int* c, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  multiply_fragments(c, {a0, a1, a2, a3, b0, b1}, [](u32 x, u32 y) UNWATCHED {
    int sum = 0;
    for (int at = 0; at < 32; at += 8) sum += (u8)(x >> at) * (signed char)(y >> at);
    return sum;
  });
}
static uint4 ldmatrix_x4(u32 address) {
  const Offer* const all = exchange({address});
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  auto word = [&](int i) { return ((u32*)(shared_memory + all[8 * i + g].words[0]))[t]; };
  return {word(0), word(1), word(2), word(3)};
}
static uint4 ldmatrix_x4_trans(u32 address) {
  const Offer* const all = exchange({address});
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  auto value = [&](int row) -> u32 { return ((u16*)(shared_memory + all[row].words[0]))[g]; };
  auto word = [&](int i) { return value(8 * i + 2 * t) | value(8 * i + 2 * t + 1) << 16; };
  return {word(0), word(1), word(2), word(3)};
}
static u32 movmatrix_trans(u32 pair) {
  const Offer* const all = exchange({pair});
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  auto value = [&](int row) { return all[4 * row + g / 2].words[0] >> g % 2 * 16 & 0xffff; };
  return value(2 * t) | value(2 * t + 1) << 16;
}
