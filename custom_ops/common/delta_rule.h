// The op of a gated delta-rule layer, and the layout of its state.
//
// Each value head has a matrix of key_dim by value_dim. A token decays it, and moves what it holds under the
// token's key towards the token's value. An update cannot be undone, so those from a row's `settled` on are
// kept beside the matrix, and folded into it only by a later step. Like a row of attention, a row that is not
// settled can therefore be computed again, with any token.
//
//   a state:    | matrices | the convolution's recent inputs | for each head: its position, pending updates |
//   a snapshot: | matrices | the convolution's last inputs |
#pragma once

#include <math.h>

#include "arguments.h"

namespace fd {

constexpr int kMostTaps = 8;

// One sequence's rows, at the positions from `start` to `end`.
struct RowRun {
  int first_row, start, end;

  FD_INLINE int row(int position) const { return first_row + position - start; }
};

// matrix = decay * matrix + key x change
struct PendingUpdate {
  float *key, *change, *decay;
};

// The convolution, the recurrence, and the gated RMSNorm of each head's output.
struct DeltaRule : Arguments {
  static constexpr auto kName = "delta_rule";
  Table<const Row> rows = records<const Row>("rows");
  Table<const StateRow> state_rows = table<const StateRow>("state_rows", rows.count, 1);
  int key_heads = integer("key_heads", 1, 1, 1024);
  int value_heads = integer("value_heads", 1, key_heads, 1024);
  int key_dim = integer("key_dim", 1, kStateColumns, kMostStateDim);
  int value_dim = integer("value_dim", 1, kStateColumns, kMostStateDim);
  int taps = integer("taps", 2, 1, kMostTaps);
  int pending = integer("pending", 1, 1, 64);  // the most rows of a sequence from `settled` on

  // The convolution's channels are all queries, all keys and all values.
  int first_value = 2 * key_heads * key_dim, channels = first_value + value_heads * value_dim;
  int recent_inputs = pending + taps - 1;
  int matrix_size = key_dim * value_dim, update_size = key_dim + value_dim + kStatePadding;
  int64_t inputs_start = int64_t(value_heads) * matrix_size;
  int64_t updates_start = inputs_start + int64_t(recent_inputs) * channels;
  int64_t updates_size = kStatePadding + pending * update_size;

  Table<float> states = table<float>("states", kAny, updates_start + value_heads * updates_size);
  Table<float> snapshots = table<float>("snapshots", kAny, inputs_start + (taps - 1) * channels);
  // The channels, and then a gate for each output.
  Table<const float> projected =
      table<const float>("projected", rows.count, channels + value_heads * value_dim);
  // For each head the logit of its update's strength, and then for each that of its time step.
  Table<const float> controls = table<const float>("controls", rows.count, 2 * value_heads);
  Table<const float> filter = table<const float>("filter", taps, channels);
  // For each head its rate of decay, and then for each the bias of its time step.
  Table<const float> rates = table<const float>("rates", 1, 2 * value_heads);
  Table<const float> norm = table<const float>("norm", 1, value_dim);
  float epsilon = real("epsilon");
  Table<float> context = table<float>("context", rows.count, value_heads* value_dim);

  FD_INLINE int query_channel(int head) const { return head / (value_heads / key_heads) * key_dim; }
  FD_INLINE int key_channel(int head) const { return first_value / 2 + query_channel(head); }
  FD_INLINE int value_channel(int head) const { return first_value + head * value_dim; }

  // Keys get length 1, and queries 1 / sqrt(key_dim).
  FD_INLINE float unit_scale(int channel, float squares) const {
    return 1 / sqrtf((squares + 1e-6f) * (channel < first_value / 2 ? key_dim : 1));
  }

  FD_INLINE float strength(int row, int head) const { return 1 / (1 + expf(-controls.row(row)[head])); }

  // What would leave the matrix denormal, which some processors are slow at, clears it.
  FD_INLINE float decay(int row, int head) const {
    const float logit = controls.row(row)[value_heads + head] + rates.data[value_heads + head];
    const float exponent = rates.data[head] * (logit > 20 ? logit : log1pf(expf(logit)));
    return exponent > 50 ? 0 : expf(-exponent);
  }

  // The order of its numbers is the target's own.
  FD_INLINE float* matrix(const Table<float>& table, int index, int head) const {
    return table.row(index) + int64_t(head) * matrix_size;
  }

  FD_INLINE float* recent_input(int state, int position) const {
    return states.row(state) + inputs_start + int64_t(position % recent_inputs) * channels;
  }

  // The oldest comes first.
  FD_INLINE float* saved_input(int snapshot, int index) const {
    return snapshots.row(snapshot) + inputs_start + int64_t(index) * channels;
  }

  // How many tokens the matrix has taken in.
  FD_INLINE int32_t& matrix_position(int state, int head) const {
    return *reinterpret_cast<int32_t*>(states.row(state) + updates_start + head * updates_size);
  }

  FD_INLINE PendingUpdate pending_update(int state, int head, int position) const {
    float* key = reinterpret_cast<float*>(&matrix_position(state, head)) + kStatePadding +
                 position % pending * update_size;
    return {key, key + key_dim, key + key_dim + value_dim};
  }

  // Where the work for rows from `start` on begins. It stays in range even if the state was never written.
  FD_INLINE int first_position(const StateRow& own, int head, int start) const {
    if (own.load != kNoSnapshot || start == 0) return start;
    const int reached = matrix_position(own.state, head);
    return reached >= 0 && reached <= start && start - reached <= pending ? reached : start;
  }
};

}  // namespace fd
