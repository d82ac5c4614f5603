// Activations as products read them: [chunk][row][input], so that each pass over a chunk is one run.
#pragma once

#include "tile.h"

constexpr int kChunkSteps = 96;
constexpr int kChunkInputs = 2 * kChunkSteps;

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
