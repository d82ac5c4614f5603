"""Settles what, besides its budget, prolongs or ends a request's thinking."""

from collections.abc import Callable

from fastdeploy_lite.config import Config
from fastdeploy_lite.errors import RequestError, startup_step
from fastdeploy_lite.request import MAX_PHRASE_TOKENS, UNLIMITED, ThinkingRules, Vocabulary
from fastdeploy_lite.sampling_params import SamplingParams

# Cut off without one, a model goes on thinking in its answer. docs/thinking.md has the measurement.
BUILT_IN_WRAP_UP = "\n\nTime is up, so I will give the final answer now.\n"


class RuleMaker:
    def __init__(self, config: Config, encode: Callable[[str], list[int]], vocabulary: Vocabulary) -> None:
        """`encode` must make no control token of any text."""
        self._config = config
        self._encode = encode
        self._token_bytes = vocabulary.token_bytes
        self._call_opener = vocabulary.call_opener_id if vocabulary.calls.end_thinking else None
        with startup_step("Invalid option"):
            self._default_wait = self._wait(config.reasoning_wait)
            given = config.reasoning_wrap_up
            self._default_wrap_up = self._phrase(
                BUILT_IN_WRAP_UP if given is None else given, "reasoning_wrap_up"
            )
            # Told to give its final answer, a model skips the tool that it was about to call.
            self._wrap_up_with_tools = () if given is None else self._default_wrap_up

    def rules(self, params: SamplingParams, budget: int, max_tokens: int, *, may_call: bool) -> ThinkingRules:
        config, wrap_up_text = self._config, params.reasoning_wrap_up
        least, seconds = params.reasoning_min_tokens, params.reasoning_max_seconds
        wrap_up = self._wrap_up_with_tools if may_call else self._default_wrap_up
        if wrap_up_text is not None:
            wrap_up = self._phrase(wrap_up_text, "reasoning_wrap_up")
        return ThinkingRules(
            min_tokens=min(config.reasoning_min_tokens if least is None else least, max_tokens),
            wait=self._wait(params.reasoning_wait) if params.reasoning_wait else self._default_wait,
            wrap_up=wrap_up if 2 * len(wrap_up) <= (max_tokens if budget == UNLIMITED else budget) else (),
            max_seconds=config.reasoning_max_seconds if seconds is None else seconds,
            loop_guard=config.reasoning_loop_guard and budget != UNLIMITED,
            # With tools, SmolLM3 closes within a line, and then calls again where it should answer.
            closes_on_new_line=may_call,
            call_opener=self._call_opener if may_call else None,
        )

    def _wait(self, text: str) -> tuple[int, ...]:
        tokens = self._phrase(text, "reasoning_wait")
        # Its first token always brings the rest, and a model writes whitespace all the time.
        if not tokens or (tokens[1:] and text[0].isspace() and not self._token_bytes[tokens[0]].strip()):
            raise RequestError(
                "reasoning_wait must begin with a word, not with whitespace.", "reasoning_wait"
            )
        return tokens

    def _phrase(self, text: str, param: str) -> tuple[int, ...]:
        tokens = tuple(self._encode(text)) if text else ()
        if len(tokens) > MAX_PHRASE_TOKENS:
            raise RequestError(
                f"{param} has {len(tokens):,} tokens, but the limit is {MAX_PHRASE_TOKENS}. Shorten it.",
                param,
            )
        return tokens
