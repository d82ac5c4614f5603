"""Settles where a prompt leaves the model, and how its reply may think."""

import itertools
from dataclasses import dataclass, replace

from msgspec import structs

from fastdeploy_lite.config import Config
from fastdeploy_lite.input.conversation import Conversation
from fastdeploy_lite.input.served_model import ServedModel
from fastdeploy_lite.reasoning.budget import speaks_of_thinking, thinking_budget, thinking_switch
from fastdeploy_lite.reasoning.markers import Start, start_after
from fastdeploy_lite.reasoning.rules import RuleMaker
from fastdeploy_lite.request import Phase, ThinkingEnd, ThinkingRules
from fastdeploy_lite.sampling_params import SamplingParams

ANSWERING = Start(Phase.ANSWERING)


@dataclass(frozen=True, slots=True)
class ThinkingPlan:
    prompt: list[int]
    start: Start = ANSWERING
    budget: int = 0
    rules: ThinkingRules = ThinkingRules()  # noqa: RUF009
    end: ThinkingEnd = ThinkingEnd.NOT_HERE  # why the prompt was given a closer, if it was


def reply_room(prompt: list[int], params: SamplingParams, max_model_len: int) -> int:
    """A prompt's scores come with its first token, so one is generated even when none is shown."""
    left = max_model_len - len(prompt)
    return left if params.max_tokens is None else min(max(params.max_tokens, 1), left)


class ThinkingPlanner:
    """A `switch` is whether a request turns thinking on or off. None: it does neither."""

    def __init__(self, model: ServedModel, config: Config, max_model_len: int) -> None:
        self._template = model.template
        self._tokenizer = model.tokenizer
        self._markers = model.vocabulary.markers
        self._config = config
        self._max_model_len = max_model_len
        self._rule_maker = RuleMaker(config, self._encode_as_text, model.vocabulary)
        self._empty_block = self._tokenizer.encode(self._template.empty_block)

    def switch(self, params: SamplingParams, enable_thinking: bool | None) -> bool | None:
        return thinking_switch(params, enable_thinking, self._config) if self._markers else None

    def template_switch(self, params: SamplingParams, conversation: Conversation) -> bool | None:
        """Some templates, such as the smallest Qwen3.5's, leave thinking off unless they are told."""
        switch = self.switch(params, conversation.wants_thinking())
        return True if switch is None and self._markers and speaks_of_thinking(params) else switch

    def chat(
        self,
        conversation: Conversation,
        prompt: list[int],
        start: Start,
        params: SamplingParams,
        *,
        may_call: bool,
    ) -> ThinkingPlan:
        switch = self.switch(params, conversation.wants_thinking())
        if self._markers and switch is None:
            resumes = conversation.continue_final_message and start.phase == Phase.THINKING
            switch = resumes or self._template.insists_on_thinking(conversation) or None
        plan = self._plan(prompt, start, params, switch, may_call=may_call)
        if not plan.budget and (closer := self._closing(prompt, start.phase)):
            # In the prompt, the markers cost the answer none of its tokens.
            closed = prompt + closer
            if len(closed) < self._max_model_len:
                return ThinkingPlan(closed, Start(Phase.ANSWERING, True), end=ThinkingEnd.BUDGET)
        return plan

    def completion(
        self, prompt: list[int], params: SamplingParams, enable_thinking: bool | None
    ) -> ThinkingPlan:
        switch = self.switch(params, enable_thinking)
        start = start_after(
            self._last_turn(prompt), self._template.format, unmarked=Phase.UNDECIDED, closed=Phase.UNDECIDED
        )
        if start.phase == Phase.THINKING and switch is None:  # the caller wrote the opener
            switch = True
        if start.phase == Phase.UNDECIDED and switch is False and not self._begins_a_reply(prompt):
            start = ANSWERING
        plan = self._plan(prompt, start, params, switch, may_call=False)
        if start.phase == Phase.UNDECIDED and params.reasoning_min_tokens is None:
            # The server's minimum must not force a block into a raw prompt's continuation.
            return replace(plan, rules=structs.replace(plan.rules, min_tokens=0))
        return plan

    def _plan(
        self, prompt: list[int], start: Start, params: SamplingParams, switch: bool | None, *, may_call: bool
    ) -> ThinkingPlan:
        if not self._markers:
            return ThinkingPlan(prompt)
        max_tokens = reply_room(prompt, params, self._max_model_len)
        markers = self._markers.still_to_write(start.phase)
        budget, rules = 0, ThinkingRules()
        if switch is not False:
            answer_first = not (switch or speaks_of_thinking(params))
            budget = thinking_budget(params, max_tokens, markers, self._config, answer_first=answer_first)
            rules = self._rule_maker.rules(params, budget, max_tokens, may_call=may_call)
        if start.phase == Phase.UNDECIDED and not budget and max_tokens <= markers:
            start = ANSWERING  # even an empty block would leave no token for the answer
        return ThinkingPlan(prompt, start, budget, rules)

    def _closing(self, prompt: list[int], phase: Phase) -> list[int]:
        """What ends the block that is open, or stands for the one that the model expects to open."""
        if not self._markers or phase == Phase.ANSWERING:
            return []
        if phase == Phase.THINKING:
            return list(self._markers.closer)
        return self._empty_block if self._begins_a_reply(prompt) else []

    def _begins_a_reply(self, prompt: list[int]) -> bool:
        header = self._template.reply_header
        return self._tokenizer.decode(prompt[-len(header) - 1 :]).endswith(header)

    def _last_turn(self, prompt: list[int]) -> str:
        """The text after the last special token that is not a thinking marker."""
        if not self._markers:
            return ""
        boundaries = self._tokenizer.special_ids - {self._markers.think_start_id, self._markers.think_end_id}
        turn = list(itertools.takewhile(lambda token: token not in boundaries, reversed(prompt)))
        return self._tokenizer.decode(turn[::-1])

    def _encode_as_text(self, text: str) -> list[int]:
        return self._tokenizer.encode(self._tokenizer.protect(text))
