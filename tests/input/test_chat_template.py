import json
from itertools import product
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from hypothesis import given
from hypothesis import strategies as st

from fastdeploy_lite.input.chat_template import AFTER_RESULTS, ChatTemplate
from fastdeploy_lite.input.conversation import Conversation
from fastdeploy_lite.input.messages import NO_RESULT, with_results_beside_calls
from fastdeploy_lite.input.tokenizer import Tokenizer
from fastdeploy_lite.request import Phase
from tests.support import templates
from tests.support.calls import written
from tests.support.conversations import MIXED, TOOLS, call, lost_from, result, said
from tests.support.models import LARGE_MODEL, PLAIN_MODEL

PUBLISHED = {
    "SmolLM3": (LARGE_MODEL, "chat_template.jinja"),
    "SmolLM2": (PLAIN_MODEL, "tokenizer_config.json"),
    "SmolVLM": ("HuggingFaceTB/SmolVLM-256M-Instruct", "chat_template.json"),
}
OPENS = {"THINKING_ERNIE", "DEEPSEEK", "QWEN_3_8", "R1_DISTILL"}
NAMES = [*PUBLISHED, *OPENS, "LLAMA_3", "LLAMA_3_1", "QWEN_3", "STRICT"]


@pytest.fixture(scope="module")
def tokenizer(thinking_model):
    return Tokenizer(thinking_model, 49152)


@pytest.fixture(scope="module")
def named(tokenizer):
    def source(name):
        if name not in PUBLISHED:
            return getattr(templates, name)
        path = Path(hf_hub_download(*PUBLISHED[name]))
        return json.loads(path.read_bytes())["chat_template"] if path.suffix == ".json" else path.read_text()

    return {name: ChatTemplate(tokenizer, source(name), reads_images=name == "SmolVLM") for name in NAMES}


def render(template, messages, **fields):
    return template.render(Conversation(messages=messages, **fields), None)


@pytest.mark.parametrize("name", sorted(NAMES))
def test_every_text_of_a_mixed_conversation_reaches_the_prompt_in_order(named, name):
    prompt, start = render(named[name], MIXED, tools=TOOLS)
    assert lost_from(prompt) == []
    assert start.phase == (Phase.THINKING if name in OPENS else Phase.UNDECIDED)
    assert prompt[-10:] == render(named[name], [said("user", "Hi")])[0][-10:]
    assert ("North now" in prompt) == (name in ("THINKING_ERNIE", "QWEN_3"))


@pytest.mark.parametrize("name", sorted(NAMES))
@given(
    st.lists(
        st.sampled_from(["system", "developer", "user", "assistant", "tool", 1, 2]), min_size=1, max_size=8
    )
)
def test_no_order_of_roles_loses_a_text(named, name, kinds):
    messages, texts = [], []
    for index, kind in enumerate(kinds):
        texts.append(f"text{index}.")
        if isinstance(kind, str):
            messages.append(said(kind, texts[-1]))
        else:
            cities = [f"city{index}-{each}." for each in range(kind)]
            messages.append(said("assistant", texts[-1], tool_calls=[call("f", city) for city in cities]))
            texts += cities
    for tools in ([], TOOLS):
        prompt, _ = render(named[name], messages, tools=tools)
        assert [text for text in texts if text not in prompt] == []


@pytest.mark.parametrize("name", sorted(set(NAMES) - {"STRICT", "SmolVLM"}))
def test_an_ordinary_conversation_is_rendered_as_by_transformers(named, tokenizer, name):
    messages = [said(role, "Hi") for role in ("system", "user", "assistant", "user", "user")]
    assert render(named[name], messages)[0] == tokenizer.pretrained.apply_chat_template(
        messages, chat_template=named[name].source, tokenize=False, add_generation_prompt=True
    )


@pytest.mark.parametrize("name", sorted(NAMES))
@pytest.mark.parametrize(
    ("begun", "phase"),
    [
        ("<think>\nSo", Phase.THINKING),
        ("<think>\nSo\n</think>\n\nIt", Phase.ANSWERING),
        ("It", Phase.ANSWERING),
    ],
)
def test_a_continued_message_resumes_where_it_stops_with_one_block(named, name, begun, phase):
    messages = [said("system", "Be brief"), said("user", "Why?"), said("assistant", begun)]
    prompt, start = render(named[name], messages, continue_final_message=True)
    assert prompt.endswith(begun) and start.phase == phase and prompt.count("<think>") <= 1


def test_the_empty_block_is_the_template_s_own(named):
    assert {name: each.empty_block for name, each in named.items() if each.empty_block} == {
        "SmolLM3": "<think>\n\n</think>\n",
        "QWEN_3": "<think>\n\n</think>\n\n",
        "QWEN_3_8": "<think>\n\n</think>\n\n",
    }


def test_a_switch_in_a_system_message_counts_but_not_one_in_a_schema(named, tokenizer):
    template = named["SmolLM3"]
    insists = [
        template.insists_on_thinking(Conversation(messages=[said("system", text), said("user", "I think")]))
        for text in ("/think", "/no_think", "Be brief")
    ]
    assert insists == [True, False, False]
    schema = '{"description": "As in /no_think or </think>"}'
    prompt, start = template.render(Conversation(messages=[said("user", "Hi")]), None, schema)
    assert start.phase == Phase.UNDECIDED and schema in tokenizer.decode(tokenizer.encode(prompt))


def test_only_a_thinking_model_that_takes_results_for_questions_is_asked_to_go_on(named):
    conversation = Conversation(messages=MIXED, tools=TOOLS)
    go_on = AFTER_RESULTS.format("<tool_call>")
    asked = [
        (name, switch)
        for name, switch in product(NAMES, (None, False))
        if go_on in named[name].render(conversation, switch)[0]
    ]
    assert asked == [("SmolLM3", None)]
    assert go_on not in named["SmolLM3"].render(conversation, None, has_budget=False)[0]


def asking(*cities):
    return said("assistant", "", tool_calls=[call("f", city) for city in cities])


@pytest.mark.parametrize(
    ("name", "parser", "format_name"),
    [
        ("QWEN_3_8", None, "qwen3_xml"),
        ("LLAMA_3_1", None, "llama3_json"),
        ("R1_DISTILL", None, "deepseek_v3"),
        ("DEEPSEEK_V3_1", None, "deepseek_v31"),
        ("STRICT", None, "hermes"),
        ("STRICT", "qwen3_coder", "qwen3_xml"),
        ("R1_DISTILL", "hermes", "hermes"),
    ],
)
def test_a_past_call_is_shown_as_the_model_is_held_to_write_it(tokenizer, name, parser, format_name):
    template = ChatTemplate(tokenizer, getattr(templates, name), reads_images=False, call_parser=parser)
    prompt, _ = render(template, [said("user", "Hi"), asking("Oslo"), result("Oslo", "Sleet")], tools=TOOLS)
    assert template.format.call_parsers[0] == format_name
    assert prompt.index(written(format_name, ("f", {"city": "Oslo"}))) < prompt.index("Sleet")


@pytest.mark.parametrize("name", sorted(NAMES))
def test_a_call_that_was_cut_short_reaches_the_model_too(named, name):
    cut = said("assistant", "", tool_calls=[{"function": {"name": "f", "arguments": '{"city": "Osl'}}])
    assert "Osl" in render(named[name], [said("user", "Hi"), cut, said("tool", "Failed")])[0]


def test_a_template_with_another_switch_and_no_turn_after_results_is_followed(tokenizer):
    template = ChatTemplate(tokenizer, templates.DEEPSEEK_V3_1, reads_images=False)
    question = Conversation(messages=[said("user", "Hi")])
    phases = [template.render(question, switch)[1].phase for switch in (None, True, False)]
    assert phases == [Phase.ANSWERING, Phase.THINKING, Phase.ANSWERING]
    assert render(template, [said("user", "Hi"), asking("a"), result("a", "1")])[0].endswith("[tool]1")


@pytest.mark.parametrize(
    ("effort", "given", "shown"),
    [
        (None, None, "xhigh"),
        ("minimal", None, "low"),
        ("low", None, "low"),
        ("medium", None, "medium"),
        ("high", None, "xhigh"),
        ("max", None, "xhigh"),
        ("low", "high", "xhigh"),
        (None, "none", "low"),
    ],
)
def test_a_template_gets_the_nearest_effort_that_it_takes(named, effort, given, shown):
    kwargs = {"reasoning_effort": given} if given else {}
    conversation = Conversation(messages=[said("user", "Hi")], chat_template_kwargs=kwargs)
    assert named["QWEN_3_8"].render(conversation, None, effort=effort)[0].startswith(f"Effort: {shown}\n")


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ([asking("a", "b"), result("b", "2"), result("a", "1")], ["", "1", "2"]),
        ([asking("a", "b", "c"), result("b", "2")], ["", NO_RESULT, "2"]),
        ([asking("a"), said("user", "And?"), result("a", "1")], ["", "1", "And?"]),
        ([asking("a"), asking("b"), result("b", "2"), result("a", "1")], ["", "1", "", "2"]),
        ([asking("a"), result("a", "1"), asking("a"), result("a", "2")], ["", "1", "", "2"]),
        ([asking("a", "a"), result("a", "1"), result("a", "2")], ["", "1", "2"]),
        ([asking("a", "b"), result("a", "1"), result("b", "2"), result("a", "3")], ["", "1\n\n3", "2"]),
        ([asking("a", "b"), said("tool", "2"), result("a", "1"), result("x", "3")], ["", "1", "2", "3"]),
    ],
    ids=["swapped", "missing", "late", "two turns", "id reused", "id shared", "in parts", "unnamed"],
)
def test_each_result_takes_the_place_of_the_call_whose_id_it_has(messages, expected):
    assert [message["content"] for message in with_results_beside_calls(messages)] == expected
