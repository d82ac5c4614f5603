// Activations times a packed matrix.
//
// A thread takes a panel and walks it in chunks that fit the first-level cache. The first rows multiply
// the weights as they are unpacked; any further rows reuse the unpacked chunk while the next is fetched.
#pragma once

#include "packed_matrix.h"
#include "staged_inputs.h"

struct Chunk {
  const uint8_t* packed;
  const Input* inputs;
  int first_step;
  int steps;
};

// Returns the first patch after the chunk. With Keep, `unpacked` receives the chunk's weights.
template <int Rows, bool Keep>
__attribute__((noinline)) const Patch* unpack_and_multiply(const Chunk chunk, const PanelHeader& header,
                                                           const Patch* patches, Bf16* unpacked,
                                                           float* sums) {
  // On a narrow target, few rows take more columns, so as not to wait on their own additions.
  constexpr int kVectors = Rows == 1 ? kPanelVectors : Rows == 2 ? 4 : kTileVectors;
  constexpr int kStreamAhead = 4096;
  constexpr int kTiles = kPanelVectors / kVectors;
  const Bytes table = repeated_table(header);
  const uint8_t* next_chunk = chunk.packed + chunk.steps * kStepBytes;
  const Patch* patch = patches;
  FD_UNROLL for (int tile = 0; tile < kTiles; ++tile) {
    const int first = tile * kVectors;
    patch = patches;
    int64_t patched_step = patch->step - chunk.first_step;
    multiply_tile<Rows, kVectors>(
        chunk.inputs, kChunkInputs, chunk.steps, sums + first * kLanes, kPanelColumns, chunk.first_step > 0,
        [&](int64_t step, Words* weights) FD_ALWAYS {
          const uint8_t* packed = chunk.packed + step * kStepBytes;
          if (Keep) {
            prefetch_far(next_chunk + (tile * chunk.steps + step) * (64 / kTiles));
          } else if (kTiles > 1) {
            FD_UNROLL for (int at = 0; at < kStepBytes / kTiles; at += 64)
                prefetch_far(next_chunk + (tile * chunk.steps + step) * (kStepBytes / kTiles) + at);
          } else {
            FD_UNROLL for (int at = 0; at < kStepBytes; at += 64) prefetch_near(packed + kStreamAhead + at);
          }
          unpack_step<kVectors>(packed, table, first, weights);
          Bf16* kept = unpacked + (Keep ? step * kStepWeights : 0);
          const bool patched = __builtin_expect(step == patched_step, false);
          if (Keep || patched) {
            FD_UNROLL for (int v = 0; v < kVectors; ++v) store(kept + 2 * (first + v) * kLanes, weights[v]);
          }
          if (!patched) return;
          for (; step == patched_step; patched_step = (++patch)->step - chunk.first_step) {
            kept[patch->index] = patch->value;
          }
          FD_UNROLL for (int v = 0; v < kVectors; ++v) {
            weights[v] = load<Words>(kept + 2 * (first + v) * kLanes);
          }
        });
  }
  return patch;
}

// The two thirds of the next chunk that unpacking did not ask for are requested evenly over these rows,
// so that memory is never idle while the multipliers work.
__attribute__((noinline)) inline void multiply_unpacked(const Chunk chunk, const Bf16* unpacked,
                                                        int first_row, int rows, float* sums) {
  const int passes = ceil_div(rows - first_row, kTileRows) * (kPanelVectors / kTileVectors);
  const int pace = ceil_div(kStepBytes - 64, passes);
  const uint8_t* wanted = chunk.packed + chunk.steps * (kStepBytes + 64);
  for_each_row_tile(first_row, rows, [&](int row, auto tile_rows) FD_ALWAYS {
    const Input* next_inputs = chunk.inputs + (row + tile_rows) * kChunkInputs;
    for (int column = 0; column < kPanelColumns; column += kTileVectors * kLanes) {
      multiply_tile<tile_rows, kTileVectors, /*Crowded=*/false>(
          chunk.inputs + row * kChunkInputs, kChunkInputs, chunk.steps, sums + row * kPanelColumns + column,
          kPanelColumns, chunk.first_step > 0, [&](int64_t step, Words* weights) FD_ALWAYS {
            prefetch_far(wanted);
            if (kWholePanel) {
              prefetch_far(wanted + 64);
            } else {
              prefetch_far(next_inputs), next_inputs += ceil_div(2 * kTileRows * kTileVectors, kPanelVectors);
            }
            wanted += pace;
            FD_UNROLL for (int v = 0; v < kTileVectors; ++v) {
              weights[v] = load<Words>(unpacked + step * kStepWeights + 2 * (column + v * kLanes));
            }
          });
    }
  });
}

inline void multiply_packed(const StagedInputs& inputs, const PackedMatrix& matrix, int panel, float* sums) {
  alignas(64) Bf16 unpacked[kChunkSteps * kStepWeights];
  const PanelHeader& header = matrix.header(panel);
  const Patch* patch = matrix.patches() + header.first_patch;
  for (int step = 0; step < matrix.steps; step += kChunkSteps) {
    const Chunk chunk{matrix.panel(panel) + int64_t(step) * kStepBytes, inputs.at(0, 2 * step), step,
                      std::min(kChunkSteps, matrix.steps - step)};
    const auto keep_with = [&](auto rows) FD_ALWAYS {
      patch = unpack_and_multiply<rows, true>(chunk, header, patch, unpacked, sums);
      multiply_unpacked(chunk, unpacked, rows, inputs.rows, sums);
    };
    if (inputs.rows <= kTileRows) {
      with_constant<kTileRows>(inputs.rows, [&](auto rows) FD_ALWAYS {
        patch = unpack_and_multiply<rows, false>(chunk, header, patch, unpacked, sums);
      });
    } else if constexpr (kWholePanel) {
      keep_with(std::integral_constant<int, 4>());
    } else {
      // So that the other rows fill their tiles. Two rows take as long as three.
      const int odd_rows = (inputs.rows - 1) % kTileRows + 1;
      with_constant<kTileRows>(odd_rows == 2 ? 3 : odd_rows, keep_with);
    }
  }
}
