// Checks the indices in records before a kernel follows them. Shapes are checked in ops.h.
#pragma once

#include "ops.h"
#include "sampling_rules.h"
#include "thinking.h"

namespace fd {

inline void check_tokens(const int32_t* tokens, int count, int vocabulary, const char* name) {
  uint32_t highest = 0;  // without a branch, so that a long history costs little
  for (int i = 0; i < count; ++i) highest = uint32_t(tokens[i]) > highest ? tokens[i] : highest;
  require_index(highest, vocabulary, name);
}

// The first token is checked even if there are none, because a phrase is begun without asking its length.
template <int Capacity>
void check_list(const int32_t (&tokens)[Capacity], int count, int vocabulary, const char* name,
                int cursor = 0) {
  require(count >= 0 && count <= Capacity, name, "has a length that is out of range");
  require(cursor == 0 || (cursor > 0 && cursor < count), name, "has a cursor that is out of range");
  check_tokens(tokens, count ? count : 1, vocabulary, name);
}

inline void check_bad_words(const Slot& slot, int vocabulary) {
  require_index(slot.bad_words_size, kMaxBadWordTokens + 1, "the size of bad_words");
  for (int at = 0; at < slot.bad_words_size; at += 1 + slot.bad_words[at]) {
    require_index(int64_t(slot.bad_words[at]) - 1, slot.bad_words_size - at - 1, "a length in bad_words");
    check_tokens(slot.bad_words + at + 1, slot.bad_words[at], vocabulary, "bad_words");
  }
}

// For a slot whose history has `length` tokens.
inline void check_slot(const Slot& slot, const Markers& markers, int length, int vocabulary) {
  const ReplyState& state = slot.state;
  require_index(state.length, int64_t(length) + 1, "a state's length");
  require_index(slot.prompt_length, state.length + 1, "prompt_length");
  require_index(state.thought, state.length + 1, "thought");
  require_index(state.answered, state.length + 1, "answered");
  require_index(state.cut_by, kByClient + 1, "cut_by");
  require_index(slot.interruption.reason, kByClient + 1, "an interruption");
  check_list(slot.stop_ids, slot.stop_count, vocabulary, "stop_ids");
  check_list(slot.bias_ids, slot.bias_count, vocabulary, "bias_ids");
  check_list(slot.wait, slot.wait_length, vocabulary, "wait", state.wait_cursor);
  check_list(slot.wrap_up, slot.wrap_up_length, vocabulary, "wrap_up");
  check_bad_words(slot, vocabulary);
  check_list(markers.eos_ids, markers.eos_count, vocabulary, "eos_ids");
  check_list(markers.closer, markers.closer_length, vocabulary, "closer", state.closer_cursor);
  check_list(markers.answer_opener, markers.answer_opener_length, vocabulary, "answer_opener",
             state.wrap_cursor);
  check_list(markers.hidden_firsts, markers.hidden_runs, vocabulary, "hidden_firsts");
  check_list(markers.hidden_lasts, markers.hidden_runs, vocabulary, "hidden_lasts");
  if (markers.think_start_id != kNoToken) require_index(markers.think_start_id, vocabulary, "think_start_id");
  if (markers.think_start_id != kNoToken || markers.think_end_id != kNoToken || state.need_think_end) {
    require(find(markers.closer, markers.closer_length, markers.think_end_id) >= 0, "think_end_id",
            "is not in the closer");
  }
}

inline void check_tokens(const Table<const Row>& rows, int vocabulary) {
  for (int i = 0; i < rows.count; ++i) require_index(rows[i].token, vocabulary, "a token");
}

inline void check_paging(const Table<const Row>& rows, const Table<const int32_t>& blocks, int block_size,
                         int cache_blocks) {
  for (int i = 0; i < rows.count; ++i) {
    const Row& row = rows[i];
    require_index(row.first_block, blocks.count, "a block list");
    require_index(row.position, int64_t(blocks.count - row.first_block) * block_size, "a position");
    if (next_row_follows(rows, i)) continue;
    for (int block = 0; block <= row.position / block_size; ++block) {
      require_index(blocks[row.first_block + block], cache_blocks, "a block");
    }
  }
}

inline void check_states(const Table<const Row>& rows, const Table<const StateRow>& state_rows, int states,
                         int snapshots, int pending) {
  for (int i = 0, first = 0; i < state_rows.count; ++i) {
    const StateRow& own = state_rows[first];
    require_index(rows[i].position, kLargestSize, "a position");
    require_index(own.state, states, "a state");
    for (int snapshot : {own.load, state_rows[i].save}) {
      if (snapshot != kNoSnapshot) require_index(snapshot, snapshots, "a snapshot");
    }
    if (next_row_follows(rows, i)) continue;
    require(own.settled >= 0, "settled", "is out of range");
    require_index(rows[i].position - own.settled, pending, "settled");
    first = i + 1;
  }
}

inline void check_picked_rows(const Table<const Pick>& picks, int rows) {
  for (int i = 0; i < picks.count; ++i) require_index(picks[i].row, rows, "a picked row");
}

// A slot's state moves one token for each pick, so its picks must be one run of consecutive lengths.
inline void check_picked_slots(const Table<const Pick>& picks, int slots, int64_t max_length) {
  std::vector<bool> seen(slots);
  for (int i = 0; i < picks.count; ++i) {
    const Pick& pick = picks[i];
    require_index(pick.slot, slots, "a slot");
    require(pick.length > 0 && pick.length < max_length, "a length", "is out of range");
    require(!seen[pick.slot] || (picks[i - 1].slot == pick.slot && picks[i - 1].length + 1 == pick.length),
            "a slot's picks", "must follow one another");
    seen[pick.slot] = true;
  }
}

// Only penalties follow the tokens that the state has already seen.
inline void check_replies(const Sampling& op, bool with_penalties) {
  check_picked_slots(op.picks, op.slots.count, op.history.width);
  for (int first = 0, end = 1; first < op.picks.count; first = end++) {
    const Pick& pick = op.picks[first];
    while (end < op.picks.count && op.picks[end].slot == pick.slot) ++end;
    const Slot& slot = op.slots[pick.slot];
    check_slot(slot, op.markers[0], pick.length, op.texts.count);
    const int start = with_penalties && has_penalties(slot) ? 0 : slot.state.length;
    check_tokens(op.history.row(pick.slot) + start, op.picks[end - 1].length - start, op.texts.count,
                 "history");
  }
}

inline void check_indices(const Arguments&) {}

inline void check_indices(const CheckStep& op) {
  check_tokens(op.rows, op.vocabulary);
  check_paging(op.rows, op.blocks, op.block_size, op.cache_blocks);
  check_states(op.rows, op.state_rows, op.states, op.snapshots, op.pending);
  check_picked_rows(op.picks, op.rows.count);
  check_picked_slots(op.picks, op.slots, op.max_length);
}

inline void check_indices(const CheckSlot& op) {
  check_slot(op.slot[0], op.markers[0], op.history.count, op.vocabulary);
  check_tokens(op.history.data, op.history.count, op.vocabulary, "history");
}

inline void check_indices(const Embed& op) { check_tokens(op.rows, op.embedding.outputs); }

inline void check_indices(const PagedAttention& op) {
  check_paging(op.rows, op.blocks, op.block_size, op.cache.count);
}

inline void check_indices(const Attend& op) {
  check_indices(static_cast<const PagedAttention&>(op));
  for (int i = 0; !op.causal && i < op.rows.count; ++i) {
    require(op.rows[i].position == i && op.rows[i].first_block == op.rows[0].first_block, "rows",
            "must be one whole sequence");
  }
}

inline void check_indices(const DeltaRule& op) {
  check_states(op.rows, op.state_rows, op.states.count, op.snapshots.count, op.pending);
}

inline void check_indices(const PagedHidden& op) {
  check_paging(op.rows, op.blocks, op.block_size, op.cache.count);
}

inline void check_indices(const Logits& op) { check_picked_rows(op.picks, op.hidden.count); }

inline void check_indices(const WriteDrafts& op) {
  check_picked_rows(op.picks, op.rows.count);
  check_picked_slots(op.picks, op.history.count, op.history.width);
}

inline void check_indices(const Sample& op) {
  check_replies(op, /*with_penalties=*/true);
  for (int i = 0; i < op.picks.count; ++i)
    require(op.mask_rows[i] < op.masks.count, "a mask", "is out of range");
}

inline void check_indices(const PostProcessNormal& op) {
  check_replies(op, /*with_penalties=*/false);
  for (int i = 0; i < op.picks.count; ++i) require_index(op.outcomes[i].token, op.texts.count, "a token");
}

inline void check_indices(const Score& op) {
  for (int i = 0; i < op.outcomes.count; ++i) require_index(op.outcomes[i].token, op.logits.width, "a token");
}

}  // namespace fd
