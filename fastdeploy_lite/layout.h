// The records and constants that Python and the kernels share. layout_header.py reads this file too, and
// takes only plain declarations of the forms below.
#pragma once

#include <stdint.h>

namespace fd {

constexpr int kNoToken = -1;
// In place of a pick's row of masks. `sample` leaves a settled pick alone, and one put off is not committed.
enum MaskRow : int32_t { kNoMask = -1, kSettled = -2, kPutOff = -3 };
constexpr int kMaxStopTokens = 64;
constexpr int kMaxBiases = 1024;
constexpr int kMaxBadWordTokens = 2048;
constexpr int kMaxMarkerTokens = 32;
constexpr int kMaxPhraseTokens = 128;
constexpr int kMaxHiddenRuns = 1024;
constexpr int kMaxTopLogprobs = 20;
// A gated weight alternates this many gate rows with as many up rows, so one tile holds both factors.
constexpr int kGateRun = 32;
// In a stack of matrices, each starts at a multiple of this many rows.
constexpr int kStackUnit = 64;
constexpr int kMaxExperts = 1024;
// The sides of a recurrent matrix are multiples of the first, up to the second.
constexpr int kStateColumns = 32;
constexpr int kMostStateDim = 256;
// A lone number in a recurrent state takes this many places, so that what follows it is aligned.
constexpr int kStatePadding = 16;
constexpr int kNoSnapshot = -1;

enum Joint : int32_t { kJoined, kGated, kStacked };
enum class Gelu : int32_t { kNone, kTanh, kQuick, kErf };

// One token of a step. A sequence's rows are adjacent and in order.
struct Row {
  int32_t token;
  int32_t position;
  int32_t first_block;  // where its sequence's blocks start in the step's block list
};

// A row's part in a recurrent layer. But for `save`, a sequence's first row speaks for all its rows.
struct StateRow {
  int32_t state;
  int32_t settled;  // no position before this one will be computed again
  int32_t load;     // the snapshot to start from, or kNoSnapshot to go on
  int32_t save;     // the snapshot that takes the state after this row, or kNoSnapshot
};

// Where a row is for a model with three-dimensional RoPE, and whether it is part of an image.
struct Place {
  int32_t time;
  int32_t y;
  int32_t x;
  int32_t vision;
};

// The fields of a place that a frequency of RoPE can follow.
enum Axis : int32_t { kAxisTime, kAxisY, kAxisX };

// A row whose next token is wanted. A slot has several adjacent picks when draft tokens are checked.
struct Pick {
  int32_t row;
  int32_t slot;
  int32_t length;  // tokens up to and including this row
};

enum ThinkingEnd : int32_t { kNotHere, kByModel, kByBudget, kByDeadline, kByLoop, kByClient };

// Where a deadline or the client ended thinking, which a reply's tokens cannot tell.
struct Interruption {
  ThinkingEnd reason;
  int32_t length;  // the tokens that were known by then
};

struct ReplyState {
  int32_t length;           // tokens accounted for, the prompt included
  int32_t may_open;         // the next token decides whether the model thinks
  int32_t need_think_end;   // a thinking block is open
  int32_t reasoning_index;  // thinking tokens left; negative for no limit
  int32_t closer_cursor;    // above 0 while a closer of several tokens is partly written
  int32_t owes_answer;      // thinking has closed and nothing visible has followed
  int32_t missing_bytes;    // of the character that the answer has begun
  int32_t thought;          // thinking tokens so far
  int32_t wait_cursor;      // above 0 while a `wait` of several tokens is partly written
  int32_t no_loop_before;   // the least `thought` at which there can be a loop
  ThinkingEnd cut_by;       // what took the rest of the budget away, if anything did
  int32_t answered;         // answer tokens so far
  int32_t may_wrap;         // the answer has neither its opener nor a visible character yet
  int32_t wrap_cursor;      // above 0 while the answer's opener is partly written
  int32_t within_line;      // the last token generated did not end a line
};

// A running request. After admission the ops change `state`, and the host may set `interruption`.
struct Slot {
  Interruption interruption;  // first, so that it can be uploaded alone
  uint64_t seed;
  int32_t choice;
  int32_t prompt_length;
  int32_t min_length;
  int32_t max_length;
  int32_t ignore_eos;
  int32_t top_k;
  float temperature;
  float top_p;
  float min_p;
  float presence_penalty;
  float frequency_penalty;
  float repetition_penalty;
  int32_t stop_count;
  int32_t bias_count;
  int32_t bad_words_size;
  int32_t max_answered;
  int32_t min_thought;
  int32_t loop_guard;
  int32_t closes_on_new_line;
  int32_t call_opener;  // if it is a token, it ends the thinking and begins the answer
  int32_t wait_length;
  int32_t wrap_up_length;
  ReplyState state;
  int32_t stop_ids[kMaxStopTokens];
  int32_t bias_ids[kMaxBiases];
  float biases[kMaxBiases];
  int32_t bad_words[kMaxBadWordTokens];  // each word is its length, then its tokens
  int32_t wait[kMaxPhraseTokens];        // written in place of a closer that comes before `min_thought`
  int32_t wrap_up[kMaxPhraseTokens];     // the last thoughts before a forced closer
};

struct Markers {
  int32_t think_start_id;
  int32_t think_end_id;
  int32_t closer_length;
  int32_t answer_opener_length;
  int32_t eos_count;
  int32_t hidden_runs;
  int32_t closer[kMaxMarkerTokens];         // holds think_end_id once
  int32_t answer_opener[kMaxMarkerTokens];  // the model chooses its first token, which brings the rest
  int32_t eos_ids[kMaxMarkerTokens];
  // The first and last ids of each run of control tokens that no answer may have.
  int32_t hidden_firsts[kMaxHiddenRuns];
  int32_t hidden_lasts[kMaxHiddenRuns];
};

// Enough about a token's UTF-8 to tell when an answer has its first visible character.
struct TokenText {
  uint8_t visible;    // holds a whole character that is not whitespace
  uint8_t continues;  // continuation bytes at its start
  uint8_t missing;    // bytes that its last character lacks
  uint8_t ends_line;
};

enum Label : int32_t { kRejected, kMarker, kThinking, kAnswer };
enum Finish : int32_t { kUnfinished, kStop, kLength };

struct Outcome {
  int32_t token;
  Label label;
  Finish finish;
  ThinkingEnd thinking_end;
};

struct Scores {
  float logprob;
  int32_t top_ids[kMaxTopLogprobs];
  float top_logprobs[kMaxTopLogprobs];
};

}  // namespace fd
