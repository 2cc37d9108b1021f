// One warp's share of decode attention: its slice of every page that its team takes, under an online softmax.
//
//   cache ─ cp.async ─▶ STAGES rounds in shared memory ─ ldmatrix ─▶ one in registers ─▶ tensor cores
//
// All of that is filled before the PDL wait. The piece's columns are the products' eight columns, and lane 4g + t keeps
// columns 2t and 2t + 1. fp8 codes enter the products as they are: their scales multiply the scores and the weights.
#pragma once
#include "decode_piece.cuh"
#include "fp8_cache.cuh"

constexpr int STAGES = Config::STAGES, VECTORS = SLICE * ITEM_BYTES / 16;  // of one token's slice
constexpr int TILE_BYTES = PAGE_SIZE * VECTORS * 16, STAGE_BYTES = 2 * TILE_BYTES + SCALES_BYTES;
constexpr int QUERY_PITCH = PADDED_DIM + 8;  // in values, which spreads the columns over the banks

// What a warp leaves of one column, in the place of its stages.
struct alignas(16) Partial {
  float sums[SLICE], top, total;
};
constexpr int WARP_BYTES = STAGES * STAGE_BYTES > 8 * sizeof(Partial) ? STAGES * STAGE_BYTES : 8 * sizeof(Partial);

// Queries and weights are multiplied by LIFT, so that their products with bare codes do not underflow.
constexpr float LIFT = BF16 ? 0x1p60f : 1, KEY_FACTOR = E4M3_GAP / LIFT;
constexpr float WEIGHT_FACTOR = BF16 ? LIFT : E4M3_GAP, SUM_FACTOR = FP8 ? E4M3_GAP / WEIGHT_FACTOR : 1;

struct Softmax {
  const Piece& piece;
  const u16* const* pages;
  i64 offset;     // from a page's address to the keys
  u8* stages;
  float4* scores_of_warps;  // [two rounds][WARPS][lane]
  int warp, lane;
  uint2 addresses;  // lane i has the page of round i, for 32 rounds at a time
  uint4 k[VECTORS / 2], v[VECTORS / 2];
  float4 scales;
  uint2 fp8_queries[VECTORS];
  float sums[SLICE / 16][4] = {}, top[2] = {NO_SCORE, NO_SCORE}, total[2] = {};

  INLINE int first_of(int round) const { return piece.begin + warp / TEAM * PAGE_SIZE + round * ROUND; }
  INLINE bool has(int round) const { return first_of(round) < piece.end; }
  INLINE bool sees(int position, int column) const {
    return position < piece.end && (!WINDOW || position >= piece.oldest(column));
  }
  INLINE void look_up(int round) {
    if (has(round + lane)) addresses = ((const uint2*)pages)[(u32)first_of(round + lane) / PAGE_SIZE];
  }
  INLINE u8* stage_of(int round) const { return stages + (u32)round % STAGES * STAGE_BYTES; }
  // A tile's vectors are numbered row by row, and swizzled for ldmatrix.
  static INLINE u32 swizzled(u32 vector) { return (vector ^ vector / max(VECTORS, 8) % min(VECTORS, 8)) * 16; }

  // Tokens that are not seen arrive as zeros, since the cache may hold NaN there, which no weight would hide.
  template <int KIND> INLINE void fetch(int round) {
    if (has(round)) {
      const u64 page = __shfl_sync(~0u, addresses.x, round % 32) | (u64)__shfl_sync(~0u, addresses.y, round % 32) << 32;
      const int token = lane / VECTORS, at = (warp % TEAM * VECTORS + lane % VECTORS) * 16;
      const u8* const keys = (const u8*)page + offset;
      const u8* const from = pinned(keys + (KIND - KEY) * TO_VALUES + token * SLOT_BYTES + at);
      const u32 to = smem_address(stage_of(round)) + (KIND - KEY) * TILE_BYTES;
      UNROLL for (int down = 0; down < PAGE_SIZE; down += 32 / VECTORS) {
        const bool inside = sees(first_of(round) + token + down, 0) && at < SLOT_BYTES;
        cp_async_zfill(to + swizzled(down * VECTORS + lane), from + down * SLOT_BYTES, inside);
      }
      if (FP8 && KIND == KEY && lane < 8) cp_async(to + 2 * TILE_BYTES + lane * 16, keys + TO_SCALES + lane * 16);
      if (KIND == VALUE && round % 32 == 31) look_up(round + 1);
    }
    cp_async_commit();
  }

  // Takes a round into registers, and fetches another in its place.
  template <int KIND> INLINE void load(int round) {
    if (!has(round)) return;
    cp_async_wait<2 * STAGES - 1>();
    __syncwarp();
    const u32 tile = smem_address(stage_of(round)) + (KIND - KEY) * TILE_BYTES;
    UNROLL for (int i = 0; i < VECTORS / 2; i++) {
      const u32 from = tile + swizzled(lane % 16 * VECTORS + 2 * i + lane / 16);
      if (KIND == KEY) k[i] = ldmatrix_x4(from);
      else v[i] = ldmatrix_x4_trans(from);
    }
    if (FP8 && KIND == KEY) scales = ((const float4*)(stage_of(round) + 2 * TILE_BYTES))[lane / 4];
    __syncwarp();
    fetch<KIND>(round + STAGES);
  }

  INLINE void start() {
    look_up(0);
    UNROLL for (int round = 0; round < STAGES; round++) {
      fetch<KEY>(round);
      fetch<VALUE>(round);
    }
    load<KEY>(0);
  }

  // The products of tokens g and g + 8 with the lane's two columns, over this warp's slice.
  INLINE void multiply_keys(float (&scores)[4], const u16* queries) const {
    float more[4] = {};  // two chains of products overlap
    const u32 from = smem_address(queries + min(lane % 8, piece.columns - 1) * QUERY_PITCH + lane / 8 * 8);
    UNROLL for (int i = 0; i < VECTORS / 2; i += FP8 ? 1 : 2) {
      if constexpr (FP8) {
        auto multiply = [](float* into, u32 upper, u32 lower, uint2 q) {
          const u32 a[4] = {e4m3_pair<0, 1>(upper), e4m3_pair<0, 1>(lower), e4m3_pair<2, 3>(upper),
                            e4m3_pair<2, 3>(lower)};
          mma(into, a, q.x, q.y);
        };
        multiply(scores, k[i].x, k[i].y, fp8_queries[2 * i]);
        multiply(more, k[i].z, k[i].w, fp8_queries[2 * i + 1]);
      } else {
        const uint4 q = ldmatrix_x4(from + i * 32);
        const u32 near[4] = {k[i].x, k[i].y, k[i].z, k[i].w};
        const u32 far[4] = {k[i + 1].x, k[i + 1].y, k[i + 1].z, k[i + 1].w};
        mma(scores, near, q.x, q.y);
        mma(more, far, q.z, q.w);
      }
    }
    UNROLL for (int i = 0; i < 4; i++) scores[i] += more[i];
  }

  // Every warp of the team adds the slices in the same order, so they all have the same weights.
  INLINE void add_slices(float (&scores)[4], int round) const {
    if (TEAM == 1) return;
    float4* const all = scores_of_warps + round % 2 * THREADS + lane;
    all[warp * 32] = {scores[0], scores[1], scores[2], scores[3]};
    sync_team<TEAM>(warp / TEAM);
    UNROLL for (int i = 0; i < TEAM; i++) {
      const float4 its = all[(warp / TEAM * TEAM + i) * 32];
      const float parts[4] = {its.x, its.y, its.z, its.w};
      UNROLL for (int j = 0; j < 4; j++) scores[j] = i ? scores[j] + parts[j] : parts[j];
    }
  }

  // Scores become weights, and what was summed so far fades to match them.
  INLINE void soften(float (&scores)[4], int round, float4 scales) {
    bool seen[4];
    UNROLL for (int i = 0; i < 4; i++) {
      seen[i] = sees(first_of(round) + lane / 4 + i / 2 * 8, lane % 4 * 2 + i % 2);
      const float product = FP8 ? scores[i] * KEY_FACTOR * (i < 2 ? scales.x : scales.y) : scores[i];
      scores[i] = seen[i] ? exponent_of(product) : NO_SCORE;
    }
    UNROLL for (int e = 0; e < 2; e++) {
      float best = fmaxf(top[e], fmaxf(scores[e], scores[e + 2]));
      UNROLL for (int distance = 4; distance < 32; distance *= 2) {
        best = fmaxf(best, __shfl_xor_sync(~0u, best, distance));
      }
      const float fade = fast_exp2(top[e] - best);
      top[e] = best;
      scores[e] = fast_exp2(scores[e] - best);
      scores[e + 2] = fast_exp2(scores[e + 2] - best);
      total[e] = total[e] * fade + scores[e] + scores[e + 2];
      UNROLL for (int i = 0; i < SLICE / 8; i++) sums[i / 2][e + i % 2 * 2] *= fade;
    }
    UNROLL for (int i = 0; i < (FP8 ? 4 : 0); i++) {
      scores[i] = seen[i] ? scores[i] * WEIGHT_FACTOR * (i < 2 ? scales.z : scales.w) : 0;
    }
  }

  // A product's rows g and g + 8 are values g and g + 8 of its 16, or with fp8 values 2g and 2g + 1.
  INLINE void add_values(const float (&weights)[4]) {
    const u32 b0 = movmatrix_trans(pair_of(weights[0], weights[1]));
    const u32 b1 = movmatrix_trans(pair_of(weights[2], weights[3]));
    UNROLL for (int i = 0; i < SLICE / 16; i++) {
      if constexpr (FP8) {
        const u32 early = i % 2 ? v[i / 2].z : v[i / 2].x, late = i % 2 ? v[i / 2].w : v[i / 2].y;
        const u32 a[4] = {e4m3_pair<0, 2>(early), e4m3_pair<1, 3>(early), e4m3_pair<0, 2>(late), e4m3_pair<1, 3>(late)};
        mma(sums[i], a, b0, b1);
      } else {
        const u32 a[4] = {v[i].x, v[i].z, v[i].y, v[i].w};
        mma(sums[i], a, b0, b1);
      }
    }
  }

  // `queries` are `[columns][QUERY_PITCH]`.
  INLINE void run(const u16* queries) {
    queries += warp % TEAM * SLICE;
    UNROLL for (int i = 0; i < (FP8 ? VECTORS : 0); i++) {
      const uint2 q = ((const uint2*)(queries + min(lane / 4, piece.columns - 1) * QUERY_PITCH))[i * 4 + lane % 4];
      fp8_queries[i] = {mul2(q.x, pair_of(LIFT, LIFT)), mul2(q.y, pair_of(LIFT, LIFT))};
    }
    _Pragma("unroll 1") for (int round = 0; has(round); round++) {
      float scores[4] = {};
      const float4 its_scales = FP8 ? scales : float4{};
      multiply_keys(scores, queries);
      load<KEY>(round + 1);
      add_slices(scores, round);
      soften(scores, round, its_scales);
      add_values(scores);
      load<VALUE>(round + 1);
    }
  }

  INLINE void flush() const {
    UNROLL for (int e = 0; e < 2; e++) {
      const float all = warp_sum<32, 4>(total[e]);
      const int column = lane % 4 * 2 + e, g = lane / 4;
      if (column >= COLUMNS) continue;
      Partial& to = ((Partial*)stages)[column];
      if (g == 0) *(float2*)&to.top = {top[e], all};
      UNROLL for (int i = 0; i < SLICE / 8; i++) {
        to.sums[i / 2 * 16 + (FP8 ? 2 * g + i % 2 : g + i % 2 * 8)] = sums[i / 2][e + i % 2 * 2] * SUM_FACTOR;
      }
    }
  }
};
