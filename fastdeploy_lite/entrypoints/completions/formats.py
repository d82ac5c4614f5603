"""Replies in OpenAI's shapes. One class writes both a route's whole reply and its stream."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Container, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, ClassVar

from fastdeploy_lite.entrypoints.completions.protocol import GenerationRequest
from fastdeploy_lite.entrypoints.serving.encoding import KEEP_ALIVE, Json, event
from fastdeploy_lite.entrypoints.serving.error_shapes import error_body
from fastdeploy_lite.errors import RequestError
from fastdeploy_lite.input.tokenizer import Tokenizer
from fastdeploy_lite.output.choice import Delta
from fastdeploy_lite.output.reply import Reply
from fastdeploy_lite.output.tool_calls import ToolCall
from fastdeploy_lite.request import Label, Scores

ANSWER_LABELS = set(Label) - {Label.MARKER, Label.THINKING}


class ReplyFormat(ABC):
    ID_PREFIX: ClassVar[str]
    WHOLE_OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(
        self, request: GenerationRequest, reply: Reply, model_name: str, tokenizer: Tokenizer
    ) -> None:
        self.request = request
        self.reply = reply
        self._tokenizer = tokenizer
        self._head = {
            "id": self.ID_PREFIX + uuid.uuid4().hex,
            "created": int(time.time()),
            "model": model_name,
        }
        self.fields: Json = {}  # further ones for a whole reply
        self._streamed = [0] * len(reply.requests)
        reply.name = str(self._head["id"])
        self._chunk_head: Json = {**self._head, "object": self.CHUNK_OBJECT}
        if request.stream_options.include_usage:
            self._chunk_head["usage"] = None

    def whole(self, deltas: list[Delta]) -> Json:
        choices = [self._choice(delta, whole=True) for delta in self.reply.whole_choices(deltas)]
        return {
            **self._head,
            "object": self.WHOLE_OBJECT,
            "choices": choices,
            "usage": self._usage(),
            **self.fields,
        }

    def stream_delta(self, delta: Delta) -> bytes:
        chunk = {**self._chunk_head, "choices": [self._choice(delta, whole=False)]}
        if self.request.stream_options.continuous_usage_stats:  # the choice's own, as in vLLM
            self._streamed[delta.index] += len(delta.token_ids)
            chunk["usage"] = _counts(
                len(self.reply.job_of_choice[delta.index].prompt), self._streamed[delta.index]
            )
        return event(chunk)

    def stream_keep_alive(self) -> bytes:
        return KEEP_ALIVE

    def stream_failure(self, error: RequestError) -> bytes:
        return event(error_body(error))

    def stream_ending(self) -> bytes:
        done = b"data: [DONE]\n\n"
        if self.request.stream_options.include_usage:
            return event({**self._chunk_head, "choices": [], "usage": self._usage()}) + done
        return done

    @abstractmethod
    def _body(self, delta: Delta, extras: Json, *, whole: bool) -> Json:
        """The choice's text and log-probabilities, with `extras` beside the text."""

    def _choice(self, delta: Delta, *, whole: bool) -> Json:
        extras: Json = {}
        reasoning = delta.reasoning if self.request.include_reasoning else None
        if whole or reasoning is not None:
            extras["reasoning_content"] = extras["reasoning"] = reasoning
        if self.request.return_token_ids:
            extras["completion_token_ids"] = delta.token_ids
            if delta.is_first:
                extras["prompt_token_ids"] = self.reply.job_of_choice[delta.index].prompt
        choice = {"index": delta.index, **self._body(delta, extras, whole=whole)}
        choice["finish_reason"] = delta.finish_reason
        if whole or delta.reasoning_end_reason:
            choice["reasoning_end_reason"] = delta.reasoning_end_reason
        return choice

    def _usage(self) -> Json:
        usage = self.reply.usage()
        return {
            **_counts(usage.prompt_tokens, usage.completion_tokens),
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }

    def _token_text(self, token: int) -> str:
        if self.request.return_tokens_as_token_ids:
            return f"token_id:{token}"
        return self._tokenizer.token_bytes[token].decode(errors="backslashreplace")


def _counts(prompt: int, completion: int) -> Json:
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


def _tool_call(call: ToolCall, *, whole: bool) -> Json:
    function = {"arguments": call.arguments}
    named = call.name is not None
    body = (
        {"id": call.id, "type": "function", "function": {"name": call.name, **function}}
        if named
        else {"function": function}
    )
    return body if whole else {"index": call.index, **body}


class ChatFormat(ReplyFormat):
    ID_PREFIX, WHOLE_OBJECT, CHUNK_OBJECT = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def _body(self, delta: Delta, extras: Json, *, whole: bool) -> Json:
        if delta.is_first:
            extras["role"] = "assistant"
        if delta.is_first or delta.content:
            extras["content"] = delta.content or (None if whole and delta.tool_calls else "")
        if delta.tool_calls:
            extras["tool_calls"] = [_tool_call(call, whole=whole) for call in delta.tool_calls]
        return {
            "message" if whole else "delta": extras,
            "logprobs": self._logprobs(delta) if delta.scores else None,
        }

    def _logprobs(self, delta: Delta) -> Json:
        """Markers are in neither list."""

        def entries(labels: Container[Label]) -> Iterator[Json]:
            for token, label, scores in zip(delta.token_ids, delta.labels, delta.scores, strict=True):
                if label in labels:
                    yield self._logprob(token, scores)

        logprobs = {"content": entries(ANSWER_LABELS)}
        if self.request.include_reasoning and Label.THINKING in delta.labels:
            logprobs["reasoning_content"] = entries([Label.THINKING])
        return logprobs

    def _logprob(self, token: int, scores: Scores) -> Json:
        top = [self._entry(*pair) for pair in zip(scores.top_ids, scores.top_logprobs, strict=True)]
        return {**self._entry(token, scores.logprob), "top_logprobs": top}

    def _entry(self, token: int, logprob: float) -> Json:
        text = self._tokenizer.token_bytes[token]
        return {"token": self._token_text(token), "logprob": logprob, "bytes": list(text)}


class CompletionFormat(ReplyFormat):
    ID_PREFIX, WHOLE_OBJECT, CHUNK_OBJECT = "cmpl-", "text_completion", "text_completion"

    def __init__(self, *common: Any, echoes: Sequence[str]) -> None:
        """`echoes` has each prompt's text, or is empty."""
        super().__init__(*common)
        self._echoes = echoes
        self._offsets = [0] * len(self.reply.requests)

    def _body(self, delta: Delta, extras: Json, *, whole: bool) -> Json:
        job = self.reply.job_of_choice[delta.index]
        text, tokens = delta.content, delta.token_ids
        scores: list[Iterable[Scores | None]] = [delta.scores]
        if delta.is_first and self._echoes:
            text = self._echoes[delta.index // job.params.n] + text
            tokens, scores = job.prompt + tokens, [[None], delta.prompt_scores, delta.scores]
        logprobs = None if job.params.logprobs is None else self._logprobs(delta.index, tokens, scores)
        return {"text": text, **extras, "logprobs": logprobs}

    def _logprobs(self, index: int, tokens: list[int], scores: list[Iterable[Scores | None]]) -> Json:
        offsets = []
        for token in tokens:
            offsets.append(self._offsets[index])
            self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in self._tokenizer.token_bytes[token])
        return {
            "tokens": map(self._token_text, tokens),
            "token_logprobs": (each and each.logprob for each in chain(*scores)),
            "top_logprobs": (
                each and self._top(token, each) for token, each in zip(tokens, chain(*scores), strict=True)
            ),
            "text_offset": offsets,
        }

    def _top(self, token: int, scores: Scores) -> dict[str, float]:
        """As in OpenAI's API, the chosen token is listed even if it is not among the likeliest."""
        pairs = zip([*scores.top_ids, token], [*scores.top_logprobs, scores.logprob], strict=True)
        return {self._token_text(other): logprob for other, logprob in pairs}
