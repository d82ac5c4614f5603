"""Turns one choice's labelled tokens into text. A whole reply is these same deltas, joined."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass, field

from fastdeploy_lite.errors import RequestError
from fastdeploy_lite.job import Job
from fastdeploy_lite.output.stop_strings import StopStrings
from fastdeploy_lite.output.tool_calls import ToolCall, ToolCallReader, join_calls
from fastdeploy_lite.request import SLOWEST_TOKEN_SECONDS, Finish, Label, PromptReport, Scores, TokenOutput

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


@dataclass(slots=True)
class Delta:
    """What some tokens add to a choice."""

    index: int
    token_ids: list[int] = field(default_factory=list)
    labels: list[Label] = field(default_factory=list)
    scores: list[Scores] = field(default_factory=list)
    reasoning: str | None = None  # None until a token has been thought
    content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    reasoning_end_reason: str | None = None
    finish_reason: str | None = None
    prompt: PromptReport | None = None  # in a choice's first delta


def join(deltas: Sequence[Delta]) -> Delta:
    thoughts = [delta.reasoning for delta in deltas if delta.reasoning is not None]
    return Delta(
        index=deltas[0].index,
        token_ids=[token for delta in deltas for token in delta.token_ids],
        labels=[label for delta in deltas for label in delta.labels],
        scores=[scores for delta in deltas for scores in delta.scores],
        reasoning="".join(thoughts) if thoughts else None,
        content="".join(delta.content for delta in deltas),
        tool_calls=join_calls(call for delta in deltas for call in delta.tool_calls),
        reasoning_end_reason=next(filter(None, (delta.reasoning_end_reason for delta in deltas)), None),
        finish_reason=deltas[-1].finish_reason,
        prompt=deltas[0].prompt,
    )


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
        self._calls = ToolCallReader()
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
        delta = Delta(self._index, prompt=output.prompt)
        if output.prompt:
            self.cached_tokens = output.prompt.cached_tokens
        if self.job.params.max_tokens == 0:
            return self._finish(delta, Finish.LENGTH)
        self.tokens += 1
        delta.token_ids.append(output.token)
        delta.labels.append(Label.MARKER if self._is_marker_s_space(output) else output.label)
        if output.scores:
            delta.scores.append(output.scores)
        if output.thinking_end:
            delta.reasoning_end_reason = output.thinking_end.name.lower()

        if output.label == Label.MARKER:
            self._decoder.reset()
            self._follows_marker = True
            if output.token == self.job.answer_end_id:
                delta.content = (self._stops.flush() + self._decided()).removesuffix(self._marker_s_break)
        elif output.label == Label.THINKING:
            self.reasoning_tokens += 1
            delta.reasoning = self._text(output.token)
        elif output.label == Label.TOOL_CALL:
            delta.content = self._stops.flush()
            delta.tool_calls = self._calls.feed(self._decided() + self._text(output.token))
        elif output.label == Label.CALL_OR_ANSWER:
            self._undecided += self._text(output.token)
        elif output.finish != Finish.STOP or self.job.params.include_stop_str_in_output:
            self._follows_marker &= not self.job.verbatim
            may_stop = self.tokens > self.job.params.min_tokens
            delta.content = self._stops.feed(self._decided() + self._text(output.token), may_stop=may_stop)
        finish = Finish.STOP if self._stops.matched else output.finish
        return self._finish(delta, finish) if finish else delta

    def _is_marker_s_space(self, output: TokenOutput) -> bool:
        is_dropped = output.label == Label.ANSWER and self._follows_marker and not self.job.verbatim
        return is_dropped and self._shown_bytes[output.token].isspace()

    def _text(self, token: int) -> str:
        text = self._decoder.decode(self._shown_bytes[token])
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
