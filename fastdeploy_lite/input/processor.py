"""Turns a conversation or a prompt into engine requests. Every check on a request happens here or earlier."""

import itertools
import secrets
from collections.abc import Sequence
from functools import lru_cache
from hashlib import sha256

from msgspec.structs import replace

from fastdeploy_lite.config import Config
from fastdeploy_lite.errors import RequestError, TooLongError
from fastdeploy_lite.input.answer_format import format_instructions
from fastdeploy_lite.input.conversation import Conversation
from fastdeploy_lite.input.served_model import MODEL_DEFAULTS, ServedModel
from fastdeploy_lite.input.thinking_plan import ThinkingPlan, ThinkingPlanner, reply_room
from fastdeploy_lite.input.tools import ToolUse, tool_use
from fastdeploy_lite.input.truncation import longest_prompt, truncated, without_oldest_turns
from fastdeploy_lite.job import Job
from fastdeploy_lite.reasoning.markers import Start
from fastdeploy_lite.request import (
    MAX_BAD_WORD_TOKENS,
    Constraint,
    ConstraintKind,
    Request,
    Sampling,
    Tile,
)
from fastdeploy_lite.sampling_params import SamplingParams

PASSED_THROUGH = {"presence_penalty", "frequency_penalty", "logit_bias", "stop_token_ids", "ignore_eos"}
MOST_TRUNCATED = 2**20
VERBATIM_KINDS = (ConstraintKind.REGEX, ConstraintKind.CHOICE, ConstraintKind.GRAMMAR)


def _answer_format(params: SamplingParams) -> Constraint | None:
    return params.guided_decoding.constraint() if params.guided_decoding else None


class InputProcessor:
    def __init__(self, model: ServedModel, config: Config, max_model_len: int) -> None:
        self._model = model
        self._tokenizer = model.tokenizer
        self._markers = model.vocabulary.markers
        self._config = config
        self.max_model_len = max_model_len
        self._request_ids = itertools.count()
        self._planner = ThinkingPlanner(model, config, max_model_len)
        # A call's prompts all have the same, and share one copy.
        self._bad_words = lru_cache(maxsize=4)(self._encode_bad_words)

    def chat(self, conversation: Conversation, params: SamplingParams) -> Job:
        answer_format = _answer_format(params)
        instructions = self._instructions(conversation, params)
        conversation = self._shortened(conversation, params, instructions)
        try:
            prompt, tiles, start = self._render(conversation, params, instructions)
            self._check_prompt(prompt)
        except TooLongError as error:
            if instructions:
                note = "It includes the answer's schema, which schema_in_prompt: false leaves out."
                raise TooLongError(error.size, self.max_model_len, note) from None
            raise
        tools = tool_use(conversation, self._model)
        plan = self._planner.chat(conversation, prompt, start, params, may_call=bool(tools.calls))
        if plan.end and tools.calls and any(each.role == "tool" for each in conversation.messages):
            prompt, tiles, start = self._render(conversation, params, instructions, has_budget=False)
            plan = self._planner.chat(conversation, prompt, start, params, may_call=True)
        return self._job(plan, params, answer_format, tools, tiles)

    def completions(
        self,
        prompts: Sequence[str | list[int]],
        params: SamplingParams,
        *,
        enable_thinking: bool | None = None,
        add_special_tokens: bool = True,
    ) -> list[Job]:
        answer_format = _answer_format(params)  # it may be large, so the prompts share one
        jobs = []
        for given in prompts:
            prompt = self._encode(given, params, add_special_tokens) if isinstance(given, str) else given
            prompt = truncated(prompt, params, self.max_model_len)
            self._check_prompt(prompt)
            plan = self._planner.completion(prompt, params, enable_thinking)
            jobs.append(self._job(plan, params, answer_format, ToolUse(), []))
        return jobs

    def chat_token_ids(self, conversation: Conversation, params: SamplingParams) -> list[int]:
        instructions = self._instructions(conversation, params)
        return self._render(self._shortened(conversation, params, instructions), params, instructions)[0]

    @property
    def can_reason(self) -> bool:
        return self._markers is not None

    @property
    def reads_images(self) -> bool:
        return self._model.tiler is not None

    def _render(
        self,
        conversation: Conversation,
        params: SamplingParams,
        instructions: str,
        *,
        has_budget: bool = True,
    ) -> tuple[list[int], list[Tile], Start]:
        urls, tiler = (
            [url for message in conversation.messages for _, url in message.images],
            self._model.tiler,
        )
        if urls and not tiler:
            raise RequestError("A message has an image, but this model reads only text.", "messages")
        switch = self._planner.template_switch(params, conversation)
        text, start = self._model.template.render(
            conversation, switch, instructions, effort=params.reasoning_effort, has_budget=has_budget
        )
        text, pixels = tiler.expand(text, urls) if urls and tiler else (text, [])
        whole = self._encode(text, params)
        prompt = truncated(whole, params, self.max_model_len)
        if len(prompt) < len(whole) and (urls or params.truncation_side == "right"):
            message = "That could cut an image or the start of the reply. Send truncation: 'auto' instead."
            raise RequestError(f"truncate_prompt_tokens: {message}", "truncate_prompt_tokens")
        return prompt, tiler.locate(prompt, pixels) if urls and tiler else [], start

    def _shortened(
        self, conversation: Conversation, params: SamplingParams, instructions: str
    ) -> Conversation:
        def fits(shorter: Conversation) -> bool:
            try:
                return len(self._render(shorter, params, instructions)[0]) <= longest_prompt(
                    params, self.max_model_len
                )
            except TooLongError:
                return False

        return without_oldest_turns(conversation, fits) if conversation.truncation == "auto" else conversation

    def _instructions(self, conversation: Conversation, params: SamplingParams) -> str:
        asked, shape = conversation.schema_in_prompt, params.guided_decoding
        is_shown = self._config.schema_in_prompt if asked is None else asked
        return format_instructions(conversation, shape) if shape and is_shown else ""

    def _encode(self, text: str, params: SamplingParams, add_special_tokens: bool = False) -> list[int]:
        most = max(self.max_model_len, MOST_TRUNCATED if params.truncate_prompt_tokens else 0)
        if self._tokenizer.is_plainly_over(text, most):
            raise TooLongError(f"over {most}", self.max_model_len)
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def _check_prompt(self, prompt: list[int]) -> None:
        if not prompt:
            raise RequestError("The prompt is empty. Send at least one token.", "prompt")
        if len(prompt) >= self.max_model_len:
            raise TooLongError(str(len(prompt)), self.max_model_len)
        self._tokenizer.check_ids(prompt, "prompt")

    def _job(
        self,
        plan: ThinkingPlan,
        params: SamplingParams,
        answer_format: Constraint | None,
        tools: ToolUse,
        tiles: list[Tile],
    ) -> Job:
        if params.max_tokens == 0 and params.prompt_logprobs is None:
            raise RequestError(
                "max_tokens must be at least 1, unless the prompt is to be scored.", "max_tokens"
            )
        if params.max_tokens is not None and params.min_tokens > params.max_tokens:
            raise RequestError("min_tokens is more than max_tokens. Lower it.", "min_tokens")
        max_tokens = reply_room(plan.prompt, params, self.max_model_len)
        answer_tokens = params.response_max_tokens or self._config.response_max_tokens
        sampling = self._sampling(params, max_tokens, tools.banned)
        salt = sha256(params.cache_salt.encode()).digest() if params.cache_salt else bytes(32)
        # The image encoder has a cache too.
        tiles = [replace(tile, digest=sha256(salt + tile.digest).digest()) for tile in tiles]
        requests = [
            Request(
                id=next(self._request_ids),
                prompt=plan.prompt,
                max_tokens=max_tokens,
                sampling=sampling,
                choice=choice,
                phase=plan.start.phase,
                thinking_budget=plan.budget,
                thinking_rules=plan.rules,
                thinking_end=plan.end,
                max_answer_tokens=answer_tokens and min(answer_tokens, max_tokens),
                logprobs=params.logprobs,
                prompt_logprobs=params.prompt_logprobs,
                answer_format=answer_format,
                tool_calls=tools.calls,
                must_call=tools.required,
                tiles=tiles,
                priority=params.priority,
                salt=salt,
            )
            for choice in range(params.n)
        ]
        stop = [text for text in params.stop or self._config.default_stop if text and not answer_format]
        verbatim = answer_format is not None and answer_format.kind in VERBATIM_KINDS
        return Job(
            requests,
            params,
            stop,
            plan.start.follows_marker,
            self._markers.answer_end_id if self._markers else None,
            verbatim,
            self._model.vocabulary.calls,
        )

    def _sampling(self, params: SamplingParams, max_tokens: int, banned: tuple[int, ...]) -> Sampling:
        self._tokenizer.check_ids(list(params.logit_bias), "logit_bias")
        self._tokenizer.check_ids(params.stop_token_ids, "stop_token_ids")
        self._tokenizer.check_ids(params.bad_words_token_ids, "bad_words_token_ids")
        given = {name: getattr(params, name) for name in MODEL_DEFAULTS | PASSED_THROUGH}
        fields = self._model.sampling_defaults | {
            name: value for name, value in given.items() if value is not None
        }
        if not 0 < fields.get("top_k", 0) < len(self._tokenizer.token_bytes):
            fields["top_k"] = 0
        return Sampling(
            seed=secrets.randbits(64) if params.seed is None else params.seed % 2**64,
            bad_words=self._bad_words(tuple(params.bad_words), (*banned, *params.bad_words_token_ids)),
            min_tokens=min(params.min_tokens, max_tokens),
            **fields,
        )

    def _encode_bad_words(self, words: tuple[str, ...], banned: tuple[int, ...]) -> list[list[int]]:
        """A word has other tokens after a space than at the start of a line."""
        forms = {
            form for word in words if word.strip() for form in (word, word.lstrip(), f" {word.lstrip()}")
        }
        each_form = filter(None, map(self._tokenizer.encode, sorted(forms)))
        encoded, size = [], 0
        for ids in itertools.chain(each_form, ([token] for token in banned)):
            encoded.append(ids)
            if (size := size + len(ids) + 1) > MAX_BAD_WORD_TOKENS:
                raise RequestError(
                    f"bad_words comes to over {MAX_BAD_WORD_TOKENS:,} tokens. Send fewer.", "bad_words"
                )
        return encoded
