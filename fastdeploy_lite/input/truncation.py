"""Shortens a prompt that is too long, for a request that asks for that."""

from bisect import bisect_left
from collections.abc import Callable

from fastdeploy_lite.input.conversation import Conversation
from fastdeploy_lite.sampling_params import SamplingParams

KEPT_ROLES = ("system", "developer")
REPLY_SHARE = 4  # a reply without max_tokens is left one part in this many of the context


def longest_prompt(params: SamplingParams, max_model_len: int) -> int:
    """That leaves the reply some room."""
    return max_model_len - max(min(params.max_tokens or max_model_len, max_model_len // REPLY_SHARE), 1)


def truncated(prompt: list[int], params: SamplingParams, max_model_len: int) -> list[int]:
    if (size := params.truncate_prompt_tokens) is None:
        return prompt
    size = longest_prompt(params, max_model_len) if size == -1 else min(size, max_model_len - 1)
    return prompt[:size] if params.truncation_side == "right" else prompt[-size:]


def without_oldest_turns(conversation: Conversation, fits: Callable[[Conversation], bool]) -> Conversation:
    """As few go as need to. The system messages, the last question and the last step after it always stay,
    and no result is parted from its call."""
    messages = conversation.messages
    asked = max(
        (index for index, each in enumerate(messages) if each.role == "user" and not each.is_attachment),
        default=0,
    )
    cuts = [
        index
        for index, each in enumerate(messages)
        if not index or (each.role == ("user" if index <= asked else "assistant") and not each.is_attachment)
    ]

    def cut_at(first: int) -> Conversation:
        kept = [
            each
            for index, each in enumerate(messages)
            if index >= first or index == asked or each.role in KEPT_ROLES
        ]
        return conversation.model_copy(update={"messages": kept})

    if fits(conversation):
        return conversation
    return cut_at(cuts[bisect_left(cuts, True, hi=len(cuts) - 1, key=lambda first: fits(cut_at(first)))])
