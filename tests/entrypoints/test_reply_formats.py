"""Each format of calls through the whole engine: by a scripted model, and Qwen3.5's through the server."""

import json

import anthropic
import jsonschema
import pytest
from tokenizers import Tokenizer, decoders, pre_tokenizers, trainers
from tokenizers.models import BPE

from fastdeploy_lite import LLM, GuidedDecodingParams, SamplingParams
from tests.gpu.random_model import TINY, write_random_model
from tests.support import templates
from tests.support.calls import written
from tests.support.conversations import call, said
from tests.support.models import CALL, NEVER_CLOSE
from tests.support.scripted import scripted_model
from tests.support.server import Server, joined, thought, user
from tests.support.templates import with_deepseek_markers

PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"enum": ["Oslo", "Lima"]},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "note": {"type": ["string", "null"], "maxLength": 12},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": PARAMETERS}}]
OSLO, LIMA = ("f", {"city": "Oslo", "days": 2, "note": 'a "b"\n'}), ("f", {"city": "Lima", "days": 9})
DEEPSEEK_MARKERS = with_deepseek_markers("[[tool calls begin]],[[tool call begin]],[[tool sep]]").split(",")
# Its template, and the markers that are special tokens. Any others are spelled with several tokens.
MODELS = {
    "qwen3_xml": (templates.QWEN_3_8, ["<tool_call>", "</tool_call>"]),
    "llama3_json": (templates.LLAMA_3_1, ["<|python_tag|>"]),
    "deepseek_v3": (templates.R1_DISTILL, []),
    "deepseek_v31": (templates.DEEPSEEK_V3_1, DEEPSEEK_MARKERS),
}


def write_tiny_model(folder, special):
    """Its tokens are learned from calls, and so straddle the ends of markers, keys and values."""
    tokenizer = Tokenizer(BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=420,
        special_tokens=["<pad>", "<s>", "<|im_end|>", *special],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        max_token_length=10,
        show_progress=False,
    )
    tokenizer.train_from_iterator([*(written(name, OSLO, LIMA) for name in MODELS), *[".<"] * 99], trainer)
    tokenizer.add_tokens(["<think>", "</think>"])
    write_random_model(folder, **TINY | {"vocab_size": 422, "num_hidden_layers": 1})
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    def build(name, template, special):
        folder = write_tiny_model(tmp_path_factory.mktemp(name), special)
        model = scripted_model(folder, 2048, chat_template=template)

        def reply(*script, **fields):
            output, text = model(
                script, **{"tools": TOOLS, "max_tokens": 400, "reasoning_max_tokens": 0} | fields
            )
            return output, [(call.name, json.loads(call.arguments)) for call in output.tool_calls], text

        return reply

    return {name: build(name, *traits) for name, traits in MODELS.items()}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"stop": ["tool", "name", "Oslo", "<"]},
        {"tool_choice": "required"},
        {"guided_decoding": GuidedDecodingParams(json_object=True)},
        {"guided_decoding": GuidedDecodingParams(choice=["Yes", "No"])},
    ],
    ids=["auto", "stops", "required", "beside JSON", "beside a choice"],
)
def test_the_calls_that_a_model_writes_come_out(models, name, fields):
    output, calls, text = models[name](written(name, OSLO, LIMA), **fields)
    assert (calls, output.text, output.finish_reason) == ([OSLO, LIMA], "", "tool_calls")
    assert text.endswith(written(name, OSLO, LIMA) + "<|im_end|>")


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("fields", [{"parallel_tool_calls": False}, {"tool_choice": TOOLS[0]}])
def test_a_second_call_can_be_forbidden(models, name, fields):
    assert models[name](written(name, OSLO, LIMA), **fields)[1] == [OSLO]


@pytest.mark.parametrize("name", MODELS)
def test_text_may_come_before_the_calls(models, name):
    opener = "<|python_tag|>" * (name == "llama3_json")
    output, calls, _ = models[name](f"1 < 2, so I look.{opener}{written(name, LIMA)}")
    assert (output.text, calls) == ("1 < 2, so I look.", [LIMA])


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    "answer", ['{"name": "f", "age": 3}', '{"name": "g"}', "<function=g>", DEEPSEEK_MARKERS[0][:-3] + "!"]
)
def test_an_answer_that_only_begins_like_a_call_is_an_answer(models, name, answer):
    shapes = [None, GuidedDecodingParams(choice=[answer, "No"])]
    for output, calls, _ in (models[name](answer, guided_decoding=shape) for shape in shapes):
        assert (output.text, calls, output.finish_reason) == (answer, [], "stop")


def test_beside_a_format_the_letters_of_llama_s_opener_begin_no_call(models):
    fields = {"guided_decoding": GuidedDecodingParams(choice=["No"]), "bad_words": ["<|python_tag|>"]}
    output, calls, _ = models["llama3_json"](*"<|python_tag|>", written("llama3_json", LIMA), **fields)
    assert (output.text, calls) == ("No", [])


def test_a_call_in_tags_is_one_without_its_opener_too(models):
    assert models["qwen3_xml"](written("qwen3_xml", OSLO).removeprefix("<tool_call>\n"))[1] == [OSLO]


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
@pytest.mark.parametrize("budget", [3, 9, -1])
def test_qwen_s_call_ends_its_thinking_and_no_budget_cuts_into_it(models, tool_choice, budget):
    call = written("qwen3_xml", OSLO)
    output, calls, text = models["qwen3_xml"](
        "a", "b", call, reasoning_max_tokens=budget, tool_choice=tool_choice
    )
    assert (text, calls) == (f"ab{call}<|im_end|>", [OSLO])
    assert (output.reasoning_content, output.reasoning_end_reason, output.text) == ("ab", "model", "")


@pytest.mark.parametrize(
    ("name", "tools"), [("deepseek_v3", TOOLS), ("deepseek_v31", TOOLS), ("qwen3_xml", [])]
)
def test_elsewhere_a_call_in_the_thinking_is_a_thought(models, name, tools):
    output, calls, _ = models[name](
        written(name, LIMA), "\n", "</think>", "No", reasoning_max_tokens=-1, tools=tools
    )
    assert ("Lima" in output.reasoning_content, calls, output.text) == (True, [], "No")


def test_drafts_run_through_calls_and_never_past_the_start_of_one(plain_model, eager_drafts):
    """The drafts and the model copy past calls, and only the grammar knows that their tool is gone."""
    past = [said("user", "Go"), said("assistant", "", tool_calls=[call("gone", "Oslo")])] * 3
    # Its opener is spelled with several tokens, and its arguments are in tags.
    llm = LLM(plain_model, tool_call_parser="qwen3_coder", speculative_config={"method": "ngram"})
    params = SamplingParams(temperature=0, max_tokens=90)
    (result,) = llm.chat([*past, *user("Go")], params, tools=TOOLS, parallel_tool_calls=False)
    (made,) = result.outputs.tool_calls
    assert (made.name, json.loads(made.arguments)["city"]) == ("f", "Oslo")
    assert llm._engine.stats().accepted_drafts > 9


@pytest.fixture(scope="module")
def qwen(thinking_model):
    with Server(thinking_model, "--chat-template", templates.QWEN_3_8, "--max-model-len", 1024) as server:
        yield server


ASK = {"tools": TOOLS, "max_tokens": 120, "parallel_tool_calls": False}
QUESTION = "What is the weather in Oslo for the next 3 days?"


@pytest.mark.parametrize(
    ("fields", "end"),
    [
        ({"logit_bias": {CALL: 100}, "reasoning_min_tokens": 2}, "model"),
        ({"tool_choice": "required"}, "budget"),
    ],
)
def test_arguments_in_tags_reach_a_client_as_json_whole_and_streamed(qwen, fields, end):
    fields = ASK | {"reasoning_max_tokens": 4, "logit_bias": NEVER_CLOSE} | fields
    reply, chunks = qwen.chat(QUESTION, **fields), list(qwen.chat(QUESTION, **fields, stream=True))
    choice = reply.choices[0]
    (call,) = choice.message.tool_calls
    jsonschema.validate(json.loads(call.function.arguments), PARAMETERS)
    assert (choice.finish_reason, choice.reasoning_end_reason, choice.message.content) == (
        "tool_calls",
        end,
        None,
    )
    pieces = [piece.function for chunk in chunks for piece in chunk.choices[0].delta.tool_calls or []]
    assert [piece.name for piece in pieces if piece.name] == ["f"] and joined(chunks, "content") == ""
    assert "".join(piece.arguments for piece in pieces) == call.function.arguments
    assert len(pieces) > 4 and all(piece.arguments for piece in pieces[1:])


def test_anthropic_s_client_gets_the_input_and_can_send_it_back(qwen):
    tools = [{"name": "f", "input_schema": PARAMETERS}]
    fields = {"model": "default", "tools": tools, "max_tokens": 120, "output_config": {"effort": "high"}}
    choice, body = (
        {"type": "any", "disable_parallel_tool_use": True},
        {"reasoning_max_tokens": 2, "temperature": 0},
    )
    with anthropic.Anthropic(base_url=qwen.url, api_key="none", max_retries=0) as client:
        with client.messages.stream(
            messages=user(QUESTION), tool_choice=choice, extra_body=body, **fields
        ) as stream:
            use = stream.get_final_message().content[-1]
        jsonschema.validate(use.input, PARAMETERS)
        past = {"type": "tool_use", "id": use.id, "name": use.name, "input": use.input}
        result = {"type": "tool_result", "tool_use_id": use.id, "content": "Sleet"}
        history = [*user(QUESTION), {"role": "assistant", "content": [past]}, *user([result])]
        reply = client.messages.create(
            messages=history, tool_choice={"type": "none"}, extra_body=body, **fields | {"max_tokens": 9}
        )
    assert reply.content[-1].type == "text"


def test_an_effort_reaches_the_template_and_turns_on_thinking_that_is_off_by_default(qwen):
    def prompt_and_thoughts(**fields):
        fields |= {"chat_template_kwargs": {"thinks_when_told": True}, "logit_bias": NEVER_CLOSE}
        reply = qwen.chat(max_tokens=20, return_token_ids=True, **fields)
        tokens = reply.choices[0].message.prompt_token_ids
        return qwen.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"][:11], thought(reply)

    assert prompt_and_thoughts(reasoning_effort="minimal") == ("Effort: low", 2)
    assert prompt_and_thoughts(reasoning_effort="none") == prompt_and_thoughts() == ("<|im_start|", 0)
