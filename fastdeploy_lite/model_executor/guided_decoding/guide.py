"""Holds one reply's answer to its grammars. Thinking is free text, and never reaches them."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from fastdeploy_lite.model_executor.guided_decoding.backend import load_xgrammar
from fastdeploy_lite.model_executor.guided_decoding.bare_call import BareCall
from fastdeploy_lite.model_executor.guided_decoding.compiler import Grammar
from fastdeploy_lite.request import Finish, Label, Phase, Request, TokenOutput, Vocabulary
from fastdeploy_lite.sequence import Mask

# A mask usually takes under 0.1 ms, but some grammars take seconds. After a slow one, the next few are
# computed beside the step loop, and their request sits out the steps meanwhile.
SLOW_SECONDS = 0.025
MASKS_ASIDE = 16

_aside = ThreadPoolExecutor(2, "mask")


class Guide:
    """The answer follows `answer`, or is free. It turns into tool calls at a call's first token, and
    only calls may follow the marker that ends a free answer."""

    def __init__(self, request: Request, vocabulary: Vocabulary, answer: Grammar, calls: Grammar) -> None:
        self._vocabulary = vocabulary
        markers = vocabulary.markers
        self._opener = markers and markers.think_start_id
        self._answer_end = markers and markers.answer_end_id
        self._tokens_left = request.max_tokens
        self._calls_are_optional = False
        self._thinking = request.phase == Phase.THINKING
        self._calls = calls
        self._matcher = answer and load_xgrammar().GrammarMatcher(answer)
        self._bare_call = BareCall(calls) if calls and not answer else None
        self._label = Label.ANSWER
        self._mask = np.empty((1, -(-len(vocabulary.token_bytes) // 32)), np.uint32)
        self._pending: Future[None] | None = None
        self._masks_aside = 0
        self._mask_is_current = self._answering = False
        self._draft_masks: list[Mask] = []
        turns = (self._opener, markers.think_end_id, *markers.answer_opener[:1]) if markers else ()
        self._turning_points = {*turns, *vocabulary.eos_ids, *vocabulary.call_ids[:1]}
        if request.must_call:
            self._begin_calls()

    def prepare_mask(self) -> bool:
        """Whether the request may join a step. A slow mask starts only here, between steps: a matcher is
        not thread-safe, and nothing else uses it while its request sits out."""
        if self._masks_aside and not (self._pending or self._thinking):
            self._pending = _aside.submit(self._fill_mask)
        return self._pending is None or self._pending.done()

    @property
    def takes_drafts(self) -> bool:
        """Drafts stay within one phase, and away from slow masks."""
        undecided = self._bare_call or self._calls_are_optional or (self._matcher and self._calls)
        return self._thinking or (self._answering and not (undecided or self._masks_aside or self._pending))

    def mask(self) -> Mask:
        if self._thinking or not self._matcher:
            return None
        if self._pending:
            self._pending.result()
        elif not self._mask_is_current:
            self._fill_mask()
        if self._calls:
            self._allow(self._vocabulary.call_ids[:1])
        elif self._calls_are_optional:
            self._allow(self._vocabulary.eos_ids)
        return self._mask

    def fixed_token(self) -> int | None:
        """The next token of text that the grammar leaves no choice about."""
        if self._thinking or not (self._matcher and self.takes_drafts):
            return None
        return next(iter(self._matcher.find_jump_forward_tokens()), None)

    def try_draft(self, token: int) -> bool:
        """Moves past a draft token until `end_drafts`, if it may come next."""
        if token in self._turning_points:
            return False
        if (mask := self.mask()) is not None:
            if not (mask[0, token // 32] >> token % 32 & 1 and self._matcher.accept_token(token)):
                return False
            mask, self._mask_is_current = mask.copy(), False
        self._draft_masks.append(mask)
        return True

    def end_drafts(self) -> list[Mask]:
        """Returns the mask before each draft token and after the last, and moves back to before them."""
        masks, self._draft_masks = [*self._draft_masks, self.mask()], []
        if len(masks) > 1 and masks[0] is not None:
            self._matcher.rollback(len(masks) - 1)
        self._mask_is_current = False
        return masks

    def follow(self, output: TokenOutput) -> None:
        """Labels a tool call's tokens, and ends the reply when the grammar is finished."""
        self._pending, self._answering = None, output.label == Label.ANSWER
        self._tokens_left -= 1
        ends_text = output.token in self._vocabulary.eos_ids
        if output.label != Label.ANSWER and output.finish != Finish.STOP:
            self._thinking = (self._thinking or output.token == self._opener) and not output.thinking_end
            return
        if self._calls and output.token == self._vocabulary.call_ids[0]:
            self._begin_calls()
        if self._bare_call and output.label == Label.ANSWER and not output.finish:
            self._watch_for_bare_call(self._bare_call, output)
            return
        if not self._matcher:
            ends_answer = output.token == self._answer_end and output.finish == Finish.STOP
            if ends_answer and self._calls and self._tokens_left:
                self._begin_calls()
                output.finish, self._calls_are_optional = Finish.UNFINISHED, True
            return
        output.label = Label.MARKER if ends_text else self._label
        if ends_text and self._calls_are_optional:
            output.finish = Finish.COMPLETE
            return
        if self._vocabulary.token_bytes[output.token].strip():
            self._calls, self._calls_are_optional = None, False  # a constrained answer or a call has begun
        if not self._matcher.accept_token(output.token):
            output.finish = Finish.STUCK
        elif ends_text or (output.finish == Finish.LENGTH and self._is_finished()):
            output.finish = Finish.COMPLETE

    def _begin_calls(self, begun: Any = None) -> None:
        self._matcher, self._calls = begun or load_xgrammar().GrammarMatcher(self._calls), None
        self._label, self._bare_call = Label.TOOL_CALL, None

    def _watch_for_bare_call(self, watch: BareCall, output: TokenOutput) -> None:
        label = watch.label(self._vocabulary.token_bytes[output.token])
        output.label = label or Label.ANSWER
        if label == Label.TOOL_CALL:
            self._begin_calls(watch.matcher)
        elif label == Label.ANSWER:
            self._bare_call = None

    def _allow(self, tokens: tuple[int, ...]) -> None:
        for token in tokens:
            self._mask[0, token // 32] |= 1 << token % 32

    def _fill_mask(self) -> None:
        started = time.thread_time()
        self._matcher.fill_next_token_bitmask(self._mask.view(np.int32))
        self._mask_is_current = True
        slow = time.thread_time() - started > SLOW_SECONDS
        self._masks_aside = MASKS_ASIDE if slow else max(self._masks_aside - 1, 0)

    def _is_finished(self) -> bool:
        """Whether only end-of-text could follow."""
        self._fill_mask()
        allowed = np.unpackbits(
            self._mask.view(np.uint8), count=len(self._vocabulary.token_bytes), bitorder="little"
        )
        return tuple(np.flatnonzero(allowed)) == self._vocabulary.eos_ids
