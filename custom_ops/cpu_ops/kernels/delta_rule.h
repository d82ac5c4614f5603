// The gated delta rule and its convolution.
//
// A head's matrix is cut into strips of columns, each of which stays in the first-level cache for all of a
// sequence's rows. One sweep over a strip applies the last token's update and reads for the next token. Every
// token takes that same sweep, so the sums are the same however the prompt was chunked.
#pragma once

#include "staged_inputs.h"

constexpr int kStripVectors = kStateColumns / kLanes;

inline std::vector<RowRun> row_runs(const Table<const Row>& rows) {
  std::vector<RowRun> runs;
  for (int first = 0, last = 0; first < rows.count; first = ++last) {
    while (next_row_follows(rows, last)) ++last;
    runs.push_back({first, rows[first].position, rows[last].position + 1});
  }
  return runs;
}

// The convolution's results, as [head of queries, keys or values][row][dimension].
struct Convolved {
  float* data;
  int rows;

  float* head(int first_channel, int width, int row) const {
    return data + int64_t(first_channel) * rows + int64_t(row) * width;
  }
};

// For one head of queries, keys or values.
inline void convolve(const DeltaRule& op, const RowRun& run, int channel, int width, const Convolved& out) {
  static const float kZeros[kMostStateDim] = {};
  const StateRow& own = op.state_rows[run.first_row];
  const int before = op.taps - 1;
  const auto remembered = [&](int position) { return op.recent_input(own.state, position) + channel; };
  const auto input = [&](int position) -> const float* {
    if (position >= run.start) return op.projected.row(run.row(position)) + channel;
    return position < 0 ? kZeros : remembered(position);
  };
  for (int i = std::max(before - run.start, 0); own.load != kNoSnapshot && i < before; ++i) {
    std::copy_n(op.saved_input(own.load, i) + channel, width, remembered(run.start - before + i));
  }
  for (int position = run.start; position < run.end; ++position) {
    const float* inputs[kMostTaps];
    for (int tap = 0; tap < op.taps; ++tap) inputs[tap] = input(position - before + tap);
    const float* later = input(std::min(position + 4, run.end - 1));
    float* to = out.head(channel, width, run.row(position));
    Floats squares{};
    for (int i = 0; i < width; i += kLanes) {
      prefetch_near(later + i);
      Floats sum{};
      for (int tap = 0; tap < op.taps; ++tap)
        sum = fma(load_floats(inputs[tap] + i), load_floats(op.filter.row(tap) + channel + i), sum);
      store(to + i, sum = silu(sum));
      squares = fma(sum, sum, squares);
    }
    if (channel < op.first_value) {
      const float scale = op.unit_scale(channel, sum_of(squares));
      for (int i = 0; i < width; i += kLanes) store(to + i, load_floats(to + i) * scale);
    }
    const int save = op.state_rows[run.row(position)].save;
    for (int i = 0; save != kNoSnapshot && i < before; ++i)
      std::copy_n(inputs[i + 1], width, op.saved_input(save, i) + channel);
  }
  for (int position = std::max(run.start, run.end - op.recent_inputs); position < run.end; ++position) {
    std::copy_n(input(position), width, remembered(position));
  }
}

// strip = decay * strip + key x change
struct StripUpdate {
  const float *key, *change;
  float decay;
};

// What the updated strip holds under a key and under a query.
struct StripReading {
  const float *key, *query;
  Floats for_key[kStripVectors] = {}, for_query[kStripVectors] = {};
};

template <bool Reads>
FD_INLINE void sweep(const float* from, float* to, int key_dim, StripUpdate update,
                     StripReading* reading = nullptr) {
  // Half a strip at a time where the registers would not hold a whole one's sums.
  constexpr int kVectors = std::min(kStripVectors, 2), kAhead = 16 * kStateColumns;
  for (int first = 0; first < kStripVectors; first += kVectors) {
    Floats changes[kVectors], for_key[kVectors] = {}, for_query[kVectors] = {};
    FD_UNROLL for (int v = 0; v < kVectors; ++v) changes[v] =
        load_floats(update.change + (first + v) * kLanes);
    for (int i = 0; i < key_dim; ++i) {
      prefetch_near(from + i * kStateColumns + first * kLanes + kAhead);
      FD_UNROLL for (int v = 0; v < kVectors; ++v) {
        const int at = i * kStateColumns + (first + v) * kLanes;
        const Floats held = fma(splat(update.key[i]), changes[v], load_floats(from + at) * update.decay);
        store(to + at, held);
        if constexpr (Reads) {
          for_key[v] = fma(held, splat(reading->key[i]), for_key[v]);
          for_query[v] = fma(held, splat(reading->query[i]), for_query[v]);
        }
      }
    }
    if constexpr (Reads) {
      std::copy_n(for_key, kVectors, reading->for_key + first);
      std::copy_n(for_query, kVectors, reading->for_query + first);
    }
  }
}

// One value head of one sequence.
class DeltaHead {
 public:
  DeltaHead(const DeltaRule& op, const RowRun& run, int head, const Convolved& convolved)
      : op_(op), run_(run), own_(op.state_rows[run.first_row]), head_(head), convolved_(convolved) {}

  void compute() const {
    thread_local Scratch<Token> scratch;
    Token* tokens = scratch.get(run_.end - run_.start);
    for (int position = run_.start; position < run_.end; ++position)
      tokens[position - run_.start] = token_at(run_.row(position));
    const int first = restore();
    for (int column = 0; column < op_.value_dim; column += kStateColumns) follow_strip(column, first, tokens);
    for (int position = std::max(run_.start, own_.settled); position < run_.end; ++position) {
      const Token& token = tokens[position - run_.start];
      const PendingUpdate update = op_.pending_update(own_.state, head_, position);
      std::copy_n(token.key, op_.key_dim, update.key);
      *update.decay = token.decay;
    }
    op_.matrix_position(own_.state, head_) = std::max(first, own_.settled);
    for (int position = run_.start; position < run_.end; ++position) gate_output(run_.row(position));
  }

 private:
  struct Token {
    const float *query, *key, *value;
    float decay, strength, overlap;
  };

  Token token_at(int row) const {
    const float* query = convolved_.head(op_.query_channel(head_), op_.key_dim, row);
    const float* key = convolved_.head(op_.key_channel(head_), op_.key_dim, row);
    const float* value = convolved_.head(op_.value_channel(head_), op_.value_dim, row);
    return {query, key, value, op_.decay(row, head_), op_.strength(row, head_), dot(query, key, op_.key_dim)};
  }

  // Returns the position that the matrix has reached.
  int restore() const {
    float* matrix = op_.matrix(op_.states, own_.state, head_);
    if (own_.load != kNoSnapshot) {
      std::copy_n(op_.matrix(op_.snapshots, own_.load, head_), op_.matrix_size, matrix);
    } else if (run_.start == 0) {
      std::fill_n(matrix, op_.matrix_size, 0.f);
    }
    return op_.first_position(own_, head_, run_.start);
  }

  void follow_strip(int column, int first, const Token* tokens) const {
    static const float kZeros[kMostStateDim] = {};
    alignas(64) float unsettled[kMostStateDim * kStateColumns], change[kStateColumns];
    const int offset = column * op_.key_dim;
    float* const settled = op_.matrix(op_.states, own_.state, head_) + offset;
    const float* strip = settled;
    StripUpdate update{kZeros, kZeros, 1};
    for (int position = first; position < run_.end; ++position) {
      float* next = position <= own_.settled ? settled : unsettled;
      if (position < run_.start) {
        if (position > first) sweep<false>(std::exchange(strip, next), next, op_.key_dim, update);
        const PendingUpdate pending = op_.pending_update(own_.state, head_, position);
        update = {pending.key, pending.change + column, *pending.decay};
        continue;
      }
      const int row = run_.row(position);
      const Token& token = tokens[position - run_.start];
      StripReading reading{token.key, token.query};
      sweep<true>(std::exchange(strip, next), next, op_.key_dim, update, &reading);
      float* out = op_.context.row(row) + head_ * op_.value_dim + column;
      FD_UNROLL for (int v = 0; v < kStripVectors; ++v) {
        const Floats value = load_floats(token.value + column + v * kLanes);
        const Floats error = (value - reading.for_key[v] * token.decay) * token.strength;
        store(change + v * kLanes, error);
        store(out + v * kLanes, fma(error, splat(token.overlap), reading.for_query[v] * token.decay));
      }
      update = {token.key, change, token.decay};
      if (position >= own_.settled)
        std::copy_n(change, kStateColumns, op_.pending_update(own_.state, head_, position).change + column);
      if (const int save = op_.state_rows[row].save; save != kNoSnapshot)
        sweep<false>(strip, op_.matrix(op_.snapshots, save, head_) + offset, op_.key_dim, update);
    }
  }

  void gate_output(int row) const {
    float* out = op_.context.row(row) + head_ * op_.value_dim;
    const float* gate = op_.projected.row(row) + op_.channels + head_ * op_.value_dim;
    rms_norm(out, out, op_.value_dim, op_.norm.data, op_.epsilon);
    for (int i = 0; i < op_.value_dim; i += kLanes)
      store(out + i, load_floats(out + i) * silu(load_floats(gate + i)));
  }

  const DeltaRule& op_;
  const RowRun& run_;
  const StateRow& own_;
  int head_;
  const Convolved& convolved_;
};

inline void run(const DeltaRule& op) {
  static Scratch<float> scratch;
  const Convolved convolved{scratch.get(size_t(op.rows.count) * op.channels), op.rows.count};
  const std::vector<RowRun> runs = row_runs(op.rows);
  const int heads = 2 * op.key_heads + op.value_heads;
  parallel_for(runs.size() * heads, [&](int item) {
    const int head = item % heads, value_head = head - 2 * op.key_heads;
    convolve(op, runs[item / heads], value_head < 0 ? head * op.key_dim : op.value_channel(value_head),
             value_head < 0 ? op.key_dim : op.value_dim, convolved);
  });
  parallel_for(runs.size() * op.value_heads, [&](int item) {
    DeltaHead(op, runs[item / op.value_heads], item % op.value_heads, convolved).compute();
  });
}
