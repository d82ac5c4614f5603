// Checks the indices in a step's records before a kernel follows them. Shapes are checked in ops.h.
#pragma once

#include "../common/ops.h"

namespace fd {

inline void require_index(int64_t index, int64_t count, const char* name) {
  require(index >= 0 && index < count, name, "is out of range");
}

inline void check_indices(const Arguments&) {}

inline void check_indices(const Embed& op) {
  for (int i = 0; i < op.rows.count; ++i) require_index(op.rows[i].token, op.embedding.outputs, "a token");
}

inline void check_indices(const PagedAttention& op) {
  for (int i = 0; i < op.rows.count; ++i) {
    const Row& row = op.rows[i];
    require_index(row.first_block, op.blocks.count, "a block list");
    require_index(row.position, int64_t(op.blocks.count - row.first_block) * op.block_size, "a position");
    if (next_row_follows(op.rows, i)) continue;
    for (int block = 0; block <= row.position / op.block_size; ++block) {
      require_index(op.blocks[row.first_block + block], op.cache.count, "a block");
    }
  }
}

inline void check_indices(const Attend& op) {
  check_indices(static_cast<const PagedAttention&>(op));
  for (int i = 0; !op.causal && i < op.rows.count; ++i) {
    require(op.rows[i].position == i && op.rows[i].first_block == op.rows[0].first_block, "rows",
            "must be one whole sequence");
  }
}

inline void check_indices(const Logits& op) {
  for (int i = 0; i < op.picks.count; ++i) require_index(op.picks[i].row, op.hidden.count, "a picked row");
}

inline void check_indices(const WriteDrafts& op) {
  for (int i = 0; i < op.picks.count; ++i) {
    require_index(op.picks[i].row, op.rows.count, "a picked row");
    require_index(op.picks[i].slot, op.history.count, "a slot");
    require_index(op.picks[i].length - 1, op.history.width, "a length");
  }
}

inline void check_indices(const Sampling& op) {
  for (int i = 0; i < op.picks.count; ++i) {
    require_index(op.picks[i].slot, op.slots.count, "a slot");
    require_index(op.picks[i].length, op.history.width, "a length");
  }
}

inline void check_indices(const Sample& op) {
  check_indices(static_cast<const Sampling&>(op));
  for (int i = 0; i < op.picks.count; ++i)
    require(op.mask_rows[i] < op.masks.count, "a mask", "is out of range");
}

inline void check_indices(const PostProcessNormal& op) {
  check_indices(static_cast<const Sampling&>(op));
  for (int i = 0; i < op.picks.count; ++i) require_index(op.outcomes[i].token, op.texts.count, "a token");
}

inline void check_indices(const Score& op) {
  for (int i = 0; i < op.outcomes.count; ++i) require_index(op.outcomes[i].token, op.logits.width, "a token");
}

}  // namespace fd
