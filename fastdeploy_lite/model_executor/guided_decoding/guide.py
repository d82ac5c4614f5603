"""Holds one reply's answer to its grammars. Thinking is free text, and never reaches them."""

from fastdeploy_lite.model_executor.guided_decoding.call_start import CallStart
from fastdeploy_lite.model_executor.guided_decoding.cursor import Cursor, Objection
from fastdeploy_lite.model_executor.guided_decoding.grammar import Grammar
from fastdeploy_lite.model_executor.guided_decoding.readers.either import AnswerOrCall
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
        self._call_opener = vocabulary.call_opener_id
        self._cursor: Cursor | None = None
        self._call_start: CallStart | None = None  # while text can begin the calls
        self._label = Label.ANSWER
        turns = (self._opener, markers.think_end_id, *markers.answer_opener[:1]) if markers else ()
        self._turning_points = {*turns, *vocabulary.eos_ids, self._call_opener}
        if calls and request.must_call:
            self._begin_calls(calls)
        elif calls and answer:
            self._offer_both(answer, calls)
        elif calls:
            self._call_start = CallStart(calls, vocabulary, only_at_start=False)
        elif answer:
            self._cursor = Cursor(answer, masks)

    def _offer_both(self, answer: Grammar, calls: Grammar) -> None:
        opener, form, start = self._call_opener, self._vocabulary.calls, None
        if opener is None or not form.needs_opener:
            # An opener that is a token is an exit. Spelled out, it would begin a call that nothing notices.
            call = calls.start() if opener is None else calls.start().after(form.opener.encode())
            start = call and AnswerOrCall(answer.start(), call)
            self._call_start = CallStart(calls, self._vocabulary, only_at_start=True)
        self._cursor = Cursor(answer, self._masks, start)
        self._cursor.exits = () if opener is None else (opener,)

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
        is_steady = not cursor or (cursor.takes_drafts and not (cursor.exits or self._call_start))
        return self._thinking or (self._answering and is_steady)

    @property
    def mask(self) -> Mask:
        return cursor.mask if (cursor := self._binding) else None

    def fixed_token(self) -> int | None:
        """The next token of text that the grammar leaves no choice about."""
        return cursor.certain_token() if (cursor := self._binding) and self.takes_drafts else None

    def try_draft(self, token: int) -> bool:
        """Moves past a draft token for this step, if it may come next."""
        if token in self._turning_points:
            return False
        if cursor := self._binding:
            return cursor.try_draft(token)
        watch = None if self._thinking else self._call_start
        return not (watch and watch.could_begin_with(self._masks.texts[token]))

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
        elif output.token == self._call_opener and (calls := self._calls or self._required_while_thinking):
            self._begin_calls(calls, calls.start().after(self._masks.texts[output.token]))
            self._thinking, output.label = False, Label.TOOL_CALL
        elif self._calls and self._call_start and self._masks.texts[output.token] and not output.finish:
            self._watch_for_calls(self._calls, self._call_start, output)
        elif self._cursor:
            self._follow_grammar(self._cursor, output)
        elif (
            self._calls
            and self._tokens_left
            and (output.token, output.finish) == (self._answer_end, Finish.STOP)
        ):
            self._begin_calls(self._calls).exits = self._vocabulary.eos_ids
            output.finish = Finish.UNFINISHED

    @property
    def _required_while_thinking(self) -> Grammar | None:
        """An opener that ends the thinking has not been judged, so the calls begin again from it."""
        is_required = self._thinking and self._label == Label.TOOL_CALL
        return self._cursor.grammar if self._cursor and is_required else None

    def _follow_grammar(self, cursor: Cursor, output: TokenOutput) -> None:
        ends_text = output.token in self._vocabulary.eos_ids
        output.label = Label.MARKER if ends_text else self._label
        if ends_text and output.token in cursor.exits:
            output.finish = Finish.COMPLETE
            return
        if cursor.exits and self._masks.texts[output.token].strip():
            cursor.exits = ()  # a constrained answer or a call has begun
            self._calls = self._calls if self._call_start else None
        if cursor.is_too_slow:
            output.finish = Finish.TOO_SLOW
        elif not cursor.advance(output.token):
            output.finish = Finish.STUCK
        elif ends_text or (output.finish == Finish.LENGTH and cursor.is_finished()):
            output.finish = Finish.COMPLETE
        if output.label == Label.TOOL_CALL:
            self._give_text(output, cursor.as_json)

    def _watch_for_calls(self, calls: Grammar, watch: CallStart, output: TokenOutput) -> None:
        label = watch.label(self._masks.texts[output.token])
        if label == Label.TOOL_CALL:
            self._begin_calls(calls, watch.position)
            self._give_text(output, watch.position.as_json() if watch.position else None)
        elif watch.is_over:
            self._call_start = None
            self._calls = None if self._cursor else calls
        if self._cursor and label != Label.TOOL_CALL:
            self._follow_grammar(self._cursor, output)
        output.label = label
        if label == Label.CALL_OR_ANSWER:
            self._give_text(output, None)

    def _begin_calls(self, calls: Grammar, begun: Position | None = None) -> Cursor:
        self._cursor = Cursor(calls, self._masks, begun)
        self._calls, self._call_start, self._label = None, None, Label.TOOL_CALL
        return self._cursor

    def _give_text(self, output: TokenOutput, as_json: bytes | None) -> None:
        is_hidden = not self._vocabulary.token_bytes[output.token]
        output.call_text = self._masks.texts[output.token] if as_json is None and is_hidden else as_json
