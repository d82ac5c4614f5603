// The ops that are products and little else.
#pragma once

#include "product.h"

inline void run(const Project& op) {
  const StagedInputs inputs =
      stage(op.count, op.input.width, [&](int row) { return op.input.row(row); }, op.norm, op.epsilon);
  multiply(inputs, op.projection, op.hidden, op.add ? Write::kAdd : Write::kReplace);
}

// From one panel's sums to its run of the down projection's inputs.
inline void apply_gate(const float* gate, const StagedInputs& gated, int panel) {
  static_assert(kPanelColumns == 2 * kGateRun && kPanelColumns == kStackUnit && kChunkInputs % kGateRun == 0);
  for (int row = 0; row < gated.rows; ++row, gate += kPanelColumns) {
    Input* out = gated.at(row, panel * kGateRun);
    for (int i = 0; i < kGateRun; i += kLanes) {
      store_inputs(out + i, silu(load_floats(gate + i)) * load_floats(gate + kGateRun + i));
    }
  }
}

inline void run(const AddGatedMlp& op) {
  static Scratch<Input> scratch;
  const Matrix gate_up(op.gate_up);
  const StagedInputs gated{op.count, scratch.get(StagedInputs::size(op.count, op.down.inputs))};
  const StagedInputs inputs =
      stage(op.count, op.hidden.width, [&](int row) { return op.hidden.row(row); }, op.norm.data, op.epsilon);
  gate_up.prepare(inputs);
  parallel_for(gate_up.panels,
               [&](int panel) { apply_gate(gate_up.multiply_panel(inputs, panel), gated, panel); });
  multiply(gated, op.down, op.hidden, Write::kAdd);
}

// Replaces the logits of the panels that hold a pick's likeliest tokens.
inline void score_again(const Logits& op, const Matrix& head, int pick) {
  constexpr int kMostPanels = 12;
  constexpr float kHopeless = 8;  // below the highest logit
  float* logits = op.logits.row(pick);
  std::vector<std::pair<float, int>> peaks(head.outputs / kPanelColumns);
  for (size_t panel = 0; panel < peaks.size(); ++panel) {
    Floats peak = splat(-kInfinity);
    for (int i = 0; i < kPanelColumns; i += kLanes)
      peak = larger(peak, load_floats(logits + panel * kPanelColumns + i));
    peaks[panel] = {max_of(peak), panel};
  }
  const auto end = peaks.begin() + std::min<size_t>(kMostPanels, peaks.size());
  std::partial_sort(peaks.begin(), end, peaks.end(), std::greater());

  thread_local Scratch<Input> scratch;
  const StagedInputs inputs{1, scratch.get(StagedInputs::size(1, op.hidden.width))};
  stage_row(inputs, 0, op.hidden.row(op.picks[pick].row), op.hidden.width, op.norm.data, op.epsilon);
  head.prepare_row(inputs, 0);
  for (auto peak = peaks.begin(); peak != end && peak->first > peaks[0].first - kHopeless; ++peak) {
    std::copy_n(head.multiply_panel(inputs, peak->second), kPanelColumns,
                logits + peak->second * kPanelColumns);
  }
}

inline void run(const Logits& op) {
  const auto picked = [&](int pick) { return op.hidden.row(op.picks[pick].row); };
  multiply(stage(op.picks.count, op.hidden.width, picked, op.norm.data, op.epsilon), op.head, op.logits,
           Write::kReplace);
  if (!op.better_head.bits) return;
  const Matrix better(op.better_head);
  parallel_for(op.picks.count, [&](int pick) { score_again(op, better, pick); });
}
