// Activations times a weight of any precision, a panel at a time.
#pragma once

#include "packed_product.h"
#include "quantized_product.h"

class Matrix {
 public:
  explicit Matrix(const Weight& weight)
      : outputs(weight.outputs),
        panels(ceil_div(outputs, kPanelColumns)),
        weight_(weight),
        packed_(weight.bytes.data, outputs, weight.inputs),
        quantized_(weight.bytes.data, outputs, weight.inputs, weight.bits) {
    require(weight.bytes.width >= (weight.bits == 16 ? packed_.bytes_with(panels) : quantized_.bytes()),
            "a weight", "is smaller than its shape");
    require(is_quantized() || packed_.is_packed_within(weight.bytes.width), "a weight",
            "was not packed in this shape for this target");
  }

  bool is_quantized() const { return weight_.bits < 16; }

  // Once for each row before it is multiplied, after which it serves this matrix alone.
  void prepare_row(const StagedInputs& inputs, int row) const {
    if (weight_.bits == 8) quantize_row<8>(inputs, row, weight_.inputs);
    if (weight_.bits == 4) quantize_row<4>(inputs, row, weight_.inputs);
  }

  void prepare(const StagedInputs& inputs) const {
    if (is_quantized()) for_each_row(inputs.rows, [&](int row) { prepare_row(inputs, row); });
  }

  // Returns [row][kPanelColumns], valid until this thread's next panel.
  const float* multiply_panel(const StagedInputs& inputs, int panel) const {
    thread_local Scratch<float> scratch;
    float* sums = scratch.get(inputs.rows * kPanelColumns);
    if (weight_.bits == 16) multiply_packed(inputs, packed_, panel, sums);
    if (weight_.bits == 8) multiply_quantized<8>(inputs, quantized_, panel, sums);
    if (weight_.bits == 4) multiply_quantized<4>(inputs, quantized_, panel, sums);
    return sums;
  }

  void read_row(int output, float* out) const {
    is_quantized() ? read_quantized(quantized_, output, weight_.inputs, out)
                   : read_packed(packed_, output, out);
  }

  const int outputs, panels;

 private:
  Weight weight_;
  PackedMatrix packed_;
  QuantizedMatrix quantized_;
};

inline int64_t run(const Pack& op) { return op.bits == 16 ? pack_exactly(op) : pack_quantized(op); }

// Reads the embedding from the product's own layout, so a tied output head needs no second copy.
inline void run(const Embed& op) {
  const Matrix matrix(op.embedding);
  parallel_for(op.rows.count, [&](int row) { matrix.read_row(op.rows[row].token, op.hidden.row(row)); });
}

enum class Write { kReplace, kAdd };

inline void multiply(const StagedInputs& inputs, const Weight& weight, const Table<float>& out, Write write) {
  constexpr int kRowsAhead = 12;
  const Matrix matrix(weight);
  matrix.prepare(inputs);
  parallel_for(matrix.panels, [&](int panel) {
    const float* sums = matrix.multiply_panel(inputs, panel);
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
