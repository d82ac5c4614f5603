"""The records that Python and the kernels exchange. custom_ops/common/layout.h describes the same bytes."""

from typing import Any

import numpy as np

from fastdeploy_lite.request import (
    MAX_BAD_WORD_TOKENS,
    MAX_BIASES,
    MAX_HIDDEN_RUNS,
    MAX_MARKER_TOKENS,
    MAX_PHRASE_TOKENS,
    MAX_STOP_TOKENS,
    MAX_TOP_LOGPROBS,
)

NO_TOKEN = -1
NO_MASK, SETTLED, PUT_OFF = -1, -2, -3
GATE_RUN = 32
STACK_UNIT = 64
JOINED, GATED, STACKED = range(3)


def _each(kind: str, names: str) -> list[tuple[str, str]]:
    return [(name, kind) for name in names.split()]


def _record(*fields: Any) -> np.dtype[Any]:
    return np.dtype(list(fields), align=True)


INDEX = np.dtype("i4")
ROW = _record(*_each("i4", "token position first_block"))
PLACE = _record(*_each("i4", "time y x vision"))
PICK = _record(*_each("i4", "row slot length"))
INTERRUPTION = _record(*_each("i4", "reason length"))
REPLY_STATE = _record(
    *_each("i4", "length may_open need_think_end reasoning_index closer_cursor owes_answer missing_bytes"),
    *_each("i4", "thought wait_cursor no_loop_before cut_by answered may_wrap wrap_cursor within_line"),
)
SLOT = _record(
    ("interruption", INTERRUPTION),
    ("seed", "u8"),
    *_each("i4", "choice prompt_length min_length max_length ignore_eos top_k"),
    *_each("f4", "temperature top_p min_p presence_penalty frequency_penalty repetition_penalty"),
    *_each("i4", "stop_count bias_count bad_words_size"),
    *_each("i4", "max_answered min_thought loop_guard closes_on_new_line wait_length wrap_up_length"),
    ("state", REPLY_STATE),
    ("stop_ids", "i4", MAX_STOP_TOKENS),
    ("bias_ids", "i4", MAX_BIASES),
    ("biases", "f4", MAX_BIASES),
    ("bad_words", "i4", MAX_BAD_WORD_TOKENS),
    ("wait", "i4", MAX_PHRASE_TOKENS),
    ("wrap_up", "i4", MAX_PHRASE_TOKENS),
)
MARKERS = _record(
    *_each("i4", "think_start_id think_end_id closer_length answer_opener_length eos_count hidden_runs"),
    ("closer", "i4", MAX_MARKER_TOKENS),
    ("answer_opener", "i4", MAX_MARKER_TOKENS),
    ("eos_ids", "i4", MAX_MARKER_TOKENS),
    ("hidden_firsts", "i4", MAX_HIDDEN_RUNS),
    ("hidden_lasts", "i4", MAX_HIDDEN_RUNS),
)
TOKEN_TEXT = _record(*_each("u1", "visible continues missing ends_line"))
OUTCOME = _record(*_each("i4", "token label finish thinking_end"))
SCORES = _record(
    ("logprob", "f4"), ("top_ids", "i4", MAX_TOP_LOGPROBS), ("top_logprobs", "f4", MAX_TOP_LOGPROBS)
)
