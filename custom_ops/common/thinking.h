// The thinking state machine, for every device.
//
//   may_open --opener--> need_think_end --closer, end of text or spent budget--> owes_answer --> answering
//       \--------------------------------any other token-------------------------------------------^
//
// In some formats a call's opener also ends the thinking. It is then the answer's first token, so no budget
// or closer can fall within the call.
//
// The wrap-up is the last tokens of the budget. A deadline, a loop and the client all end thinking in one
// way: they cut the budget down to the wrap-up, or to nothing if the block is yet to open. Even then the
// model may open it: one that is refused its opener writes its thoughts as the answer.
//
// The state is a function of the slot's record and its tokens alone, so nothing that the scheduler does to a
// request can shift the count.
#pragma once

#include "base.h"

namespace fd {

FD_INLINE int find(const int32_t* tokens, int count, int token) {
  for (int i = 0; i < count; ++i) {
    if (tokens[i] == token) return i;
  }
  return -1;
}

// A loop is a window of thoughts that is one span, repeated at least four times.
constexpr int kLoopWindow = 256;
constexpr int kLongestLoopSpan = kLoopWindow / 4;

// The fewest further tokens that could make a loop of `earlier` and then `last`; 0 if they end in one.
// Nothing need be checked until then, so text that does not repeat costs 64 comparisons in 192 tokens.
FD_INLINE int tokens_until_loop(const int32_t* earlier_end, int last) {
  const auto repeats = [&](int back, int span) {
    return (back ? earlier_end[-back] : last) == earlier_end[-back - span];
  };
  int fewest = kLoopWindow - kLongestLoopSpan;
  for (int span = 1; span <= kLongestLoopSpan && fewest > 0; ++span) {
    const int needed = kLoopWindow - span;
    // To do better, its run must reach this far back. That spares the multiples of a span their scans.
    if (!repeats(needed - fewest, span)) continue;
    int run = 0;
    while (run < needed && repeats(run, span)) ++run;
    if (needed - run < fewest) fewest = needed - run;
  }
  return fewest;
}

class Reply {
 public:
  // Replays whatever of `history[:length]` the slot's state has not seen: the output of a request that
  // was preempted, or the draft tokens before this position.
  FD_INLINE Reply(const Slot& slot, const Markers& markers, const TokenText* texts, const int32_t* history,
                  int length)
      : slot_(slot), markers_(markers), texts_(texts), history_(history), state_(slot.state) {
    heed_interruption();
    while (state_.length < length) advance(history[state_.length]);
  }

  FD_INLINE const ReplyState& state() const { return state_; }

  FD_INLINE int forced_token() const {
    if (is_closing()) return markers_.closer[state_.closer_cursor];
    if (state_.wrap_cursor > 0) return markers_.answer_opener[state_.wrap_cursor];
    if (!state_.need_think_end) {
      return is_under_minimum() && state_.reasoning_index != 0 ? opener() : kNoToken;
    }
    if (is_wrapping_up()) return slot_.wrap_up[slot_.wrap_up_length - state_.reasoning_index];
    return state_.wait_cursor > 0 ? slot_.wait[state_.wait_cursor] : kNoToken;
  }

  // A model that may open its thinking or its answer with a marker still may under a grammar.
  FD_INLINE int optional_marker() const {
    if (opener() != kNoToken) return opener();
    return has_room_to_wrap() ? answer_opener() : kNoToken;
  }

  // The last token of a reply that has thought and not yet answered cannot be spent on whitespace.
  FD_INLINE bool must_be_visible() const {
    return state_.owes_answer &&
           (state_.length + 1 == slot_.max_length || state_.answered + 1 == slot_.max_answered);
  }

  FD_INLINE bool is_visible(int token) const {
    const TokenText text = texts_[token];
    return text.visible || (state_.missing_bytes > 0 && text.continues >= state_.missing_bytes);
  }

  template <class Ban>
  FD_INLINE void for_each_banned(Ban ban) const {
    if (opener() == kNoToken && markers_.think_start_id != kNoToken) ban(markers_.think_start_id);
    if (!has_room_to_wrap() && answer_opener() != kNoToken) ban(answer_opener());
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

  // More bans, of which there may be thousands: each of `workers` takes its share. A hidden token is
  // allowed only as a stop.
  template <class Ban>
  FD_INLINE void for_each_hidden(int worker, int workers, Ban ban) const {
    for (int run = 0; !state_.need_think_end && run < markers_.hidden_runs; ++run) {
      const int last = markers_.hidden_lasts[run];
      for (int token = markers_.hidden_firsts[run] + worker; token <= last; token += workers) {
        if (state_.owes_answer || find(slot_.stop_ids, slot_.stop_count, token) < 0) ban(token);
      }
    }
  }

  // A line break for a closer that must wait for one. It is a thought like any other, so a replay need not
  // know that the model wanted something else.
  FD_INLINE int on_its_own_line(int sampled) const {
    const bool waits = slot_.closes_on_new_line && state_.need_think_end && state_.within_line;
    return waits && sampled == markers_.think_end_id && !is_under_minimum() ? markers_.closer[0] : sampled;
  }

  // Takes the sampled token, or the one that the rules put in its place, and labels it. Stop tokens do not
  // cut `constrained` text short.
  FD_INLINE Outcome advance(int sampled, bool constrained = false) {
    const int forced = forced_token();
    const bool is_free = forced == kNoToken;
    const bool ends_text = !slot_.ignore_eos && find(markers_.eos_ids, markers_.eos_count, sampled) >= 0;
    const bool would_call = is_free && sampled == slot_.call_opener;
    const bool would_close = would_call || (is_free && (ends_text || sampled == markers_.think_end_id));
    Outcome outcome{is_free ? sampled : forced, kMarker, kUnfinished, kNotHere};
    if (state_.need_think_end && would_call && !is_under_minimum()) {
      outcome.thinking_end = kByModel;
      close_through(markers_.closer_length - 1);  // as if it had all been written
    }
    if (is_closing()) {
      if (state_.need_think_end) outcome.thinking_end = state_.cut_by ? state_.cut_by : kByBudget;
      close_through(state_.closer_cursor);
    } else if (state_.need_think_end && would_close && !is_under_minimum()) {
      outcome.token = markers_.think_end_id;
      outcome.thinking_end = kByModel;
      close_through(find(markers_.closer, markers_.closer_length, markers_.think_end_id));
    } else if (state_.need_think_end) {
      if (would_close) outcome.token = slot_.wait[0];
      outcome.label = kThinking;
      think(outcome.token);
    } else if (state_.may_open && outcome.token == markers_.think_start_id) {
      state_.need_think_end = true;
    } else if (state_.wrap_cursor > 0 || outcome.token == answer_opener()) {
      state_.may_wrap = false;
      state_.wrap_cursor = (state_.wrap_cursor + 1) % markers_.answer_opener_length;
    } else if (ends_text) {
      outcome.finish = kStop;
    } else {
      outcome.label = kAnswer;
      if (state_.may_wrap && is_visible(sampled)) state_.may_wrap = false;
      if (++state_.answered == slot_.max_answered) outcome.finish = kLength;
      if (state_.owes_answer) {
        look_for_answer(sampled);
      } else if (!constrained && find(slot_.stop_ids, slot_.stop_count, sampled) >= 0) {
        outcome.finish = kStop;
      }
    }
    state_.may_open = false;
    state_.within_line = !texts_[outcome.token].ends_line;
    if (++state_.length >= slot_.max_length && outcome.finish == kUnfinished) outcome.finish = kLength;
    heed_interruption();
    return outcome;
  }

 private:
  FD_INLINE int opener() const { return state_.may_open ? markers_.think_start_id : kNoToken; }

  FD_INLINE int answer_opener() const {
    const bool is_due = markers_.answer_opener_length > 0 && state_.may_wrap && !state_.need_think_end;
    return is_due ? markers_.answer_opener[0] : kNoToken;
  }

  FD_INLINE bool has_room_to_wrap() const {
    return state_.length + markers_.answer_opener_length < slot_.max_length;
  }

  FD_INLINE bool is_closing() const {
    return state_.closer_cursor > 0 || (state_.need_think_end && state_.reasoning_index == 0);
  }

  FD_INLINE bool is_wrapping_up() const {
    return state_.reasoning_index >= 0 && state_.reasoning_index <= slot_.wrap_up_length;
  }

  FD_INLINE bool is_under_minimum() const { return state_.thought < slot_.min_thought; }

  FD_INLINE void think(int token) {
    // A replay cannot tell whether the model chose the first token of `wait`, so the rest follows either way.
    if (state_.wait_cursor > 0 || (is_under_minimum() && token == slot_.wait[0])) {
      state_.wait_cursor = state_.wait_cursor + 1 < slot_.wait_length ? state_.wait_cursor + 1 : 0;
    }
    if (state_.reasoning_index > 0) --state_.reasoning_index;
    ++state_.thought;
    if (slot_.loop_guard && state_.thought >= kLoopWindow && state_.thought >= state_.no_loop_before) {
      state_.no_loop_before = state_.thought + tokens_until_loop(history_ + state_.length, token);
      if (state_.no_loop_before == state_.thought) cut_budget(kByLoop);
    }
  }

  FD_INLINE void heed_interruption() {
    if (slot_.interruption.reason && state_.length == slot_.interruption.length) {
      cut_budget(slot_.interruption.reason);
    }
  }

  // The first reason stands.
  FD_INLINE void cut_budget(ThinkingEnd reason) {
    if (is_wrapping_up()) return;
    state_.reasoning_index = state_.may_open ? 0 : slot_.wrap_up_length;
    state_.cut_by = reason;
  }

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
