// How gemv.cu brings x into shared memory.
#pragma once
#include "gemv_input.cuh"
#include "rms.cuh"

constexpr int THREADS = WARPS * 32;
constexpr int INPUTS = SUMMED ? SUMMED : 1;  // experts that a block reads, each with its own row of x

// Waits for x and brings `rows` rows of it into shared memory, each in the column order of its `expert`.
template <typename Expert> INLINE void stage_x(const Args& args, u8* staged, int row_bytes, int rows, Expert expert) {
  const int steps = args.depth * 8, all_steps = rows * steps, lane = threadIdx.x % 32;
  auto row_of = [&](int at) { return ROWS * INPUTS == 1 ? 0 : at / steps; };
  for (int base = threadIdx.x - lane; base < all_steps; base += 2 * THREADS) {
    uint4 values[2][2], columns[2][4];
    UNROLL for (int i = 0; ORDER && i < 2; i++) {
      const int at = base + i * THREADS + lane, row = row_of(at), step = at - row * steps;
      if (at >= all_steps) break;
      const uint4* from = (const uint4*)args.order + ((i64)(2 * expert(row) + 1) * steps + step) * 4;
      UNROLL for (int j = 0; j < 4; j++) columns[i][j] = from[j];
    }
    wait_for_inputs();
    UNROLL for (int i = 0; i < 2; i++) {
      const int at = base + i * THREADS + lane, row = row_of(at), step = at - row * steps;
      const u8* from = args.x + (INDEXED ? (blockIdx.y * INPUTS + row) / args.fan : row) * args.x_stride;
      UNROLL for (int h = 0; h < 2; h++) {
        const bool inside = at < all_steps && step * 16 + h * 8 < args.k;
        values[i][h] = inside ? __ldcg((const uint4*)from + 2 * step + h) : uint4{};
      }
    }
    UNROLL for (int i = 0; i < 2; i++) {
      if (base + i * THREADS >= all_steps) break;
      const int at = base + i * THREADS + lane, row = row_of(at), step = at - row * steps;
      u8* const to = staged + row * row_bytes;
      if (!ORDER) Input::stage(to + step / 8 * Input::BYTES, step % 8, values[i][0], values[i][1], at < all_steps);
      UNROLL for (int e = 0; ORDER && e < 16; e++) {
        const u16 value = word_of(values[i][e / 8], e / 2 % 4) >> e % 2 * 16;
        if (at < all_steps) ((u16*)to)[Input::place(word_of(columns[i][e / 4], e % 4))] = value;
      }
    }
  }
  wait_for_inputs();  // for the warps that had nothing to bring
  if (ORDER && INTEGER) {
    __syncthreads();
    for (int at = threadIdx.x; at - lane < all_steps; at += THREADS) {
      const int row = row_of(at), step = at - row * steps;
      uint4* const record = (uint4*)(staged + row * row_bytes + step / 8 * Input::BYTES);
      const bool wanted = at < all_steps;
      const uint4 near = wanted ? record[step % 8 * 2] : uint4{}, far = wanted ? record[step % 8 * 2 + 1] : uint4{};
      Input::stage((u8*)record, step % 8, near, far, wanted);
    }
  }
}

// The same through an RMS norm, for an x of which no thread holds more than two steps. `squares` has a float a record.
INLINE void stage_normed_x(const Args& args, u8* staged, int row_bytes, int rows, float* squares) {
  const int steps = args.depth * 8, lane = threadIdx.x % 32;
  int row[2], step[2];
  uint4 values[2][2], weights[2][2];
  auto load = [&](uint4* to, const void* from, int i) {
    UNROLL for (int h = 0; h < 2; h++) {
      to[h] = row[i] < rows && step[i] * 16 + h * 8 < args.k ? __ldcg((const uint4*)from + 2 * step[i] + h) : uint4{};
    }
  };
  UNROLL for (int i = 0; i < 2; i++) {
    const int at = i * THREADS + threadIdx.x;
    row[i] = ROWS == 1 ? at >= steps : at / steps, step[i] = at - row[i] * steps;
    load(weights[i], args.norm, i);
  }
  auto warp_has = [&](int i) { return i * THREADS + (int)threadIdx.x - lane < rows * steps; };
  wait_for_inputs();
  UNROLL for (int i = 0; i < 2; i++) load(values[i], args.x + row[i] * args.x_stride, i);
  UNROLL for (int i = 0; i < 2; i++) {
    if (!warp_has(i)) break;
    const float sum = sum_of_lanes<8>(dot(values[i][0], values[i][0]) + dot(values[i][1], values[i][1]));
    if (lane % 8 == 0) squares[(i * THREADS + threadIdx.x) / 8] = sum;
  }
  __syncthreads();
  UNROLL for (int i = 0; i < 2; i++) {
    if (!warp_has(i)) break;
    float sum = 0;
    for (int at = lane % 8; at < args.depth && row[i] < rows; at += 8) sum += squares[row[i] * args.depth + at];
    const float scale = rms_scale(sum_of_lanes<8>(sum), args.k);
    Input::stage(staged + row[i] * row_bytes + step[i] / 8 * Input::BYTES, step[i] % 8,
                 normed(values[i][0], scale, weights[i][0]), normed(values[i][1], scale, weights[i][1]), row[i] < rows);
  }
}
