"""Renders a conversation with the model's template, in transformers' Jinja sandbox."""

import inspect
import logging
import os.path
import re
from contextlib import suppress
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

from fastdeploy_lite.errors import RequestError, StartupError, startup_step
from fastdeploy_lite.input.conversation import Conversation, Message
from fastdeploy_lite.input.efforts import EFFORT, Efforts
from fastdeploy_lite.input.messages import (
    Json,
    joined,
    text_part,
    with_instructions,
    with_results_beside_calls,
)
from fastdeploy_lite.input.template_repair import TemplateRepair, generation_prompt
from fastdeploy_lite.input.tokenizer import Tokenizer
from fastdeploy_lite.reasoning.markers import Start, start_after
from fastdeploy_lite.reply_formats import format_of, with_parsers
from fastdeploy_lite.request import Phase

logger = logging.getLogger(__name__)

# A model that thinks about a result as if it were a new request calls the same tools for ever. One that
# does not think is worse for being told.
AFTER_RESULTS = "Answer in plain words if you now can. If not, write the next {}."


class ChatTemplate:
    def __init__(
        self,
        tokenizer: Tokenizer,
        override: str | None,
        *,
        reads_images: bool,
        reasoning_parser: str | None = None,
        call_parser: str | None = None,
    ) -> None:
        self._reads_images = reads_images
        self._tokenizer = tokenizer
        self._source = override
        self._apply = tokenizer.pretrained.apply_chat_template
        self._reserved = {*inspect.signature(self._apply).parameters, "messages", "self"} - {"documents"}
        if override is not None and "{{" not in override and "{%" not in override:
            with startup_step("Cannot read --chat-template"):
                self._source = Path(override).expanduser().read_text(encoding="utf-8-sig")
            if not self._source.strip():
                raise StartupError(f"The file {override}, which --chat-template names, is empty.")
        found = format_of(self.source, lambda text: tokenizer.token_id(text) is not None)
        self.format = with_parsers(found, reasoning_parser, call_parser)
        if found.signs and found.calls != self.format.calls:
            logger.warning(
                "The chat template writes calls as %s, not as %s", found.call_parsers[0], call_parser
            )
        self._thinking = thinking = self.format.thinking
        # The block that a template opens, or opens and closes, at the very end of a prompt.
        self._own_block = re.compile(
            rf"{re.escape(thinking.opener)}\s*(?:{re.escape(thinking.closer)}\s*)?\Z"
        )
        self._repair = TemplateRepair(self._render, self.format.calls)
        self._efforts = Efforts(self._render) if EFFORT in self.source else None
        header, opener, rest = generation_prompt(self._render, enable_thinking=False).partition(
            thinking.opener
        )
        self.reply_header = header  # what begins an assistant's turn
        self.empty_block = (
            opener + rest if thinking.closer in rest else ""
        )  # what follows it with thinking off
        if override is None:
            return
        try:
            self.render(Conversation(messages=[Message(role="user", content="Hello")]), None)
        except RequestError as error:
            raise StartupError(" ".join(str(error).split())) from error

    @property
    def source(self) -> str:
        return self._source or str(self._tokenizer.pretrained.chat_template or "")

    def after_an_answer(self) -> str:
        """What the template writes between an assistant's text and the next question."""
        turns = [{"role": role, "content": "sample_text"} for role in ("user", "assistant", "user")]
        with suppress(RequestError, IndexError):
            return self._render(turns).split("sample_text")[2]
        return ""

    def render(
        self,
        conversation: Conversation,
        enable_thinking: bool | None,
        instructions: str = "",
        *,
        effort: str | None = None,
        has_budget: bool = True,
    ) -> tuple[str, Start]:
        """`instructions` join the system message, as text."""
        messages, variables = self._inputs(conversation, enable_thinking, instructions)
        if self._efforts:
            variables |= self._efforts.variables(variables.get(EFFORT), effort)
        if conversation.continue_final_message:
            return self._continue(messages, variables)
        follows_result = conversation.tools and messages[-1]["role"] == "tool"
        messages = self._repair.adapt(messages, variables.get("tools", []))
        text, start = self._begin(messages, variables, conversation.add_generation_prompt)
        may_think = has_budget and self.empty_block and start.phase != Phase.ANSWERING
        if follows_result and may_think and self._repair.shows_results_as_questions:
            messages[-1] = joined([messages[-1], {"content": AFTER_RESULTS.format(self.format.calls.opener)}])
            return self._begin(messages, variables, conversation.add_generation_prompt)
        return text, start

    def insists_on_thinking(self, conversation: Conversation) -> bool:
        """Whether a message turns thinking on, as /think does in SmolLM3's system message."""
        if not self.empty_block or not any("think" in each.content for each in conversation.messages):
            return False
        return self.render(conversation, False)[1].phase != Phase.ANSWERING

    def _inputs(
        self, conversation: Conversation, enable_thinking: bool | None, instructions: str
    ) -> tuple[list[Json], Json]:
        if reserved := self._reserved.intersection(conversation.chat_template_kwargs):
            raise RequestError(f"chat_template_kwargs may not set {min(reserved)}.", "chat_template_kwargs")
        protect = self._tokenizer.protect
        variables = protect(conversation.chat_template_kwargs)
        if enable_thinking is not None:
            variables["enable_thinking"] = enable_thinking
            variables.setdefault(self._thinking.switch, enable_thinking)
        if conversation.tools:
            variables["tools"] = protect(conversation.tools)
        messages = with_results_beside_calls([self._for_template(turn) for turn in conversation.messages])
        if instructions:
            messages = with_instructions(messages, self._tokenizer.protect_switches(protect(instructions)))
        return messages, variables

    def _begin(self, messages: list[Json], variables: Json, add_generation_prompt: bool) -> tuple[str, Start]:
        text = self._render(messages, **variables, add_generation_prompt=add_generation_prompt)
        return text, self._start(self._render(messages, **variables), text, Phase.UNDECIDED)

    def _continue(self, messages: list[Json], variables: Json) -> tuple[str, Start]:
        final, tools = messages[-1], variables.get("tools", [])
        if final["role"] != "assistant":
            raise RequestError("continue_final_message needs a final assistant message.", "messages")
        if not final["content"] and final.get("reasoning_content"):
            final["content"] = f"{self._thinking.opener}\n{final.pop('reasoning_content')}"
        begun = final["content"].lstrip()
        if begun.startswith(self._thinking.opener) and messages[:-1]:
            # Templates take a past block apart, or put an empty one before it.
            asked = self._render(
                self._repair.adapt(messages[:-1], tools), **variables, add_generation_prompt=True
            )
            return self._own_block.sub("", asked) + begun, self._start("", begun, Phase.ANSWERING)
        messages = self._repair.adapt(messages, tools)
        earlier = self._render(messages[:-1], **variables) if messages[:-1] else ""
        text = self._render(messages, **variables, continue_final_message=True)
        return text, self._start(earlier, text, Phase.ANSWERING if begun else Phase.UNDECIDED)

    def _start(self, earlier: str, text: str, unmarked: Phase) -> Start:
        """By what the last turn adds. Earlier ones mention markers too, as SmolLM3's system prompt does."""
        shared = len(earlier if text.startswith(earlier) else os.path.commonprefix([earlier, text]))  # noqa: RUF071
        if own := self._own_block.search(text):  # ERNIE's template opens one whether it is asked to or not
            shared = min(shared, own.start())
        return start_after(text[shared:], self.format, unmarked=unmarked, closed=Phase.ANSWERING)

    @cached_property
    def _image_type(self) -> str:
        """Most templates know transformers' name for an image part, but some only OpenAI's."""
        return (
            "image_url"
            if "image_url" in self.source and not re.search("['\"]image['\"]", self.source)
            else "image"
        )

    def _for_template(self, message: Message) -> dict[str, Any]:
        fields = message.model_dump(exclude_none=True)
        if message.images:
            cuts = [0, *(place for place, _ in message.images), None]
            texts = [
                [text_part(message.content[start:end])] if message.content[start:end] else []
                for start, end in pairwise(cuts)
            ]
            fields["content"] = [part for text in texts for part in ({"type": self._image_type}, *text)][1:]
        if message.role == "developer":
            fields["role"] = "system"
        if calls := fields.pop("tool_calls", None):  # some templates take an empty list for a call
            fields["tool_calls"] = self._tokenizer.protect(calls)
        if "reasoning" in fields:
            fields.setdefault("reasoning_content", fields.pop("reasoning"))
        return self._tokenizer.protect(fields) if message.role in ("user", "tool") else fields

    def _render(self, messages: list[dict[str, Any]], **options: Any) -> str:
        if not self.source:
            raise RequestError("This model has no chat template. Use completions, or set --chat-template.")
        if self._reads_images:  # such templates expect a list of parts in every message
            messages = [
                turn | {"content": [text_part(turn["content"])]} if isinstance(turn["content"], str) else turn
                for turn in messages
            ]
        try:
            return str(self._apply(messages, chat_template=self._source, tokenize=False, **options))
        except Exception as error:  # a template is a program, and may raise anything
            raise RequestError(f"The chat template failed: {error}", "messages") from error
