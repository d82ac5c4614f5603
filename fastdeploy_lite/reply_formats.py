"""How each family of models writes a reply. The markers, grammars, parsers and repairs all read this table.

A call's markers are texts: each may be one token of a vocabulary, or be spelled with several.
"""

import json
import re
from collections.abc import Callable, Iterable
from typing import Any

from msgspec import Struct
from msgspec.structs import replace


class Thinking(Struct, frozen=True):
    opener: str = "<think>"
    closer: str = "</think>"
    # Shows the closer's line breaks, for a template that writes no empty block of its own.
    empty_block: str = "<think>\n\n</think>\n\n"
    switch: str = "enable_thinking"  # the template's variable


class Tags(Struct, frozen=True):
    """Arguments that are written one by one, a string as it is and any other value as JSON."""

    before_key: str
    after_key: str  # the first of these ends a key
    after_value: str  # and the first of these a value
    between: str  # follows each argument
    end: str


class Calls(Struct, frozen=True, kw_only=True):
    """section_start [start padding before_name NAME after_name ARGUMENTS tail padding end]+ section_end"""

    section_start: str = ""
    start: str = ""
    padding: str = ""  # a model may leave it out
    before_name: tuple[str, ...] = ("",)  # the usual way first
    quotes_name: bool = False
    after_name: str
    tags: Tags | None = None  # None: the arguments are a JSON object
    tail: str = ""
    end: str = ""
    separator: str = "\n"  # between calls
    section_end: str = ""
    needs_opener: bool = True  # if not, the usual call has none
    end_thinking: bool = False  # the model begins real calls before it has closed its thinking
    answer_follows_results: bool = False  # in the same turn, so the template begins no new one

    @property
    def opener(self) -> str:
        return self.section_start or self.start

    @property
    def markers(self) -> set[str]:
        """What a vocabulary may have a control token for."""
        pieces = " ".join([self.section_start, self.start, *self.before_name, self.after_name])
        return set(re.findall(r"<[^<>\s]+>", f"{pieces} {self.end} {self.section_end}"))

    def head(self, name: str, before: str) -> str:
        return before + (as_json(name) if self.quotes_name else name) + self.after_name

    def arguments_text(self, arguments: Any) -> str:
        if not (tags := self.tags):
            return as_json(arguments)
        texts = (
            f"{tags.before_key}{key}{tags.after_key}{as_text(value)}"
            for key, value in as_mapping(arguments).items()
        )
        return "".join(text + tags.after_value + tags.between for text in texts) + tags.end

    def text(self, calls: Iterable[tuple[str, str]]) -> str:
        """As the model writes them. Takes each one's name and the text of its arguments."""
        bodies = (self.head(name, self.before_name[0]) + arguments + self.tail for name, arguments in calls)
        each = (self.padding.join([self.start, body, self.end]) for body in bodies)
        return self.section_start * self.needs_opener + self.separator.join(each) + self.section_end


class ReplyFormat(Struct, frozen=True, kw_only=True):
    call_parsers: tuple[str, ...]  # the names by which --tool-call-parser takes its calls; ours first
    reasoning_parsers: tuple[str, ...] = ()  # and --reasoning-parser its thinking and answer
    signs: tuple[str, ...] = ()  # texts that its templates have
    thinking: Thinking = Thinking()
    answer: tuple[str, ...] = ()  # the tokens before and after the answer, if it is wrapped
    calls: Calls


def _deepseek(words: str) -> str:
    return "<\uff5c{}\uff5c>".format(words.replace(" ", "\u2581"))


_IN_TOOL_CALL = Calls(
    start="<tool_call>",
    padding="\n",
    before_name=('{"name": ',),
    quotes_name=True,
    after_name=', "arguments": ',
    tail="}",
    end="</tool_call>",
)
_DEEPSEEK = Calls(
    section_start=_deepseek("tool calls begin"),
    start=_deepseek("tool call begin"),
    after_name=_deepseek("tool sep"),
    end=_deepseek("tool call end"),
    section_end=_deepseek("tool calls end"),
)

# The first whose signs a template has is the model's.
FORMATS = (
    ReplyFormat(
        call_parsers=("qwen3_xml", "qwen3_coder"),
        signs=("<tool_call>", "<function=", "<parameter="),
        calls=Calls(
            start="<tool_call>",
            padding="\n",
            before_name=("<function=",),
            after_name=">\n",
            tags=Tags("<parameter=", ">\n", "\n</parameter>", "\n", "</function>"),
            end="</tool_call>",
            end_thinking=True,
        ),
    ),
    ReplyFormat(
        call_parsers=("llama3_json", "llama3"),
        signs=("<|start_header_id|>ipython", '"parameters": '),
        calls=Calls(
            section_start="<|python_tag|>",
            needs_opener=False,
            before_name=('{"name": ', '{"type": "function", "name": '),
            quotes_name=True,
            after_name=', "parameters": ',
            tail="}",
            separator="; ",
        ),
    ),
    ReplyFormat(
        call_parsers=("deepseek_v3", "deepseekv3"),
        reasoning_parsers=("deepseek_r1",),
        signs=(_DEEPSEEK.section_start, "```json"),
        calls=replace(
            _DEEPSEEK,
            before_name=(f"function{_deepseek('tool sep')}",),
            after_name="\n```json\n",
            tail="\n```",
        ),
    ),
    ReplyFormat(
        call_parsers=("deepseek_v31", "deepseekv31"),
        reasoning_parsers=("deepseek_v3",),
        signs=(_DEEPSEEK.section_start,),
        thinking=Thinking(empty_block="<think></think>", switch="thinking"),
        calls=replace(_DEEPSEEK, separator="", answer_follows_results=True),
    ),
    ReplyFormat(
        call_parsers=("ernie-x1", "ernie_x1"),
        reasoning_parsers=("ernie-x1", "ernie_x1"),
        signs=("<response>",),
        answer=("<response>", "</response>"),
        calls=_IN_TOOL_CALL,
    ),
    ReplyFormat(
        call_parsers=("hermes", "smollm3", "qwen", "qwen25", "qwen3", "ernie45", "ernie-45-vl-thinking"),
        reasoning_parsers=("qwen3", "ernie-45-vl", "ernie-45-vl-thinking"),
        calls=_IN_TOOL_CALL,
    ),
)
USUAL = FORMATS[-1]
BY_CALL_PARSER = {name: row for row in FORMATS for name in row.call_parsers}
# None leaves it to the template: vLLM has one name for both of ERNIE's formats.
BY_REASONING_PARSER = {name: row for row in FORMATS for name in row.reasoning_parsers} | {"ernie45": None}


def format_of(template: str, is_token: Callable[[str], bool]) -> ReplyFormat:
    return next(
        row
        for row in FORMATS
        if all(sign in template for sign in row.signs) and all(map(is_token, row.answer))
    )


def with_parsers(found: ReplyFormat, reasoning_parser: str | None, call_parser: str | None) -> ReplyFormat:
    if named := BY_REASONING_PARSER.get(reasoning_parser or ""):
        thinking = replace(named.thinking, switch=found.thinking.switch)
        found = replace(found, thinking=thinking, answer=named.answer)
    if named := BY_CALL_PARSER.get(call_parser or ""):
        found = replace(found, call_parsers=named.call_parsers, calls=named.calls)
    return found


def as_mapping(arguments: Any) -> dict[str, Any]:
    """A past call's arguments are not one if the call was cut short."""
    return arguments if isinstance(arguments, dict) else {"arguments": arguments}


def as_text(value: Any) -> str:
    """A string as it is, and any other value as JSON."""
    return value if isinstance(value, str) else as_json(value)


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
