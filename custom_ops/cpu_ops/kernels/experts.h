// A mixture of experts. Only the experts that some row chose are read, each once for all its rows.
#pragma once

#include "linear.h"

struct PackedBank {
  explicit PackedBank(const ExpertBank& bank)
      : gate_up(bank.gate_up), down(bank.down), gate_panels(gate_up.panels / bank.experts) {}

  Matrix gate_up, down;
  int gate_panels;  // of each expert
};

struct Expert {
  int index;  // in its bank
  bool vision;
  std::vector<int> rows;
  std::vector<float> weights;
  StagedInputs inputs{}, gated{};
};

// The router works in fp32, because a near tie decides which weights are used at all.
inline std::vector<Expert> route(const AddExperts& op, float* normed) {
  const int width = op.hidden.width;
  std::vector<Choice> choices(size_t(op.count) * op.taken);
  for_each_row(op.count, [&](int row) {
    float* values = normed + int64_t(row) * width;
    rms_norm(op.hidden.row(row), values, width, op.norm.data, op.epsilon);
    float logits[kMaxExperts], scores[kMaxExperts];
    const ExpertBank bank = op.bank_of(row);
    for (int e = 0; e < bank.gates.count; ++e) logits[e] = dot(values, bank.gates.row(e), width);
    choose_experts(op, bank, logits, scores, &choices[size_t(row) * op.taken]);
  });
  std::vector<Expert> experts(op.experts);
  for (size_t i = 0; i < choices.size(); ++i) {
    Expert& expert = experts[choices[i].expert];
    expert.vision = choices[i].expert >= op.text.experts;
    expert.index = choices[i].expert - (expert.vision ? op.vision.first : 0);
    expert.rows.push_back(i / op.taken);
    expert.weights.push_back(choices[i].weight);
  }
  const auto idle = [&](const Expert& expert) { return expert.rows.empty(); };
  experts.erase(std::remove_if(experts.begin(), experts.end(), idle), experts.end());
  return experts;
}

inline void run(const AddExperts& op) {
  static Scratch<float> normed_scratch;
  static Scratch<Input> staged_scratch;
  const int width = op.hidden.width, inner = std::max(op.text.down.inputs, op.vision.down.inputs);
  const PackedBank banks[] = {PackedBank(op.text), PackedBank(op.vision.experts ? op.vision : op.text)};
  float* normed = normed_scratch.get(size_t(op.count) * width);
  std::vector<Expert> experts = route(op, normed);

  Input* free = staged_scratch.get(StagedInputs::size(op.count * op.taken, width) +
                                   StagedInputs::size(op.count * op.taken, inner));
  for (Expert& expert : experts) {
    const int rows = expert.rows.size();
    expert.inputs = {rows, free};
    expert.gated = {rows, free += StagedInputs::size(rows, width)};
    free += StagedInputs::size(rows, inner);
  }
  for_each_row(experts.size(), [&](int index) {
    const Expert& expert = experts[index];
    for (int row = 0; row < expert.inputs.rows; ++row) {
      stage_row(expert.inputs, row, normed + int64_t(expert.rows[row]) * width, width);
      banks[expert.vision].gate_up.prepare_row(expert.inputs, row);
    }
  });

  // A bank of narrower experts has nothing to do for its last items.
  const int most_panels = std::max(banks[0].gate_panels, banks[1].gate_panels);
  parallel_for(experts.size() * most_panels, [&](int item) {
    const Expert& expert = experts[item / most_panels];
    const PackedBank& bank = banks[expert.vision];
    const int panel = item % most_panels;
    if (panel >= bank.gate_panels) return;
    apply_gate(bank.gate_up.multiply_panel(expert.inputs, expert.index * bank.gate_panels + panel),
               expert.gated, panel);
  });
  const bool quantized = banks[0].down.is_quantized() || banks[1].down.is_quantized();
  for_each_row(quantized ? experts.size() : 0, [&](int index) {
    const Expert& expert = experts[index];
    for (int row = 0; row < expert.gated.rows; ++row)
      banks[expert.vision].down.prepare_row(expert.gated, row);
  });
  const int down_panels = stacked_outputs(width) / kPanelColumns;
  // A row's experts are added in the order of their numbers, whatever the other rows chose.
  parallel_for(down_panels, [&](int panel) {
    const int columns = std::min(kPanelColumns, width - panel * kPanelColumns);
    for (const Expert& expert : experts) {
      const float* sums =
          banks[expert.vision].down.multiply_panel(expert.gated, expert.index * down_panels + panel);
      for (int row = 0; row < expert.gated.rows; ++row, sums += kPanelColumns) {
        float* to = op.hidden.row(expert.rows[row]) + panel * kPanelColumns;
        for (int i = 0; i < columns; i += kLanes) {
          store_first(to + i, load_first(to + i, columns - i) + expert.weights[row] * load_floats(sums + i),
                      columns - i);
        }
      }
    }
  });
}
