// Activations times a packed matrix.
//
// A thread takes a panel and walks it in chunks that fit the first-level cache. The first rows multiply
// the weights as they are unpacked; any further rows reuse the unpacked chunk while the next is fetched.
// Inputs are staged as [chunk][row][input], so each pass over a chunk reads them in one run.
#pragma once

#include "packed_matrix.h"
#include "tile.h"

constexpr int kChunkSteps = 96;
constexpr int kChunkInputs = 2 * kChunkSteps;
// As many rows as leave registers for unpacking a whole step.
constexpr int kUnpackingRows = kTileVectors == kPanelVectors ? kTileRows : 1;

struct StagedInputs {
  static size_t size(int rows, int inputs) {
    return size_t(rows) * ceil_div(inputs, kChunkInputs) * kChunkInputs;
  }

  Input* at(int row, int input) const {
    return data + (int64_t(input / kChunkInputs) * rows + row) * kChunkInputs + input % kChunkInputs;
  }

  int rows;
  Input* data;
};

// Light work for each row, which is shared out only when there is enough to repay a hand-over.
template <class Work>
inline void for_each_row(int rows, const Work& work) {
  constexpr int kRowsPerItem = 4;
  parallel_for(ceil_div(rows, kRowsPerItem), [&](int item) {
    for (int row = item * kRowsPerItem; row < std::min(rows, (item + 1) * kRowsPerItem); ++row) work(row);
  });
}

// Through RMSNorm, if there is a `norm`.
inline void stage_row(const StagedInputs& staged, int row, const float* values, int width,
                      const float* norm = nullptr, float epsilon = 0) {
  const float scale = norm ? norm_scale(values, width, epsilon) : 1;
  for (int i = 0; i < width; i += kLanes) {
    const Floats x = load_first(values + i, width - i);
    store_inputs(staged.at(row, i), norm ? x * scale * load_first(norm + i, width - i) : x);
  }
}

template <class RowAt>
inline StagedInputs stage(int rows, int width, RowAt row_at, const float* norm = nullptr, float epsilon = 0) {
  static Scratch<Input> scratch;
  const StagedInputs staged{rows, scratch.get(StagedInputs::size(rows, width))};
  for_each_row(rows, [&](int row) { stage_row(staged, row, row_at(row), width, norm, epsilon); });
  return staged;
}

struct Chunk {
  const uint8_t* packed;
  const Input* inputs;
  int first_step;
  int steps;
};

// Returns the first patch after the chunk. With Keep, `unpacked` receives the chunk's weights.
template <int Rows, bool Keep>
__attribute__((noinline)) const Patch* unpack_and_multiply(const Chunk chunk, const PanelHeader& header,
                                                           const Patch* patch, Bf16* unpacked, float* sums) {
  constexpr int kStreamAhead = 4096;
  const Bytes table = repeated_table(header);
  int64_t patched_step = patch->step - chunk.first_step;
  multiply_tile<Rows, kPanelVectors>(
      chunk.inputs, kChunkInputs, chunk.steps, sums, kPanelColumns, chunk.first_step > 0,
      [&](int64_t step, Words* weights) FD_ALWAYS {
        const uint8_t* packed = chunk.packed + step * kStepBytes;
        if (Keep) {
          prefetch_far(chunk.packed + chunk.steps * kStepBytes + step * 64);
        } else {
          FD_UNROLL for (int at = 0; at < kStepBytes; at += 64) prefetch_near(packed + kStreamAhead + at);
        }
        unpack_step(packed, table, weights);
        Bf16* kept = unpacked + (Keep ? step * kStepWeights : 0);
        const bool patched = __builtin_expect(step == patched_step, false);
        if (Keep || patched) {
          FD_UNROLL for (int v = 0; v < kPanelVectors; ++v) store(kept + 2 * v * kLanes, weights[v]);
        }
        if (!patched) return;
        for (; step == patched_step; patched_step = (++patch)->step - chunk.first_step) {
          kept[patch->index] = patch->value;
        }
        FD_UNROLL for (int v = 0; v < kPanelVectors; ++v) weights[v] = load<Words>(kept + 2 * v * kLanes);
      });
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
    for (int column = 0; column < kPanelColumns; column += kTileVectors * kLanes) {
      multiply_tile<tile_rows, kTileVectors>(
          chunk.inputs + row * kChunkInputs, kChunkInputs, chunk.steps, sums + row * kPanelColumns + column,
          kPanelColumns, chunk.first_step > 0, [&](int64_t step, Words* weights) FD_ALWAYS {
            prefetch_far(wanted);
            prefetch_far(wanted + 64);
            wanted += pace;
            FD_UNROLL for (int v = 0; v < kTileVectors; ++v) {
              weights[v] = load<Words>(unpacked + step * kStepWeights + 2 * (column + v * kLanes));
            }
          });
    }
  });
}

// Returns [row][kPanelColumns], valid until this thread's next panel.
inline const float* multiply_panel(const StagedInputs& inputs, const PackedMatrix& matrix, int panel) {
  thread_local Scratch<float> scratch;
  float* sums = scratch.get(inputs.rows * kPanelColumns);
  alignas(64) Bf16 unpacked[kChunkSteps * kStepWeights];
  const PanelHeader& header = matrix.header(panel);
  const Patch* patch = matrix.patches() + header.first_patch;
  for (int step = 0; step < matrix.steps; step += kChunkSteps) {
    const Chunk chunk{matrix.panel(panel) + int64_t(step) * kStepBytes, inputs.at(0, 2 * step), step,
                      std::min(kChunkSteps, matrix.steps - step)};
    if (inputs.rows <= kUnpackingRows) {
      with_constant<kUnpackingRows>(inputs.rows, [&](auto rows) FD_ALWAYS {
        patch = unpack_and_multiply<rows, false>(chunk, header, patch, unpacked, sums);
      });
    } else {
      constexpr int kRows = std::min(kUnpackingRows, 4);
      patch = unpack_and_multiply<kRows, true>(chunk, header, patch, unpacked, sums);
      multiply_unpacked(chunk, unpacked, kRows, inputs.rows, sums);
    }
  }
  return sums;
}

enum class Write { kReplace, kAdd };

inline void multiply(const StagedInputs& inputs, const Weight& weight, const Table<float>& out, Write write) {
  constexpr int kRowsAhead = 12;
  const PackedMatrix matrix(weight);
  parallel_for(matrix.panels, [&](int panel) {
    const float* sums = multiply_panel(inputs, matrix, panel);
    const int columns = std::min(kPanelColumns, matrix.outputs - panel * kPanelColumns);
    for (int row = 0; row < inputs.rows; ++row) {
      float* to = out.row(row) + panel * kPanelColumns;
      for (int i = 0; i < columns; i += kLanes) {
        // Rows lie too far apart for the processor to see the pattern.
        prefetch_near(to + i + std::min(kRowsAhead, inputs.rows - 1 - row) * out.width);
        Floats values = load_floats(sums + row * kPanelColumns + i);
        if (write == Write::kAdd) values += load_first(to + i, columns - i);
        store_first(to + i, values, columns - i);
      }
    }
  });
}
