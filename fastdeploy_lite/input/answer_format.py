"""Tells the model what shape its answer is held to. A grammar alone gives the right shape, wrongly filled."""

import json
from itertools import product
from typing import Any

from fastdeploy_lite.input.conversation import Conversation
from fastdeploy_lite.sampling_params import GuidedDecodingParams

# What differs between the ways in which people and libraries print one schema.
LAYOUT = b" \t\r\n\"'\\"


def format_instructions(conversation: Conversation, shape: GuidedDecodingParams) -> str:
    """Empty if there is nothing to tell that the messages do not."""
    if conversation.tool_mode == "required":  # the reply is a call
        return ""
    value: Any
    if isinstance(shape.json_schema, dict) and shape.json_schema:
        value, order = shape.json_schema, "Write your answer as JSON that follows this JSON schema:"
    elif shape.choice:
        value, order = shape.choice, "Your answer must be exactly one of these, without the quotes:"
    else:
        return ""
    if conversation.tools and conversation.tool_mode == "auto":
        order = f"Call a function first if you need one. When you answer: {order}"
    said = _bare("".join(each.content for each in conversation.messages if each.role != "assistant"))
    spellings = (
        json.dumps(value, sort_keys=sort, ensure_ascii=escape)
        for sort, escape in product((False, True), repeat=2)
    )
    is_known = any(_bare(text) in said for text in spellings)
    lines = [] if is_known else [order, json.dumps(value, ensure_ascii=False)]
    if _bare(shape.description) not in said:
        lines.append(f"What the answer is for: {shape.description}")
    return "\n".join(lines)


def _bare(text: str) -> bytes:
    return text.encode().translate(None, LAYOUT).lower()
