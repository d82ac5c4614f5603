"""Renders a conversation with the model's template, in transformers' Jinja sandbox."""

import inspect
import os.path
import re
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

from fastdeploy_lite.errors import RequestError, StartupError, startup_step
from fastdeploy_lite.input.conversation import Conversation, Message
from fastdeploy_lite.input.tokenizer import Tokenizer
from fastdeploy_lite.input.tool_messages import ToolMessages
from fastdeploy_lite.reasoning.markers import OPENER, Start, start_after
from fastdeploy_lite.request import Phase


def _text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, override: str | None, *, reads_images: bool) -> None:
        self._reads_images = reads_images
        self._tokenizer = tokenizer
        self._source = override
        self._apply = tokenizer.pretrained.apply_chat_template
        self._reserved = {*inspect.signature(self._apply).parameters, "messages", "self"} - {"documents"}
        if override is not None and "{{" not in override and "{%" not in override:
            with startup_step("Cannot read --chat-template"):
                self._source = Path(override).expanduser().read_text(encoding="utf-8-sig")
        self._tool_messages = ToolMessages(self._render)
        if override is None:
            return
        try:
            self.render(Conversation(messages=[Message(role="user", content="Hello")]), None)
        except RequestError as error:
            raise StartupError(" ".join(str(error).split())) from error

    @property
    def source(self) -> str:
        return self._source or str(self._tokenizer.pretrained.chat_template or "")

    def render(self, conversation: Conversation, enable_thinking: bool | None) -> tuple[str, Start]:
        if reserved := self._reserved.intersection(conversation.chat_template_kwargs):
            raise RequestError(f"chat_template_kwargs may not set {min(reserved)}.", "chat_template_kwargs")
        variables = self._tokenizer.protect(conversation.chat_template_kwargs)
        if enable_thinking is not None:
            variables["enable_thinking"] = enable_thinking
        tools = self._tokenizer.protect(conversation.tools)
        if tools:
            variables["tools"] = tools
        messages = self._tool_messages.adapt(
            [self._for_template(turn) for turn in conversation.messages], tools
        )

        unmarked = Phase.UNDECIDED
        if conversation.continue_final_message:
            final = messages[-1]
            if final["role"] != "assistant":
                raise RequestError("continue_final_message needs a final assistant message.", "messages")
            if not final["content"] and final.get("reasoning_content"):
                final["content"] = f"{OPENER}\n{final.pop('reasoning_content')}"
            if final["content"].strip():
                unmarked = Phase.ANSWERING
            text = self._render(messages, **variables, continue_final_message=True)
            earlier = self._render(messages[:-1], **variables) if messages[:-1] else ""
        else:
            earlier = self._render(messages, **variables)
            text = self._render(
                messages, **variables, add_generation_prompt=conversation.add_generation_prompt
            )
        # What the last turn adds. Earlier turns mention the markers too, as SmolLM3's system prompt does.
        shared = len(earlier) if text.startswith(earlier) else len(os.path.commonprefix([earlier, text]))  # noqa: RUF071
        return text, start_after(text[shared:], unmarked=unmarked, closed=Phase.ANSWERING)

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
                [_text_part(message.content[start:end])] if message.content[start:end] else []
                for start, end in pairwise(cuts)
            ]
            fields["content"] = [part for text in texts for part in ({"type": self._image_type}, *text)][1:]
        if message.role == "developer":
            fields["role"] = "system"
        if message.tool_calls:
            fields["tool_calls"] = self._tokenizer.protect(fields["tool_calls"])
        if "reasoning" in fields:
            fields.setdefault("reasoning_content", fields.pop("reasoning"))
        return self._tokenizer.protect(fields) if message.role in ("user", "tool") else fields

    def _render(self, messages: list[dict[str, Any]], **options: Any) -> str:
        if not self.source:
            raise RequestError("This model has no chat template. Use completions, or set --chat-template.")
        if self._reads_images:  # such templates expect a list of parts in every message
            messages = [
                turn | {"content": [_text_part(turn["content"])]}
                if isinstance(turn["content"], str)
                else turn
                for turn in messages
            ]
        try:
            return str(self._apply(messages, chat_template=self._source, tokenize=False, **options))
        except Exception as error:  # a template is a program, and may raise anything
            raise RequestError(f"The chat template failed: {error}", "messages") from error
