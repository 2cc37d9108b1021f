// The instructions that the kernels use. No CUDA header is included, so NVRTC needs none and compiles quickly.
//
// Macros: BF16, activations are bfloat16 and not float16.  HOPPER, clusters, TMA and PDL may be used.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;

struct alignas(128) TensorMap { u8 opaque[128]; };  // a TMA descriptor
#include "generated.cuh"  // this kernel's `Config` and `Args`, from its declaration in Python

template <bool FIRST, typename A, typename B> struct Select { using type = A; };
template <typename A, typename B> struct Select<false, A, B> { using type = B; };

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#if BF16
#define HALF "bf16"
#else
#define HALF "f16"
#endif

// ---- 16-bit floats, alone in a u16 or paired in a u32 ----

INLINE float from_f16(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}
template <bool IS_BF16 = BF16> INLINE float low(u32 pair) {
  return IS_BF16 ? __uint_as_float(pair << 16) : from_f16(pair);
}
template <bool IS_BF16 = BF16> INLINE float high(u32 pair) {
  return IS_BF16 ? __uint_as_float(pair & 0xffff0000) : from_f16(pair >> 16);
}
INLINE u32 pair_of(float first, float second) {
  u32 pair;
  asm("cvt.rn." HALF "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}
INLINE u32 fma2(u32 a, u32 b, u32 c) {
  u32 pair;
  asm("fma.rn." HALF "x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
  return pair;
}
constexpr u32 ONES = BF16 ? 0x3f803f80 : 0x3c003c00, SIGNS = 0x80008000;
INLINE u32 add2(u32 a, u32 b) { return fma2(a, ONES, b); }
INLINE u32 mul2(u32 a, u32 b) { return fma2(a, b, SIGNS); }
INLINE float fast_exp2(float x) {  // one instruction, which flushes denormal results to zero
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
INLINE float silu(float x) { return __fdividef(x, 1 + __expf(fminf(-x, 80.f))); }

// ---- bits ----

INLINE u32 mask_xor(u32 word, u32 mask, u32 flip) {  // (word & mask) ^ flip, as one instruction
  u32 out;
  asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(out) : "r"(word), "r"(mask), "r"(flip));
  return out;
}
INLINE u32 prmt(u32 a, u32 b, u32 which) {  // a digit of 8 or more spreads that byte's sign
  u32 out;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(out) : "r"(a), "r"(b), "r"(which));
  return out;
}
// Forces the value into a register here. The compiler would rather keep its operands, in more registers.
INLINE void pin(u32& value) { asm volatile("" : "+r"(value)::"memory"); }
INLINE void pin(int& value) { asm volatile("" : "+r"(value)::"memory"); }
INLINE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
// The same for an address that many offsets are added to, which the compiler would add its parts to one by one.
template <typename T> INLINE T* pinned(T* address) {
  asm("" : "+l"(address));
  return address;
}
INLINE u32 word_of(const uint4& v, int i) { return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w; }

// Four neighbouring lanes hold a 4 x 4 matrix of words, a row each, and get its columns.
INLINE uint4 transpose_quad(uint4 v) {
  auto exchange = [](u32& a, u32& b, int distance) {
    const bool upper = threadIdx.x & distance;
    const u32 got = __shfl_xor_sync(~0u, upper ? a : b, distance);
    a = upper ? got : a;
    b = upper ? b : got;
  };
  exchange(v.x, v.y, 1);
  exchange(v.z, v.w, 1);
  exchange(v.x, v.z, 2);
  exchange(v.y, v.w, 2);
  return v;
}

INLINE void store_if(u32* to, u32 value, bool wanted) {  // a predicate, where the compiler would branch
  asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p st.global.b32 [%0], %1;}"
               ::"l"(to), "r"(value), "r"((u32)wanted) : "memory");
}

// ---- between lanes ----

// The sum over the lanes whose numbers differ only in the bits from FIRST up to, but without, END.
template <int END = 32, int FIRST = 1> INLINE float warp_sum(float value) {
  UNROLL for (int distance = FIRST; distance < END; distance *= 2) value += __shfl_xor_sync(~0u, value, distance);
  return value;
}
// Lane 4g + t holds columns 2t and 2t + 1 of row g of an 8 x 8 matrix, and gets those of its transpose.
INLINE u32 movmatrix_trans(u32 pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// ---- between warps ----

template <int COUNT> INLINE void sync_first_warps() {  // a named barrier for a block's first COUNT warps
  asm volatile("bar.sync 1, %0;" ::"n"(COUNT * 32) : "memory");
}

template <int COUNT> INLINE void sync_team(int team) {  // one for each run of COUNT warps, of which there are at most 4
  asm volatile("bar.sync %0, %1;" ::"r"(team + 1), "n"(COUNT * 32) : "memory");
}

template <int COUNT> INLINE void setmaxnreg_inc() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> INLINE void setmaxnreg_dec() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// ---- between blocks ----

// Counts this block, whose writes were fenced, as one of `blocks`. The last sees them all, and resets the count.
INLINE bool is_last_block(u32* count, u32 blocks) {
  const bool last = atomicInc(count, blocks - 1) == blocks - 1;
  __threadfence();
  return last;
}

// For data that is its own flag. Each word is atomic, and nothing else is ordered with it.
INLINE uint4 load_volatile(const uint4* from) {
  uint4 v;
  asm volatile("ld.relaxed.gpu.global.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(from) : "memory");
  return v;
}
INLINE void store_volatile(uint4* to, uint4 v) {
  asm volatile("st.relaxed.gpu.global.v4.b32 [%0], {%1, %2, %3, %4};"
               ::"l"(to), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w) : "memory");
}

// ---- programmatic dependent launch (PDL) ----

// Until this returns, the previous kernel may still be running: only weights may be read, and nothing written.
INLINE void pdl_wait() {
#if HOPPER
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
INLINE void pdl_launch_dependents() {
#if HOPPER
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// An idle block holds its half of the SM until the next kernel has been given the other: see `on_half_sm` in launch.py.
// That is when the previous kernel has ended, or about 2 us from now if none was running.
INLINE void hold_half_sm() {
  if constexpr (Config::HALF_SM) {
    for (const i64 start = clock64(); clock64() - start < 3500;) __nanosleep(50);
    pdl_wait();
  }
}

// ---- asynchronous copies ----

INLINE u32 smem_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }
// No cache policy here: given one, CUDA 13.0 can assemble an instruction that sm_90 rejects as illegal.
INLINE void cp_async(u32 to, const void* from) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}
INLINE void cp_async_zfill(u32 to, const void* from, bool inside) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(inside ? 16 : 0) : "memory");
}
INLINE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> INLINE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

INLINE void prefetch_l2(const u8* from, u32 bytes) {
#if HOPPER
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
#endif
}

// Weights that are read once should leave L2 before anything else does.
INLINE u64 cache_policy(bool read_once) {
  u64 policy;
  if (read_once) asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  else asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

// ---- mbarriers ----

INLINE void mbarrier_init(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}
// A predicate, because a branch between wgmmas makes the assembler run them one at a time.
INLINE void mbarrier_arrive_if(u32 barrier, bool wanted) {
  asm volatile("{.reg .pred p; .reg .b64 state; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared.b64 state, [%0];}"
               ::"r"(barrier), "r"((u32)wanted) : "memory");
}
INLINE void cp_async_mbarrier_arrive(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}
INLINE void mbarrier_wait(u32 barrier, u32 parity) {
  asm volatile("{.reg .pred done; AGAIN: mbarrier."
#if HOPPER
               "try_wait"
#else
               "test_wait"
#endif
               ".parity.shared.b64 done, [%0], %1; @!done bra AGAIN;}" ::"r"(barrier), "r"(parity) : "memory");
}

// ---- sm_90 only: TMA, and clusters with distributed shared memory ----

INLINE void mbarrier_expect_tx(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}
INLINE void tma_load_1d(u32 to, const void* from, u32 bytes, u32 barrier, u64 policy) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
               "[%0], [%1], %2, [%3], %4;"
               ::"r"(to), "l"(from), "r"(bytes), "r"(barrier), "l"(policy) : "memory");
}
INLINE void tma_prefetch_map(const void* map) { asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory"); }
// The map gives the box's size and swizzle. What lies outside the tensor arrives as zeros.
INLINE void tma_load_2d(u32 to, const void* map, int byte, int row, u32 barrier) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
               ::"r"(to), "l"(map), "r"(byte), "r"(row), "r"(barrier) : "memory");
}
INLINE bool elect_one() {  // true in one lane of the warp
  u32 chosen;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(chosen));
  return chosen;
}
INLINE void cluster_sync() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }
// For a block's end, since others may still be reading its shared memory. It does not wait for the block's own writes.
INLINE void cluster_sync_relaxed() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}
INLINE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
INLINE float4 load_dsmem(u32 address, int rank) {
  float4 v;
  asm volatile("{.reg .b32 a; mapa.shared::cluster.u32 a, %4, %5; ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [a];}"
               : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w) : "r"(address), "r"(rank));
  return v;
}

// Adds what the BLOCKS blocks of a cluster each have at one place in their shared memory.
template <int BLOCKS> INLINE void add_from_cluster(float4& total, const float4* place) {
  UNROLL for (int rank = 0; rank < BLOCKS; rank++) {
    const float4 part = BLOCKS > 1 ? load_dsmem(smem_address(place), rank) : *place;
    total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
  }
}

// ---- tensor cores ----

INLINE void mma(float* c, const u32* a, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." HALF "." HALF ".f32 "
      "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}
INLINE void mma_u8s8(int* c, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {  // unsigned by signed
  asm("mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3]) : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}
INLINE void mma_8bit(int* c, const u32* a, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}
INLINE void mma_8bit(float* c, const u32* a, u32 b0, u32 b1) {  // from sm_89
  asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}
INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> INLINE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}
INLINE uint4 ldmatrix_x4(u32 address) {
  uint4 v;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "r"(address) : "memory");
  return v;
}
INLINE uint4 ldmatrix_x4_trans(u32 address) {
  uint4 v;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "r"(address) : "memory");
  return v;
}
