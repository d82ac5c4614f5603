// The body of post_process_normal, for every device.
#pragma once

#include "ops.h"
#include "thinking.h"

namespace fd {

FD_INLINE Reply reply_at(const Sampling& op, const Pick& pick) {
  return Reply(op.slots[pick.slot], op.markers[0], op.texts.data, op.history.row(pick.slot), pick.length);
}

// The tokens that a pick's grammar allows, or null.
FD_INLINE const uint32_t* mask_of(const Sample& op, int index, const Reply& reply) {
  return op.mask_rows[index] < 0 || reply.state().need_think_end ? nullptr
                                                                 : op.masks.row(op.mask_rows[index]);
}

FD_INLINE void write_draft(const WriteDrafts& op, int index) {
  const Pick pick = op.picks[index];
  op.history.row(pick.slot)[pick.length - 1] = op.rows[pick.row].token;
}

// Commits the picks of the slot whose first pick is `first`; for any other pick it does nothing. A later
// pick counts only if the draft token that it was computed from is the token just committed.
FD_INLINE void commit_slot(const Sampling& op, int first) {
  const int slot = op.picks[first].slot;
  if (first > 0 && op.picks[first - 1].slot == slot) return;
  Reply reply = reply_at(op, op.picks[first]);
  bool accepting = true;
  for (int i = first; i < op.picks.count && op.picks[i].slot == slot; ++i) {
    Outcome& outcome = op.outcomes[i];
    accepting = accepting && op.mask_rows[i] != kPutOff;
    if (!accepting) {
      outcome.label = kRejected;
      continue;
    }
    outcome = reply.advance(reply.on_its_own_line(outcome.token), op.mask_rows[i] >= 0);
    int32_t& drafted = op.history.row(slot)[op.picks[i].length];
    accepting = outcome.finish == kUnfinished && drafted == outcome.token;
    drafted = outcome.token;
  }
  op.slots[slot].state = reply.state();
}

}  // namespace fd
