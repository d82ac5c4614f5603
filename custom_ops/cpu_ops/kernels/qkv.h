// From the hidden state to queries and cached keys and values.
#pragma once

#include "kv_page.h"
#include "product.h"

inline void run(const Rotation& op) {
  for_each_row(op.rows.count, [&](int row) {
    float* cosines = op.rotation.row(row);
    for (int i = 0; i < op.frequencies.width; ++i) {
      const float angle = op.angle(row, i);
      cosines[i] = op.length(i) * std::cos(angle);
      cosines[op.frequencies.width + i] = op.length(i) * std::sin(angle);
    }
  });
}

FD_INLINE void rotate_head(float* __restrict head, const float* __restrict rotation, int half) {
  for (int i = 0; i < half; ++i) {
    const float first = head[i], second = head[half + i], cosine = rotation[i], sine = rotation[half + i];
    head[i] = first * cosine - second * sine;
    head[half + i] = second * cosine + first * sine;
  }
}

inline void write_cache(const ProjectQkv& op, int index, int kv_head) {
  const Row& row = op.rows[index];
  const int token = row.position % kPageTokens;
  const float* key = op.qkv.row(index) + (op.heads + kv_head) * op.head_dim;
  const float* value = key + op.kv_heads * op.head_dim;
  Bf16* page = page_of(op, row, kv_head, row.position);
  Bf16* keys = page + 2 * token;
  Bf16* values = page + (kPageTokens + token / 2 * 2) * op.head_dim + token % 2;
  // Values are read in pairs of tokens. A missing partner gets weight 0, which would not hide a stale NaN.
  const bool clear_partner = token % 2 == 0 && !next_row_follows(op.rows, index);
  for (int first = 0; first < op.head_dim; first += kLanes) {
    const Words key_bits = to_bf16(load_floats(key + first)),
                value_bits = to_bf16(load_floats(value + first));
    FD_UNROLL for (int i = 0; i < kLanes; i += 2) {
      store(keys + (first + i) * kPageTokens, key_bits[i] | key_bits[i + 1] << 16);
    }
    if (clear_partner) {
      store(values + 2 * first, value_bits);
    } else {
      FD_UNROLL for (int i = 0; i < kLanes; ++i) values[2 * (first + i)] = value_bits[i];
    }
  }
}

inline void run(const ProjectQkv& op) {
  const StagedInputs inputs =
      stage(op.rows.count, op.hidden.width, [&](int row) { return op.hidden.row(row); }, op.norm, op.epsilon);
  multiply(inputs, op.projection, op.qkv, Write::kReplace);
  for_each_row(op.rows.count, [&](int row) {
    float* values = op.qkv.row(row);
    for (int i = 0; op.bias && i < op.qkv.width; i += kLanes) {
      store(values + i, load_floats(values + i) + load_floats(op.bias + i));
    }
    for (int head = 0; head < op.heads + op.kv_heads; ++head, values += op.head_dim) {
      if (op.head_norms) {
        const float* norm = op.head_norms + (head < op.heads ? 0 : op.head_dim);
        rms_norm(values, values, op.head_dim, norm, op.epsilon);
      }
      if (op.rotate) rotate_head(values, op.rotation.row(row), op.head_dim / 2);
    }
    for (int kv_head = 0; kv_head < op.kv_heads; ++kv_head) write_cache(op, row, kv_head);
  });
}
