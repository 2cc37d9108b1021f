// How the blocks of a piece merge their results, in a fixed order and with no fence or atomic.
//
// A block sends each output as a packet of four words, none of which is zero. A merging thread polls its packets until
// all their words have arrived, and leaves zeros for the next launch.
//
//   word i:  | the top 24 bits of value i, divided by the block's total weight | byte i of the log of that weight |
#pragma once
#include "decode_piece.cuh"

// Four weighted sums of values. They and their total weight are too small by 2^top.
struct Merged {
  float sums[4] = {}, top = NO_SCORE, total = 0;

  INLINE void add(float4 its, float its_top, float its_total) {
    const float best = fmaxf(top, its_top), fade = fast_exp2(top - best), its_fade = fast_exp2(its_top - best);
    const float parts[4] = {its.x, its.y, its.z, its.w};
    UNROLL for (int i = 0; i < 4; i++) sums[i] = sums[i] * fade + parts[i] * its_fade;
    total = total * fade + its_total * its_fade;
    top = best;
  }

  INLINE void add_from_lane(int distance) {
    auto its = [=](float own) { return __shfl_xor_sync(~0u, own, distance); };
    add({its(sums[0]), its(sums[1]), its(sums[2]), its(sums[3])}, its(top), its(total));
  }

  INLINE float mean(int i) const { return total == 0 ? 0 : __fdividef(sums[i], total); }

  INLINE uint4 packet() const {
    const u32 log = __float_as_uint(total == 0 ? NO_SCORE : top + __logf(total) * LOG2_E);
    auto word = [&](int i) { return max(~prmt(__float_as_uint(mean(i)), log, 0x3214 + i), 1u); };
    return {word(0), word(1), word(2), word(3)};
  }

  INLINE void add_packet(uint4 packet) {
    const u32 log = ~prmt(prmt(packet.x, packet.y, 0x40), prmt(packet.z, packet.w, 0x40), 0x5410);
    auto value = [](u32 word) { return __uint_as_float(~word & 0xffffff00); };
    add({value(packet.x), value(packet.y), value(packet.z), value(packet.w)}, __uint_as_float(log), 1);
  }
};

// Four neighbouring values of one column's result. Making one starts to load its gates.
struct Output {
  int column, at;
  uint2* to;
  uint2 gates = {};

  INLINE Output(const Args& args, const Piece& piece, int index) {
    column = index / OUTPUTS_PER_COLUMN;
    at = index % OUTPUTS_PER_COLUMN * 4;
    const int row = piece.row + piece.row_in_piece(column), head = piece.head_of(column);
    to = (uint2*)(args.y + ((i64)row * NUM_HEADS + head) * HEAD_DIM + at);
    if (Config::GATED) gates = __ldcg((const uint2*)(query_of(args, row, head) + HEAD_DIM + at));
  }

  INLINE void store(const Merged& all) const {
    *to = {gated(pair_of(all.mean(0), all.mean(1)), gates.x), gated(pair_of(all.mean(2), all.mean(3)), gates.y)};
  }
};

// The merging blocks. Where they have threads to spare, several lanes share an output, and take its packets in turn.
struct Mergers {
  int outputs, count, own, lane_bits = 0;

  INLINE Mergers(const Piece& piece) : outputs(piece.columns * OUTPUTS_PER_COLUMN) {
    const int available = piece.splits > 1 ? piece.blocks - piece.splits + 1 : 0;
    UNROLL for (int bits = 1; bits <= 3; bits++) {
      if (2 << bits < piece.splits && outputs << bits <= available * THREADS) lane_bits = bits;
    }
    count = min(available, ((outputs << lane_bits) + THREADS - 1) / THREADS);
    own = piece.block - (piece.splits - 1);
  }
  INLINE bool include_this_block() const { return own >= 0 && own < count; }

  // Takes the packet at `from`, which is block `first`'s, and the thread's next ones.
  INLINE void receive(Merged& merged, uint4* from, int first, int splits) const {
    const uint4 nothing = Merged().packet();
    uint4 packets[IN_FLIGHT];
    const int count = (splits - first + (1 << lane_bits) - 1) >> lane_bits, step = MAX_OUTPUTS << lane_bits;
    for (bool arrived = false; !arrived;) {
      UNROLL for (int i = 0; i < IN_FLIGHT; i++) packets[i] = i < count ? load_volatile(from + i * step) : nothing;
      u32 least = 1;
      UNROLL for (int i = 0; i < 4 * IN_FLIGHT; i++) least = min(least, word_of(packets[i / 4], i % 4));
      arrived = least;
    }
    UNROLL for (int i = 0; i < IN_FLIGHT; i += 4) {
      if (i >= count) break;
      UNROLL for (int j = i; j < i + 4; j++) merged.add_packet(packets[j]);
      UNROLL for (int j = i; j < i + 4; j++) {
        if (j < count) from[j * step] = {};
      }
    }
  }

  // A warp has `width` outputs side by side, once for each lane of an output.
  INLINE void merge(const Args& args, const Piece& piece) const {
    const int width = 32 >> lane_bits, lane = threadIdx.x % 32, turn = lane >> (5 - lane_bits);
    uint4* const packets = piece.packets(args);
    for (int first = (own * WARPS + threadIdx.x / 32) * width; first < outputs; first += count * WARPS * width) {
      const int index = first + (lane & (width - 1));
      const Output output(args, piece, min(index, outputs - 1));
      Merged merged;
      for (int block = turn; block < piece.splits && index < outputs; block += IN_FLIGHT << lane_bits) {
        receive(merged, packets + block * MAX_OUTPUTS + index, block, piece.splits);
      }
      for (int distance = width; distance < 32; distance *= 2) merged.add_from_lane(distance);
      if (turn == 0 && index < outputs) output.store(merged);
    }
  }
};
