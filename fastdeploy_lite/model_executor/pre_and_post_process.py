"""From logits to committed, labelled tokens. Each running request has a slot of state on the device."""

import codecs
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdeploy_lite.model_executor.ops import layout
from fastdeploy_lite.model_executor.ops.device import Buffer, Device, Records
from fastdeploy_lite.request import Phase, Request, Scores, Vocabulary
from fastdeploy_lite.step import Interruption, Mask

CONTINUATION_BYTES = bytes(range(0x80, 0xC0))
WIDE_SPACES = [each.encode() for each in map(chr, range(0x80, 0x3001)) if each.isspace()]
LOWEST_LOGPROB = -9999.0  # JSON has no infinity


def _token_text(text: bytes) -> tuple[bool, int, int, bool]:
    rest = text.lstrip(CONTINUATION_BYTES)
    whole, used = codecs.utf_8_decode(rest, "ignore", False)
    tail = rest[used:]
    if tail and any(space.startswith(tail) for space in WIDE_SPACES):
        tail = b""  # it may turn out to be whitespace, so its completion is no answer
    missing = 2 + (tail[0] >= 0xE0) + (tail[0] >= 0xF0) - len(tail) if tail else 0
    return bool(whole.strip()), min(len(text) - len(rest), 3), missing, text.endswith(b"\n")


def _fill(record: Any, count: str, field: str, values: Sequence[float]) -> None:
    record[count] = len(values)
    record[field][: len(values)] = values


def _markers_record(vocabulary: Vocabulary) -> NDArray[Any]:
    records = np.zeros(1, layout.MARKERS)
    record, markers = records[0], vocabulary.markers
    record["think_start_id"] = record["think_end_id"] = layout.NO_TOKEN
    _fill(record, "eos_count", "eos_ids", vocabulary.eos_ids)
    _fill(record, "hidden_runs", "hidden_firsts", [first for first, _ in vocabulary.hidden_runs])
    _fill(record, "hidden_runs", "hidden_lasts", [last for _, last in vocabulary.hidden_runs])
    if markers:
        record["think_end_id"] = markers.think_end_id
        _fill(record, "closer_length", "closer", markers.closer)
        _fill(record, "answer_opener_length", "answer_opener", markers.answer_opener)
        if markers.think_start_id is not None:
            record["think_start_id"] = markers.think_start_id
    return records


def _slot_record(request: Request) -> NDArray[Any]:
    records = np.zeros(1, layout.SLOT)
    slot, sampling, length = records[0], request.sampling, len(request.prompt)
    slot["seed"] = sampling.seed
    slot["ignore_eos"] = sampling.ignore_eos
    slot["top_k"] = sampling.top_k
    slot["temperature"] = sampling.temperature
    slot["top_p"] = sampling.top_p
    slot["min_p"] = sampling.min_p
    slot["presence_penalty"] = sampling.presence_penalty
    slot["frequency_penalty"] = sampling.frequency_penalty
    slot["repetition_penalty"] = sampling.repetition_penalty
    slot["choice"] = request.choice
    slot["prompt_length"] = length
    slot["min_length"] = length + sampling.min_tokens
    slot["max_length"] = length + request.max_tokens
    _fill(slot, "stop_count", "stop_ids", sampling.stop_token_ids)
    _fill(slot, "bias_count", "bias_ids", list(sampling.logit_bias))
    _fill(slot, "bias_count", "biases", list(sampling.logit_bias.values()))
    _fill(slot, "bad_words_size", "bad_words", [x for word in sampling.bad_words for x in (len(word), *word)])
    rules = request.thinking_rules
    slot["max_answered"] = request.max_answer_tokens or request.max_tokens
    slot["min_thought"] = rules.min_tokens
    slot["loop_guard"] = rules.loop_guard
    slot["closes_on_new_line"] = rules.closes_on_new_line
    slot["call_opener"] = layout.NO_TOKEN if rules.call_opener is None else rules.call_opener
    _fill(slot, "wait_length", "wait", rules.wait)
    _fill(slot, "wrap_up_length", "wrap_up", rules.wrap_up)
    state = slot["state"]
    state["length"] = length
    state["may_open"] = request.phase == Phase.UNDECIDED
    state["need_think_end"] = request.phase == Phase.THINKING
    state["owes_answer"] = bool(request.thinking_end)
    state["may_wrap"] = not request.must_call
    state["reasoning_index"] = request.thinking_budget
    return records


class Sampler:
    def __init__(
        self, device: Device, vocabulary: Vocabulary, slots: int, max_length: int, max_picks: int
    ) -> None:
        self._kernels = device.kernels
        texts = np.array([_token_text(text) for text in vocabulary.token_bytes], layout.TOKEN_TEXT)
        self._slots = Records(device, layout.SLOT, slots)
        self._history = Records(device, np.dtype((layout.INDEX, max_length)), slots)
        self._outcomes = Records(device, layout.OUTCOME, max_picks)
        self._scores = Records(device, layout.SCORES, max_picks)
        self._masks = Records(device, np.dtype((np.uint32, -(-len(texts) // 32))), max_picks)
        self._mask_of_pick = Records.of(device, np.full(max_picks, layout.NO_MASK, layout.INDEX))
        self._rows = self._first_rows = [layout.NO_MASK] * max_picks
        self._uploaded: dict[int, bytes] = {}
        self._markers, self._vocabulary_size = _markers_record(vocabulary), len(texts)
        # What `Sampling` in custom_ops/common/ops.h reads after the picks.
        self._state = (
            Records.of(device, self._markers).buffer,
            Records.of(device, texts).buffer,
            self._slots.buffer,
            self._history.buffer,
            self._outcomes.buffer,
            self._mask_of_pick.buffer,
        )

    def admit(self, slot: int, request: Request, tokens: Sequence[int]) -> None:
        """The slot gets the state at the prompt's end; the ops replay any output that `tokens` has."""
        record, history = _slot_record(request), np.array(tokens, layout.INDEX)
        self._kernels.check_slot(self._vocabulary_size, self._markers, record, history)  # a GPU's ops cannot
        self._slots.write(record, slot)
        self._history.write(history, slot)

    def interrupt(self, slot: int, interruption: Interruption) -> None:
        record = np.zeros(1, layout.INTERRUPTION)
        record["reason"], record["length"] = interruption.reason, interruption.length
        self._slots.write(record, slot)

    def mask(self, masks: Sequence[Mask]) -> None:
        """Takes each pick's grammar mask, for the next `sample`. A step without any copies nothing."""
        self._give({pick: mask for pick, mask in enumerate(masks) if mask is not None}, layout.NO_MASK)
        self._first_rows = self._rows

    def resample(self, picks: Records, logits: Buffer, masks: Mapping[int, bytes]) -> None:
        """Samples these picks again, with the same noise, and leaves the others as they are."""
        self._give(masks, layout.SETTLED)
        self.sample(picks, logits)

    def _give(self, masks: Mapping[int, bytes], others: int) -> None:
        distinct = {id(mask): mask for mask in masks.values()}
        places = {key: place for place, key in enumerate(distinct)}
        rows = [others] * len(self._rows)
        for pick, mask in masks.items():
            rows[pick] = places[id(mask)]
        # Masks never change, and most steps have the same one as the last.
        if distinct and list(distinct) != list(self._uploaded):
            self._masks.write(np.frombuffer(b"".join(distinct.values()), np.uint8))
            self._uploaded = distinct
        self._write_rows(rows)

    def _write_rows(self, rows: list[int]) -> None:
        if rows != self._rows:
            self._mask_of_pick.write(np.array(rows, layout.INDEX))
            self._rows = rows

    def write_drafts(self, picks: Records, rows: Records) -> None:
        self._kernels.write_drafts(picks.count, picks.buffer, rows.buffer, self._history.buffer)

    def sample(self, picks: Records, logits: Buffer) -> None:
        self._kernels.sample(picks.count, picks.buffer, *self._state, logits, self._masks.buffer)

    def propose(self, tokens: Sequence[int]) -> None:
        """Stands in for `sample` when the tokens are given."""
        outcomes = np.zeros(len(tokens), layout.OUTCOME)
        outcomes["token"] = tokens
        self._outcomes.write(outcomes)

    def tokens(self, count: int) -> list[int]:
        tokens: list[int] = self._outcomes.read(count)["token"].tolist()
        return tokens

    def post_process(self, picks: Records, put_off: Sequence[int] = ()) -> None:
        """A pick that is put off is not committed, nor is any later one of its slot."""
        rows = self._first_rows.copy()
        for pick in put_off:
            rows[pick] = layout.PUT_OFF
        self._write_rows(rows)
        self._kernels.post_process_normal(picks.count, picks.buffer, *self._state)

    def outcomes(self, count: int) -> list[tuple[int, int, int, int]]:
        """Each pick's token, label, finish and end of thinking."""
        outcomes: list[tuple[int, int, int, int]] = self._outcomes.read(count).tolist()
        return outcomes

    def score(self, logits: Buffer, tops: Sequence[int | None]) -> list[Scores | None]:
        """Log-probabilities of the outcomes, each with as many alternatives as it has in `tops`."""
        most = max((top for top in tops if top is not None), default=None)
        if most is None:
            return [None] * len(tops)
        self._kernels.score(len(tops), self._outcomes.buffer, logits, most, self._scores.buffer)
        rows = self._scores.read(len(tops))
        chosen = np.fmax(rows["logprob"], LOWEST_LOGPROB).tolist()
        ids = rows["top_ids"][:, :most].tolist()
        others = np.fmax(rows["top_logprobs"][:, :most], LOWEST_LOGPROB).tolist()
        return [
            None if top is None else Scores(chosen[i], ids[i][:top], others[i][:top])
            for i, top in enumerate(tops)
        ]
