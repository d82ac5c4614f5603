"""Rewrites a conversation so that all of it gets through a template that drops or refuses some.

Each repair has sample conversations. It is used only if the template loses part of a sample without it and
none with it, so whatever a template can render itself reaches it untouched.
"""

import os.path
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

from fastdeploy_lite.errors import RequestError
from fastdeploy_lite.input.messages import Json, joined, opening_system_messages, with_instructions
from fastdeploy_lite.reply_formats import Calls, as_json, as_mapping, as_text

INSTRUCTIONS = "You can call these functions:\n<tools>\n{}\n</tools>\nTo call one, write:\n{}"
RESULT_START, RESULT_END = "<tool_response>", "</tool_response>"
THOUGHT_FIELDS = ("reasoning_content", "thoughts", "thinking", "reasoning")

Messages = list[Json]


class Setting(NamedTuple):
    tools: list[Json]
    calls: Calls  # how the model writes them


def _runs(messages: Messages) -> list[tuple[str, Messages]]:
    return [(role, list(run)) for role, run in groupby(messages, itemgetter("role"))]


def _text_before_its_calls(messages: Messages, _: Setting) -> Iterator[Json]:
    for message in messages:
        if message["content"] and "tool_calls" in message:
            yield {"role": "assistant", "content": message["content"]}
            message = message | {"content": ""}
        yield message


def _one_call_at_a_time(messages: Messages, _: Setting) -> Iterator[Json]:
    """Results are already in the order of their calls."""
    waiting: list[Json] = []
    for message in messages:
        while waiting and message["role"] != "tool":
            yield waiting.pop(0)
        if "tool_calls" in message:
            first, *others = message["tool_calls"]
            waiting = [{"role": "assistant", "content": "", "tool_calls": [call]} for call in others]
            message = message | {"tool_calls": [first]}
        yield message
        if waiting and message["role"] == "tool":
            yield waiting.pop(0)
    yield from waiting


def _results_as_text(messages: Messages, _: Setting, least: int = 1) -> Iterator[Json]:
    for role, run in _runs(messages):
        if role == "tool" and len(run) >= least:
            texts = (f"{RESULT_START}\n{result['content']}\n{RESULT_END}" for result in run)
            yield {"role": "user", "content": "\n".join(texts)}
        else:
            yield from run


def _several_results_as_text(messages: Messages, setting: Setting) -> Iterator[Json]:
    """Given each as a bare turn of the user's, a model mixes them up."""
    return _results_as_text(messages, setting, least=2)


def _calls_as_text(messages: Messages, setting: Setting) -> Iterator[Json]:
    form = setting.calls
    for message in messages:
        rest = message.copy()
        if functions := [call["function"] for call in rest.pop("tool_calls", ())]:
            text = form.text((each["name"], form.arguments_text(each["arguments"])) for each in functions)
            rest["content"] = "\n".join(filter(None, [message["content"], text]))
        yield rest


def _with_arguments(messages: Messages, convert: Callable[[Any], Any]) -> Iterator[Json]:
    for message in messages:
        calls = [
            call | {"function": call["function"] | {"arguments": convert(call["function"]["arguments"])}}
            for call in message.get("tool_calls", ())
        ]
        yield message | {"tool_calls": calls} if calls else message


def _arguments_as_mapping(messages: Messages, _: Setting) -> Iterator[Json]:
    return _with_arguments(messages, as_mapping)


def _arguments_as_text(messages: Messages, _: Setting) -> Iterator[Json]:
    return _with_arguments(messages, as_text)


def _tools_as_text(messages: Messages, setting: Setting) -> Iterator[Json]:
    tools, form = setting
    arguments = form.arguments_text({"an argument's name": "its value"}) if form.tags else "{its arguments}"
    listed = INSTRUCTIONS.format("\n".join(map(as_json, tools)), form.text([("its name", arguments)]))
    yield from with_instructions(messages, listed) if tools else messages


def _as_user(message: Json) -> Json:
    text = f"<system>\n{message['content']}\n</system>"
    return {"role": "user", "content": text} if message["role"] == "system" else message


def _one_opening_system_message(messages: Messages, _: Setting) -> Iterator[Json]:
    if opening := opening_system_messages(messages):
        yield joined(opening)
    yield from messages[len(opening) :]


def _later_system_as_user(messages: Messages, _: Setting) -> Iterator[Json]:
    """Moved to the top, it would lose its place in the story, and the conversation its cached prefix."""
    opening = opening_system_messages(messages)
    yield from (*opening, *map(_as_user, messages[len(opening) :]))


def _system_as_user(messages: Messages, _: Setting) -> Iterator[Json]:
    yield from map(_as_user, messages)


def _with_empty_question(messages: Messages) -> Messages:
    first = len(opening_system_messages(messages))
    return [*messages[:first], {"role": "user", "content": ""}, *messages[first:]]


def _user_first(messages: Messages, _: Setting) -> Iterator[Json]:
    first = next((message["role"] for message in messages if message["role"] != "system"), None)
    yield from messages if first == "user" else _with_empty_question(messages)


def _user_first_with_tools(messages: Messages, setting: Setting) -> Iterator[Json]:
    """Llama 3's template lists the tools in the first message, and takes that for the user's."""
    yield from _user_first(messages, setting) if setting.tools else messages


def _is_question(message: Json) -> bool:
    text = message["content"].strip() if isinstance(message["content"], str) else ""
    return message["role"] == "user" and not (text.startswith(RESULT_START) and text.endswith(RESULT_END))


def _some_question(messages: Messages, _: Setting) -> Iterator[Json]:
    yield from messages if any(map(_is_question, messages)) else _with_empty_question(messages)


def _roles_take_turns(messages: Messages, _: Setting) -> Iterator[Json]:
    for role, run in _runs(messages):
        yield from [joined(run)] if role in ("user", "assistant") else run


class Repair(NamedTuple):
    rewrite: Callable[[Messages, Setting], Iterator[Json]]
    # A letter for each message: system, user, assistant or result; c, a call; C, two calls; t, text and a
    # call; x, a call that was cut short. A sample that begins with + has tools.
    samples: str


# In the order of use. They are learned last first, since each one's output goes through those below it.
REPAIRS = (
    Repair(_user_first_with_tools, "+cru"),
    Repair(_one_call_at_a_time, "uCrr"),
    Repair(_text_before_its_calls, "utr"),
    Repair(_several_results_as_text, "uCrr"),
    Repair(_results_as_text, "ucr ucrau"),
    Repair(_calls_as_text, "uc"),
    Repair(_arguments_as_text, "uc"),
    Repair(_arguments_as_mapping, "uc ux"),
    Repair(_tools_as_text, "+u +su"),
    Repair(_later_system_as_user, "suasu sus"),
    Repair(_one_opening_system_message, "ssu"),
    Repair(_system_as_user, "su"),
    Repair(_some_question, "a"),
    Repair(_user_first, "au"),
    Repair(_roles_take_turns, "uu uaau"),
)
ROLES = {"s": "system", "u": "user", "r": "tool"}


def _sample(letters: str) -> tuple[Messages, list[Json], list[str]]:
    """Its messages and tools, and the texts that its prompt must have."""
    texts: list[str] = []

    def text() -> str:
        texts.append(f"sample_{len(texts)}_text")
        return texts[-1]

    tools = [
        {"type": "function", "function": {"name": text(), "description": "", "parameters": {}}}
        for _ in range(letters.count("+"))
    ]
    messages: Messages = []
    ids: list[str] = []
    for letter in letters.removeprefix("+"):
        message: Json = {"role": ROLES.get(letter, "assistant"), "content": "" if letter in "cCx" else text()}
        if letter in "cCtx":
            ids = [f"call_{number:024}" for number in range(1 + (letter == "C"))]
            message["tool_calls"] = [
                {"type": "function", "id": each, "function": {"name": text(), "arguments": {"a": text()}}}
                for each in ids
            ]
            if letter == "x":
                function = message["tool_calls"][0]["function"]
                function["arguments"] = as_json(function["arguments"])[:-2]
        elif letter == "r":
            message["tool_call_id"] = ids.pop(0)
        messages.append(message)
    return messages, tools, texts


def generation_prompt(render: Callable[..., str], **variables: Any) -> str:
    """What the template adds to begin the reply."""
    with suppress(RequestError):
        question = [{"role": "user", "content": "?"}]
        plain, whole = (render(question, add_generation_prompt=flag, **variables) for flag in (False, True))
        return whole[len(os.path.commonprefix([plain, whole])) :]  # noqa: RUF071
    return ""


class TemplateRepair:
    def __init__(self, render: Callable[..., str], calls: Calls) -> None:
        self._render = render
        self._calls = calls
        self._reply_start = generation_prompt(render)
        self._repairs: list[Repair] = []
        for repair in reversed(REPAIRS):
            with_it = [repair, *self._repairs]
            if not self._passes(repair, self._repairs) and self._passes(repair, with_it):
                self._repairs = with_it
        self._thought_field = next(filter(self._shows_thoughts, THOUGHT_FIELDS), THOUGHT_FIELDS[0])

    @property
    def shows_results_as_questions(self) -> bool:
        return any(repair.rewrite is _several_results_as_text for repair in self._repairs)

    def adapt(self, messages: Messages, tools: list[Json]) -> Messages:
        renamed = {THOUGHT_FIELDS[0]: self._thought_field}
        messages = [{renamed.get(name, name): value for name, value in each.items()} for each in messages]
        return _repaired(messages, Setting(tools, self._calls), self._repairs)

    def _passes(self, tested: Repair, repairs: list[Repair]) -> bool:
        mid_turn = ("assistant", "tool") if self._calls.answer_follows_results else ("assistant",)
        for letters in tested.samples.split():
            messages, tools, texts = _sample(letters)
            messages = _repaired(messages, Setting(tools, self._calls), repairs)
            prompt = self._prompt(messages, tools)
            is_asked = messages[-1]["role"] in mid_turn or prompt.endswith(self._reply_start)
            if not (is_asked and all(text in prompt for text in texts)):
                return False
            if [each["role"] for each in messages[-2:]] == ["tool"] * 2:
                as_users = [*messages[:-2], *(each | {"role": "user"} for each in messages[-2:])]
                if prompt == self._prompt(as_users, tools):
                    return False
        return True

    def _shows_thoughts(self, field: str) -> bool:
        question, answer = _sample("ua")[0]
        return "sample_thought" in self._prompt([question, answer | {field: "sample_thought"}], [])

    def _prompt(self, messages: Messages, tools: list[Json]) -> str:
        with suppress(RequestError):
            return self._render(messages, tools=tools or None, add_generation_prompt=True)
        return ""


def _repaired(messages: Messages, setting: Setting, repairs: list[Repair]) -> Messages:
    for repair in repairs:
        messages = list(repair.rewrite(messages, setting))
    return messages
