// Activations times a quantized matrix, on integer dot products.
//
// A group's sum is exact, and groups are added in order, so here too a row's result does not depend on its
// batch.
#pragma once

#include "quantized_inputs.h"

FD_INLINE Bytes level_table() {
  Bytes table;
  FD_UNROLL for (int i = 0; i < kVectorBytes; ++i) table[i] = level_of(i % 16, kTopLevel) + level_bias(4);
  return table;
}

// Of the first or the second step in a pair.
template <int Stored>
FD_INLINE Bytes levels_at(const uint8_t* codes, int half, Bytes table) {
  const Bytes bytes = load<Bytes>(codes + half * Stored / 8 * kQuadBytes);
  return Stored == 4 ? look_up(table, Bytes(Words(bytes) >> 4 * half) & 15) : bytes;
}

// Where the next weights are, and how far to move on at each step, so that they arrive evenly.
struct Lookahead {
  const uint8_t* next;
  int64_t pace;
};

// sums += a group of each row's inputs x some columns of a block, whose levels take `Stored` bits each
template <int Bits, int Stored, int Rows, int Vectors, bool OnlyPass>
FD_INLINE void multiply_group(const Input* inputs, const uint8_t* block, int first_vector, Bytes table,
                              float* sums, Lookahead& ahead) {
  constexpr int kStreamAhead = 4096, kRuns = runs_in_group(Bits), kPairs = kGroupSteps / 2 / kRuns;
  const auto group = [&](int row) FD_ALWAYS {
    return reinterpret_cast<const InputGroup*>(inputs + row * kChunkInputs);
  };
  if (OnlyPass) prefetch_near(block + kStreamAhead), prefetch_near(block + kStreamAhead + 64);
  const uint8_t* codes = block + kScaleBytes + first_vector * kVectorBytes;
  Ints totals[Rows][Vectors];
  FD_UNROLL for (int run = 0; run < kRuns; ++run) {
    Ints dots[Rows][Vectors];
    FD_UNROLL for (int row = 0; row < Rows; ++row) {
      FD_UNROLL for (int v = 0; v < Vectors; ++v) dots[row][v] =
          (level_bias(Bits) ? group(row)->biases[run] : 0) + Ints{};
    }
    FD_PRAGMA(GCC unroll 1)
    for (int64_t pair = run * kPairs; pair < (run + 1) * kPairs; ++pair, codes += Stored / 4 * kQuadBytes) {
      FD_UNROLL for (int half = 0; half < 2; ++half) {
        if (OnlyPass) {
          FD_UNROLL for (int at = 0; at < Bits * 32; at += 64)
              prefetch_near(codes + kStreamAhead + half * Bits * 32 + at);
        } else if (kWholePanel || half == 0) {
          prefetch_far(ahead.next);
          if (Bits == 8) prefetch_far(ahead.next + 64);
          ahead.next += ahead.pace * (kWholePanel ? 1 : 2);
        }
        Bytes weights[Vectors];
        FD_UNROLL for (int v = 0; v < Vectors; ++v) {
          weights[v] = levels_at<Stored>(codes + v * kVectorBytes, half, table);
        }
        FD_UNROLL for (int row = 0; row < Rows; ++row) {
          const Bytes quad = Bytes(load<int32_t>(group(row)->levels + 8 * pair + 4 * half) + Ints{});
          FD_UNROLL for (int v = 0; v < Vectors; ++v) {
            dots[row][v] = dot_add<Bits>(dots[row][v], weights[v], quad);
          }
        }
      }
    }
    FD_UNROLL for (int row = 0; row < Rows; ++row) {
      FD_UNROLL for (int v = 0; v < Vectors; ++v) {
        const Ints wide = has_short_sums(Bits) ? widen_sums(dots[row][v]) : dots[row][v];
        totals[row][v] = run ? totals[row][v] + wide : wide;
      }
    }
    if (run + 1 < kRuns) asm("" : "+m"(totals));  // the next run needs their registers
  }
  FD_UNROLL for (int v = 0; v < Vectors; ++v) {
    const Floats scales = scales_of(block + first_vector / 2 * kVectorBytes, v);
    FD_UNROLL for (int row = 0; row < Rows; ++row) {
      float* to = sums + row * kPanelColumns + (first_vector + v) * kLanes;
      store(to, fma(to_floats(totals[row][v]), scales * group(row)->scale, load_floats(to)));
    }
  }
}

template <int Bits, int Stored, int Rows, bool OnlyPass>
__attribute__((noinline)) void multiply_groups(const Input* inputs, const uint8_t* block, int groups,
                                               float* sums, Lookahead& wanted) {
  static_assert(kTileVectors % 2 == 0, "a tile starts at a vector of scales");
  const Bytes table = level_table();
  Lookahead ahead = wanted;
  for (int group = 0; group < groups; ++group, inputs += kGroup, block += block_bytes(Stored)) {
    // The next rows' inputs lie too far apart for the processor to see the pattern.
    FD_UNROLL for (int row = Rows; row < (OnlyPass ? 0 : 2 * Rows); ++row) {
      const auto* next = reinterpret_cast<const InputGroup*>(inputs + row * kChunkInputs);
      prefetch_far(next->levels), prefetch_far(&next->scale);
    }
    for (int vector = 0; vector < kPanelVectors; vector += kTileVectors) {
      multiply_group<Bits, Stored, Rows, kTileVectors, OnlyPass>(inputs, block, vector, table, sums, ahead);
      asm volatile("" ::: "memory");  // or the compiler keeps `sums` in registers that the dots need
    }
  }
  wanted = ahead;
}

// From blocks of 4-bit codes to blocks of their levels.
inline void unpack_blocks(const uint8_t* from, int groups, uint8_t* to) {
  const Bytes table = level_table();
  for (int group = 0; group < groups; ++group) {
    for (int at = 0; at < kScaleBytes; at += kVectorBytes) store(to + at, load<Bytes>(from + at));
    from += kScaleBytes, to += kScaleBytes;
    for (int pair = 0; pair < kGroupSteps / 2; ++pair, from += kQuadBytes, to += 2 * kQuadBytes) {
      FD_UNROLL for (int at = 0; at < 2 * kQuadBytes; at += kVectorBytes) {
        store(to + at, levels_at<4>(from + at % kQuadBytes, at / kQuadBytes, table));
      }
    }
  }
}

// A chunk stays in the first-level cache while every row passes over it.
template <int Bits, int Stored = Bits>
inline void multiply_quantized(const StagedInputs& inputs, const QuantizedMatrix& matrix, int panel,
                               float* sums) {
  constexpr int kChunkGroups = kChunkInputs / kGroup;
  // On a narrow target, looking up levels takes registers and time that many rows can share.
  constexpr int kRows = kWholePanel || Stored > Bits ? kIntegerRows : 4;
  if constexpr (!kWholePanel && Stored == 4) {
    if (inputs.rows > kRows) return multiply_quantized<4, 8>(inputs, matrix, panel, sums);
  }
  alignas(64) uint8_t unpacked[Stored > Bits ? kChunkGroups * block_bytes(Stored) : 1];
  const int passes = ceil_div(inputs.rows, kRows) * (kPanelVectors / kTileVectors);
  const int pace = ceil_div(block_bytes(Bits), passes * kGroupSteps);
  std::fill_n(sums, inputs.rows * kPanelColumns, 0);
  for (int first = 0; first < matrix.groups; first += kChunkGroups) {
    const int groups = std::min(kChunkGroups, matrix.groups - first);
    const uint8_t* blocks = matrix.block(panel, first);
    if (Stored > Bits) unpack_blocks(blocks, groups, unpacked), blocks = unpacked;
    Lookahead ahead{matrix.block(panel, first + kChunkGroups), pace};
    for_each_row_tile<kRows>(0, inputs.rows, [&](int row, auto rows) FD_ALWAYS {
      const auto multiply = passes == 1 ? multiply_groups<Bits, Stored, rows, kWholePanel>
                                        : multiply_groups<Bits, Stored, rows, false>;
      multiply(inputs.at(row, first * kGroup), blocks, groups, sums + row * kPanelColumns, ahead);
    });
  }
}
