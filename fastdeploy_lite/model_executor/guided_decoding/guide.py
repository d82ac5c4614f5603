"""Holds one reply's answer to its grammars. Thinking is free text, and never reaches them."""

from fastdeploy_lite.model_executor.guided_decoding.bare_call import BareCall
from fastdeploy_lite.model_executor.guided_decoding.cursor import Cursor, Objection
from fastdeploy_lite.model_executor.guided_decoding.grammar import Grammar
from fastdeploy_lite.model_executor.guided_decoding.readers.position import Position
from fastdeploy_lite.model_executor.guided_decoding.token_masks import TokenMasks
from fastdeploy_lite.request import Finish, Label, Phase, Request, TokenOutput
from fastdeploy_lite.step import Mask


class Guide:
    """The answer follows `answer`, or is free. It turns into tool calls at a call's first token, and
    only calls may follow the marker that ends a free answer."""

    def __init__(
        self, request: Request, masks: TokenMasks, answer: Grammar | None, calls: Grammar | None
    ) -> None:
        self._masks = masks
        self._vocabulary = vocabulary = masks.vocabulary
        markers = vocabulary.markers
        self._opener = markers and markers.think_start_id
        self._answer_end = markers and markers.answer_end_id
        self._tokens_left = request.max_tokens
        self._thinking = request.phase == Phase.THINKING
        self._answering = False
        self._calls = calls  # until they have begun, or can no longer
        self._cursor = Cursor(answer, masks) if answer else None
        if self._cursor and calls:
            self._cursor.exits = vocabulary.call_ids[:1]
        self._bare_call = BareCall(calls) if calls and not answer else None
        self._label = Label.ANSWER
        turns = (self._opener, markers.think_end_id, *markers.answer_opener[:1]) if markers else ()
        self._turning_points = {*turns, *vocabulary.eos_ids, *vocabulary.call_ids[:1]}
        if calls and request.must_call:
            self._begin_calls(calls)

    @property
    def _binding(self) -> Cursor | None:
        return None if self._thinking else self._cursor

    @property
    def is_ready(self) -> bool:
        return not (cursor := self._binding) or cursor.grammar.has_time

    @property
    def takes_drafts(self) -> bool:
        """Drafts stay within one phase, and away from slow grammars."""
        cursor = self._cursor
        is_steady = not self._bare_call and (not cursor or (cursor.takes_drafts and not cursor.exits))
        return self._thinking or (self._answering and is_steady)

    @property
    def mask(self) -> Mask:
        return cursor.mask if (cursor := self._binding) else None

    def fixed_token(self) -> int | None:
        """The next token of text that the grammar leaves no choice about."""
        return cursor.certain_token() if (cursor := self._binding) and self.takes_drafts else None

    def try_draft(self, token: int) -> bool:
        """Moves past a draft token for this step, if it may come next."""
        return token not in self._turning_points and (
            not (cursor := self._binding) or cursor.try_draft(token)
        )

    def judge(self, tokens: list[int]) -> Objection | None:
        return cursor.judge(tokens) if (cursor := self._binding) else None

    def charge(self, seconds: float) -> None:
        if self._cursor:
            self._cursor.grammar.charge(seconds)

    def follow(self, output: TokenOutput) -> None:
        """Labels a tool call's tokens, and ends the reply when the grammar is finished."""
        self._answering = output.label == Label.ANSWER
        self._tokens_left -= 1
        if not self._answering and output.finish != Finish.STOP:
            self._thinking = (self._thinking or output.token == self._opener) and not output.thinking_end
            if self._cursor:
                self._cursor.skip_marker()
        elif self._calls and output.token == self._vocabulary.call_ids[0]:
            self._begin_calls(self._calls, self._calls.start().after(self._masks.texts[output.token]))
            output.label = Label.TOOL_CALL
        elif self._cursor:
            self._follow_grammar(self._cursor, output)
        elif self._calls:
            self._follow_free_answer(self._calls, output)

    def _follow_grammar(self, cursor: Cursor, output: TokenOutput) -> None:
        ends_text = output.token in self._vocabulary.eos_ids
        output.label = Label.MARKER if ends_text else self._label
        if ends_text and output.token in cursor.exits:
            output.finish = Finish.COMPLETE
            return
        if cursor.exits and self._masks.texts[output.token].strip():
            self._calls, cursor.exits = None, ()  # a constrained answer or a call has begun
        if cursor.is_too_slow:
            output.finish = Finish.TOO_SLOW
        elif not cursor.advance(output.token):
            output.finish = Finish.STUCK
        elif ends_text or (output.finish == Finish.LENGTH and cursor.is_finished()):
            output.finish = Finish.COMPLETE

    def _follow_free_answer(self, calls: Grammar, output: TokenOutput) -> None:
        if self._bare_call and not output.finish:
            label = self._bare_call.label(self._vocabulary.token_bytes[output.token])
            output.label = label or Label.ANSWER
            if label == Label.TOOL_CALL:
                self._begin_calls(calls, self._bare_call.position)
            elif label == Label.ANSWER:
                self._bare_call = None
        elif output.token == self._answer_end and output.finish == Finish.STOP and self._tokens_left:
            self._begin_calls(calls).exits = self._vocabulary.eos_ids
            output.finish = Finish.UNFINISHED

    def _begin_calls(self, calls: Grammar, begun: Position | None = None) -> Cursor:
        self._cursor = Cursor(calls, self._masks, begun)
        self._calls, self._bare_call, self._label = None, None, Label.TOOL_CALL
        return self._cursor
