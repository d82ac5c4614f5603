"""Turns one choice's labelled tokens into text. A whole reply is these same deltas, joined."""

import codecs
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from fastdeploy_lite.errors import RequestError
from fastdeploy_lite.job import Job
from fastdeploy_lite.output.packed_scores import PackedScores
from fastdeploy_lite.output.stop_strings import StopStrings
from fastdeploy_lite.output.tool_calls import ToolCall, ToolCallReader, join_calls
from fastdeploy_lite.request import SLOWEST_TOKEN_SECONDS, Finish, Label, Scores, TokenOutput

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


@dataclass(slots=True)
class Delta:
    """What some tokens add to a choice."""

    index: int
    token_ids: list[int] = field(default_factory=list)
    labels: list[Label] = field(default_factory=list)
    scores: list[Scores] | PackedScores = field(default_factory=list)
    reasoning: str | None = None  # None until a token has been thought
    content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    reasoning_end_reason: str | None = None
    finish_reason: str | None = None
    is_first: bool = False
    prompt_scores: list[Scores] | PackedScores = field(default_factory=list)  # in the first

    def extend(self, later: "Delta") -> None:
        self.token_ids += later.token_ids
        self.labels += later.labels
        self.scores.extend(later.scores)
        if later.reasoning is not None:
            self.reasoning = (self.reasoning or "") + later.reasoning
        self.content += later.content
        self.tool_calls += later.tool_calls
        self.reasoning_end_reason = self.reasoning_end_reason or later.reasoning_end_reason
        self.finish_reason = later.finish_reason

    def pack(self) -> None:
        self.scores, self.prompt_scores = PackedScores(self.scores), PackedScores(self.prompt_scores)


def join(deltas: Sequence[Delta]) -> Delta:
    first = deltas[0]
    whole = Delta(
        first.index, scores=PackedScores(), is_first=first.is_first, prompt_scores=first.prompt_scores
    )
    for delta in deltas:
        whole.extend(delta)
    whole.tool_calls = join_calls(whole.tool_calls)
    return whole


class Runs:
    """Keeps a reply's deltas in little memory, by joining each choice's runs of tokens with one label."""

    def __init__(self) -> None:
        self.deltas: list[Delta] = []
        self._last: dict[int, Delta] = {}

    def extend(self, deltas: Iterable[Delta]) -> None:
        for delta in deltas:
            last = self._last.get(delta.index)
            if last and last.labels[-1:] == delta.labels and not (last.tool_calls and delta.content):
                last.extend(delta)
            else:
                delta.pack()
                self.deltas.append(delta)
                self._last[delta.index] = delta


class ChoiceWriter:
    def __init__(self, index: int, job: Job, shown_bytes: list[bytes]) -> None:
        self.job = job
        self._index = index
        self._shown_bytes = shown_bytes
        self._decoder = _Utf8Decoder("ignore")
        # The line break before the answer's end marker belongs to the marker.
        self._marker_s_break = "" if job.answer_end_id is None or job.verbatim else "\n"
        self._stops = StopStrings(
            job.stop, include=job.params.include_stop_str_in_output, also_hold=self._marker_s_break
        )
        self._calls = ToolCallReader(job.calls)
        self._is_calling = False
        self._undecided = ""  # the start of a call, or of an answer that looks like one
        self._follows_marker = job.follows_marker
        self.tokens = self.reasoning_tokens = self.cached_tokens = 0
        self.finish_reason: str | None = None

    @property
    def finished(self) -> bool:
        return self.finish_reason is not None

    @property
    def stop_string(self) -> str | None:
        return self._stops.matched

    def write(self, output: TokenOutput) -> Delta:
        if output.finish == Finish.STUCK:
            raise RequestError(
                "The grammar reached a point from which no token can continue it. Check its rules."
            )
        if output.finish == Finish.TOO_SLOW:
            raise RequestError(
                f"The grammar took over {SLOWEST_TOKEN_SECONDS * 1000:g} ms on each of several tokens. "
                "Simplify it, so that a text can be read in fewer ways."
            )
        delta = Delta(self._index)
        if output.prompt:
            delta.is_first, delta.prompt_scores = True, output.prompt.scores
            self.cached_tokens = output.prompt.cached_tokens
        if self.job.params.max_tokens == 0:
            return self._finish(delta, Finish.LENGTH)
        self.tokens += 1
        delta.token_ids.append(output.token)
        delta.labels.append(Label.MARKER if self._is_marker_s_space(output) else output.label)
        if output.scores:
            delta.scores = [output.scores]
        if output.thinking_end:
            delta.reasoning_end_reason = output.thinking_end.name.lower()

        if output.label == Label.MARKER:
            self._decoder.reset()
            self._follows_marker = True
            if output.token == self.job.answer_end_id:
                delta.content = (self._stops.flush() + self._decided()).removesuffix(self._marker_s_break)
        elif output.label == Label.THINKING:
            self.reasoning_tokens += 1
            delta.reasoning = self._text(output)
        elif output.label == Label.TOOL_CALL:
            self._write_call(delta, self._decided() + self._text(output))
        elif output.label == Label.CALL_OR_ANSWER:
            self._undecided += self._text(output)
        elif output.finish != Finish.STOP or self.job.params.include_stop_str_in_output:
            self._follows_marker &= not self.job.verbatim
            may_stop = self.tokens > self.job.params.min_tokens
            delta.content = self._stops.feed(self._decided() + self._text(output), may_stop=may_stop)
        finish = Finish.STOP if self._stops.matched else output.finish
        return self._finish(delta, finish) if finish else delta

    def _is_marker_s_space(self, output: TokenOutput) -> bool:
        is_dropped = output.label == Label.ANSWER and self._follows_marker and not self.job.verbatim
        return is_dropped and self._shown_bytes[output.token].isspace()

    def _write_call(self, delta: Delta, text: str) -> None:
        if not self._is_calling:
            self._is_calling = True
            # The token that begins a spelled opener may end the answer too.
            said, opener, _ = text.partition(self.job.calls.opener)
            delta.content = self._stops.flush() + (said if opener and said.strip() else "")
        delta.tool_calls = self._calls.feed(text)

    def _text(self, output: TokenOutput) -> str:
        text = self._decoder.decode(
            self._shown_bytes[output.token] if output.call_text is None else output.call_text
        )
        if self._follows_marker:
            text = text.lstrip()
            self._follows_marker = not text
        return text

    def _decided(self) -> str:
        text, self._undecided = self._undecided, ""
        return text

    def _finish(self, delta: Delta, finish: Finish) -> Delta:
        delta.content += self._stops.flush() + self._decided()
        delta.finish_reason = self.finish_reason = (
            "length" if finish == Finish.LENGTH else "tool_calls" if self._calls.calls else "stop"
        )
        return delta
