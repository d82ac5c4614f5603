// The thinking state machine, for every device.
//
//   may_open --opener--> need_think_end --closer, end of text or spent budget--> owes_answer --> answering
//       \--------------------------------any other token-------------------------------------------^
//
// The state is a function of the request and its tokens alone, so nothing that the scheduler does to a
// request can shift the count.
#pragma once

#include "layout.h"

namespace fd {

FD_INLINE int find(const int32_t* tokens, int count, int token) {
  for (int i = 0; i < count; ++i) {
    if (tokens[i] == token) return i;
  }
  return -1;
}

class Reply {
 public:
  // Replays whatever of `history[:length]` the slot's state has not seen: the output of a request that
  // was preempted, or the draft tokens before this position.
  FD_INLINE Reply(const Slot& slot, const Markers& markers, const TokenText* texts, const int32_t* history,
                  int length)
      : slot_(slot), markers_(markers), texts_(texts), history_(history), state_(slot.state) {
    while (state_.length < length) advance(history[state_.length]);
  }

  FD_INLINE const ReplyState& state() const { return state_; }

  FD_INLINE int forced_token() const {
    const bool spent = state_.need_think_end && state_.reasoning_index == 0;
    return spent || state_.closer_cursor > 0 ? markers_.closer[state_.closer_cursor] : kNoToken;
  }

  // A model that may open the block itself still may under a grammar.
  FD_INLINE int opener() const {
    return state_.may_open && state_.reasoning_index != 0 ? markers_.think_start_id : kNoToken;
  }

  // The last token of a reply that has thought and not yet answered cannot be spent on whitespace.
  FD_INLINE bool must_be_visible() const {
    return state_.owes_answer && state_.length + 1 == slot_.max_length;
  }

  FD_INLINE bool is_visible(int token) const {
    const TokenText text = texts_[token];
    return text.visible || (state_.missing_bytes > 0 && text.continues >= state_.missing_bytes);
  }

  template <class Ban>
  FD_INLINE void for_each_banned(Ban ban) const {
    if (opener() == kNoToken && markers_.think_start_id != kNoToken) ban(markers_.think_start_id);
    if (!state_.need_think_end) {
      const bool too_short = state_.length < slot_.min_length;
      if (markers_.think_end_id != kNoToken) ban(markers_.think_end_id);
      for (int i = 0; (too_short || state_.owes_answer) && i < markers_.eos_count; ++i) {
        ban(markers_.eos_ids[i]);
      }
      for (int i = 0; too_short && i < slot_.stop_count; ++i) ban(slot_.stop_ids[i]);
    }
    for (int at = 0; at < slot_.bad_words_size; at += 1 + slot_.bad_words[at]) {
      const int32_t* word = slot_.bad_words + at + 1;
      const int written = slot_.bad_words[at] - 1;
      if (output_ends_with(word, written)) ban(word[written]);
    }
  }

  // Takes the sampled token, or the one that the rules put in its place, and labels it. Stop tokens do not
  // cut `constrained` text short.
  FD_INLINE Outcome advance(int sampled, bool constrained = false) {
    const int forced = forced_token();
    const bool ends_text = !slot_.ignore_eos && find(markers_.eos_ids, markers_.eos_count, sampled) >= 0;
    Outcome outcome{sampled, kMarker, kUnfinished, kNotHere};
    if (forced != kNoToken) {
      outcome.token = forced;
      if (state_.need_think_end) outcome.thinking_end = kByBudget;
      close_through(state_.closer_cursor);
    } else if (state_.need_think_end && (ends_text || sampled == markers_.think_end_id)) {
      outcome.token = markers_.think_end_id;
      outcome.thinking_end = kByModel;
      close_through(find(markers_.closer, markers_.closer_length, markers_.think_end_id));
    } else if (state_.need_think_end) {
      outcome.label = kThinking;
      if (state_.reasoning_index > 0) --state_.reasoning_index;
    } else if (state_.may_open && sampled == markers_.think_start_id) {
      state_.need_think_end = true;
    } else if (ends_text) {
      outcome.finish = kStop;
    } else {
      outcome.label = kAnswer;
      if (state_.owes_answer) {
        look_for_answer(sampled);
      } else if (!constrained && find(slot_.stop_ids, slot_.stop_count, sampled) >= 0) {
        outcome.finish = kStop;
      }
    }
    state_.may_open = false;
    if (++state_.length >= slot_.max_length && outcome.finish == kUnfinished) outcome.finish = kLength;
    return outcome;
  }

 private:
  FD_INLINE void close_through(int closer_index) {
    state_.need_think_end = false;
    state_.owes_answer = true;
    state_.closer_cursor = closer_index + 1 < markers_.closer_length ? closer_index + 1 : 0;
  }

  FD_INLINE void look_for_answer(int token) {
    const TokenText text = texts_[token];
    state_.owes_answer = !is_visible(token);
    const bool same_character = text.continues > 0 && text.continues < state_.missing_bytes && !text.missing;
    state_.missing_bytes = same_character ? state_.missing_bytes - text.continues : text.missing;
  }

  FD_INLINE bool output_ends_with(const int32_t* tokens, int count) const {
    const int start = state_.length - count;
    if (start < slot_.prompt_length) return false;
    for (int i = 0; i < count; ++i) {
      if (history_[start + i] != tokens[i]) return false;
    }
    return true;
  }

  const Slot& slot_;
  const Markers& markers_;
  const TokenText* texts_;
  const int32_t* history_;
  ReplyState state_;
};

}  // namespace fd
