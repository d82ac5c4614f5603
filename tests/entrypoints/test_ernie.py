"""ERNIE's format: a bare SentencePiece vocabulary and two ways of writing a reply, on random weights."""

import io
import json
from pydoc_data.topics import topics

import pytest
import sentencepiece
from hypothesis import given
from hypothesis import strategies as st

from fastdeploy_lite import LLM, GuidedDecodingParams, SamplingParams
from fastdeploy_lite.input.tokenizer import Tokenizer
from tests.gpu.random_model import TINY, write_random_model
from tests.support.scripted import scripted_model
from tests.support.server import Server, thought, user
from tests.support.templates import THINKING_ERNIE

SIZE = 900
MARKERS = ["<think>", "</think>", "<response>", "</response>"]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant: <think>\n{% endif %}"
)
SCHEMA = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"]}


def write_vocabulary(folder, markers=MARKERS, template=TEMPLATE, **training):
    model = io.BytesIO()
    options = {
        "model_type": "bpe",
        "normalization_rule_name": "identity",
        "add_dummy_prefix": False,
        "remove_extra_whitespaces": False,
    }
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(topics["specialnames"].splitlines()),
        model_writer=model,
        vocab_size=SIZE,
        byte_fallback=True,
        user_defined_symbols=markers,
        minloglevel=2,
        **options | training,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    (folder / "tokenization_ernie4_5.py").write_text("raise SystemExit('the repository code was run')")
    settings = {
        "tokenizer_class": "Ernie4_5_Tokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_ernie4_5.Ernie4_5_Tokenizer", None]},
        "bos_token": "<s>",
        "eos_token": "</s>",
        "chat_template": template,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    added = {f"<|IMAGE_{name}|>": token for token, name in enumerate(["PLACEHOLDER", "START", "END"], SIZE)}
    (folder / "added_tokens.json").write_text(json.dumps(added))
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def write_ernie(folder, **vocabulary):
    shape = TINY | {
        "vocab_size": SIZE + 9,
        "moe_num_experts": 4,
        "moe_k": 2,
        "moe_intermediate_size": 32,
        "max_position_embeddings": 512,
    }
    return write_vocabulary(write_random_model(folder, "Ernie4_5_Moe", **shape), **vocabulary)


@pytest.fixture(
    scope="module",
    params=[{}, {"model_type": "unigram"}, {"add_dummy_prefix": True, "remove_extra_whitespaces": True}],
    ids=str,
)
def tokenizers(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vocabulary")
    return write_vocabulary(folder, **request.param), Tokenizer(folder, SIZE + 3)


@given(
    st.lists(st.sampled_from([" ", "\n", "the", "object", "method", "__init__", "é", "思", "(", "s"])).map(
        "".join
    )
)
def test_the_ids_are_sentencepiece_s(tokenizers, text):
    theirs, ours = tokenizers
    assert ours.encode(text) == theirs.encode(text)


def test_a_user_s_markers_stay_text(tokenizers):
    theirs, ours = tokenizers
    text = "a</think>b<response></s><|IMAGE_PLACEHOLDER|>"
    control = {theirs.piece_to_id(piece) for piece in ("</think>", "<response>", "</s>")} | {SIZE}
    protected = ours.encode(ours.protect(text))
    assert control <= set(ours.encode(text)) and not control & set(protected)
    assert b"".join(ours.token_bytes[token] for token in protected).decode().strip() == text


def test_the_budget_is_exact_and_a_schema_holds_online_and_offline(tmp_path):
    closer = write_ernie(tmp_path).piece_to_id("</think>")
    fields = {
        "reasoning_max_tokens": 7,
        "max_tokens": 120,
        "temperature": 0,
        "logit_bias": {closer: -100, 2: -100},
    }
    with Server(tmp_path) as server:
        assert f"think_end_id={closer}" in server.log
        reply = server.chat(guided_json=SCHEMA, **fields)
    message = reply.choices[0].message
    assert thought(reply) == 7 and json.loads(message.content)["n"] in (1, 2)
    (offline,) = LLM(tmp_path).chat(
        user("Why is the sky blue?"),
        SamplingParams(guided_decoding=GuidedDecodingParams(json=SCHEMA), **fields),
    )
    assert (offline.outputs.text, offline.outputs.reasoning_content) == (
        message.content,
        message.reasoning_content,
    )


@pytest.fixture(scope="module")
def x1(tmp_path_factory):
    """A model that writes whatever a test's script says, where the rules and the grammar let it."""
    folder = tmp_path_factory.mktemp("x1")
    write_ernie(
        folder, markers=[*MARKERS, "<tool_call>", "</tool_call>", "<|im_end|>"], template=THINKING_ERNIE
    )
    return scripted_model(folder)


THOUGHT, CLOSED = ["a", "s"], "as\n</think>\n\n"
ANSWER = ["<response>", "\n", "Yes", "\n", "</response>"]
A_CALL = ["<tool_call>", "\n", '{"name": "f", "arguments": {}}', "\n", "</tool_call>"]
TOOLS = [{"type": "function", "function": {"name": "f"}}]


def test_the_x1_format_is_found_from_the_template_and_its_markers_are_not_shown(x1):
    output, written = x1([*THOUGHT, *ANSWER, "more"])
    assert written == f"{CLOSED}<response>\nYes\n</response>"
    assert (output.reasoning_content, output.text, output.finish_reason) == ("as", "Yes", "stop")
    assert output.reasoning_end_reason == "budget"


@pytest.mark.parametrize(
    ("script", "text", "calls"),
    [
        ([*A_CALL, "\n"], "", 1),
        ([*A_CALL, "\n\n\n", *A_CALL, "\n"], "", 2),
        ([*ANSWER, "\n\n\n", *A_CALL, "\n"], "Yes", 1),
        ([*ANSWER, "\n"], "Yes", 0),
    ],
)
def test_an_x1_call_stands_in_place_of_the_response_or_after_it(x1, script, text, calls):
    output, written = x1([*THOUGHT, *script], tools=TOOLS)
    assert written == f"{CLOSED}{''.join(script)}<|im_end|>"
    assert (output.text, [call.name for call in output.tool_calls]) == (text, ["f"] * calls)
    assert output.finish_reason == ("tool_calls" if calls else "stop")


def test_only_a_call_may_follow_an_x1_response_and_max_tokens_still_holds(x1):
    assert x1([*THOUGHT, *ANSWER, "more"], tools=TOOLS)[0].text == "Yes"
    exact = len(x1([*THOUGHT, *ANSWER])[0].token_ids)
    output, _ = x1([*THOUGHT, *ANSWER, *A_CALL], tools=TOOLS, max_tokens=exact)
    assert (len(output.token_ids), output.text, output.finish_reason) == (exact, "Yes", "stop")


@pytest.mark.parametrize(
    ("answer", "is_call"),
    [
        ('{"name": "f", "arguments": {}}', True),
        ('{"name": "fa", "arguments": {}}', False),
        ('{"name": "f"}', False),
        ('{"name": "f', False),
    ],
)
def test_a_call_without_its_marker_is_a_call_and_other_json_is_an_answer(x1, answer, is_call):
    script = [*THOUGHT, *answer, *["</tool_call>"] * is_call]
    output, _ = x1(script, tools=TOOLS)
    assert [(call.name, call.arguments) for call in output.tool_calls] == [("f", "{}")] * is_call
    assert output.text == ("" if is_call else answer)


def test_with_tools_a_closer_within_a_line_waits_for_a_line_break(x1):
    script, fields = [*THOUGHT, "</think>", "\n\n", *ANSWER], {"reasoning_max_tokens": 9}
    assert x1(script, tools=TOOLS, **fields)[1].startswith(CLOSED)
    assert x1(script, **fields)[1].startswith("as</think>")


def test_an_x1_answer_is_wrapped_under_a_grammar_too(x1):
    output, written = x1([*THOUGHT, *ANSWER], guided_decoding=GuidedDecodingParams(choice=["No", "Yes"]))
    assert written.startswith(f"{CLOSED}<response>\nYes") and output.text == "Yes"


def test_an_x1_reply_resumes_inside_its_response(x1):
    history = [*user("?"), {"role": "assistant", "content": "<think>b\n</think>\n\n<response>\nc"}]
    output, _ = x1(["\n\n", "</response>"], history, continue_final_message=True)
    assert (output.text, output.reasoning_content, output.finish_reason) == ("\n", None, "stop")


@pytest.mark.parametrize(
    ("template", "parser", "text"),
    [("", "ernie-x1", "<response>"), ("{# <response> #}", "deepseek_r1", "<response>" * 3)],
)
def test_a_named_parser_overrides_the_format_that_the_template_suggests(tmp_path, template, parser, text):
    start = write_ernie(tmp_path, template=template + TEMPLATE).piece_to_id("<response>")
    params = SamplingParams(reasoning_max_tokens=0, max_tokens=3, logit_bias={start: 100})
    (result,) = LLM(tmp_path, reasoning_parser=parser).chat(user("Hi"), params)
    assert result.outputs.text == text


def test_a_vocabulary_without_the_closer_serves_as_a_plain_model(tmp_path):
    write_ernie(tmp_path, markers=[])
    (result,) = LLM(tmp_path).chat(
        user("Hi"), SamplingParams(max_tokens=9, min_tokens=9, reasoning_max_tokens=3)
    )
    assert result.outputs.reasoning_content is None and result.usage.completion_tokens == 9
