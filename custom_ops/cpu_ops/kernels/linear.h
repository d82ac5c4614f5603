// The ops that are products and little else.
#pragma once

#include "product.h"

inline void run(const Project& op) {
  const StagedInputs inputs = stage(op.count, op.input.width, [&](int row) { return op.input.row(row); });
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

inline void run(const Logits& op) {
  const auto picked = [&](int pick) { return op.hidden.row(op.picks[pick].row); };
  multiply(stage(op.picks.count, op.hidden.width, picked, op.norm.data, op.epsilon), op.head, op.logits,
           Write::kReplace);
}
