// The hidden states that an MTP head drafts from.
#pragma once

#include "staged_inputs.h"

inline void run(const KeepHidden& op) {
  const int width = op.hidden.width;
  for_each_row(op.rows.count, [&](int row) {
    const float* hidden = op.hidden.row(row);
    const float scale = norm_scale(hidden, width, op.epsilon);
    Bf16* cached = op.cached(op.rows[row], op.rows[row].position);
    for (int i = 0; i < width; i += kLanes) {
      const Words bits =
          to_bf16(load_first(hidden + i, width - i) * scale * load_first(op.norm.data + i, width - i));
      for (int lane = 0; lane < std::min(kLanes, width - i); ++lane) cached[i + lane] = bits[lane];
    }
  });
}

inline void run(const RecallHidden& op) {
  for_each_row(op.rows.count, [&](int index) {
    const Row& row = op.rows[index];
    const Bf16* cached = row.position ? op.cached(row, row.position - 1) : nullptr;
    for (int i = 0; i < op.hidden.width; ++i) op.hidden.row(index)[i] = cached ? to_float(cached[i]) : 0;
  });
}
