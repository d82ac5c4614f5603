"""The model is shown what binds its answer."""

import json

import openai
import pytest

from fastdeploy_lite import LLM, GuidedDecodingParams, SamplingParams
from tests.support.dialects import CHAT_TOOLS, MARKERS, chat_prompt
from tests.support.models import CLOSE, EOS
from tests.support.server import user

SCHEMA = {"type": "object", "properties": {"due": {"type": "string", "description": "Fällig, as YYYY-MM-DD"}}}
SHOWN = json.dumps(SCHEMA, ensure_ascii=False)
FORMAT = {"type": "json_schema", "json_schema": {"name": "x", "description": "An invoice", "schema": SCHEMA}}


def prompt_of(server, messages, **fields):
    return server.http.post("/detokenize", json={"tokens": chat_prompt(server, messages, **fields)}).json()[
        "prompt"
    ]


@pytest.mark.parametrize(
    ("fields", "texts"),
    [
        ({"response_format": FORMAT}, [SHOWN, "An invoice"]),
        ({"guided_json": json.dumps(SCHEMA), "tools": CHAT_TOOLS}, [SHOWN]),
        ({"structured_outputs": {"choice": ["sedan", "SUV"]}}, ['["sedan", "SUV"]']),
    ],
)
def test_it_follows_the_caller_s_system_text(server, fields, texts):
    prompt = prompt_of(server, [{"role": "system", "content": "Be brief."}, *user("Hi")], **fields)
    assert all(prompt.index("Be brief.") < prompt.index(text) < prompt.index("<|im_end|>") for text in texts)


@pytest.mark.parametrize(
    "text", [json.dumps(SCHEMA, indent=2), json.dumps(SCHEMA, sort_keys=True, separators=",:"), repr(SCHEMA)]
)
def test_a_schema_that_the_prompt_has_is_not_repeated(server, text):
    messages = user(f"Answer by this schema: {text}")
    assert chat_prompt(server, messages, guided_json=SCHEMA) == chat_prompt(server, messages)
    assert '"integer"' in prompt_of(
        server, messages, guided_json=json.loads(SHOWN.replace("string", "integer"))
    )


@pytest.mark.parametrize(
    ("plain", "bound"),
    [
        ({}, {"guided_json": SCHEMA, "schema_in_prompt": False}),
        ({}, {"response_format": {"type": "json_object"}}),
        ({"tools": CHAT_TOOLS, "tool_choice": "required"}, {"guided_json": SCHEMA}),
    ],
)
def test_otherwise_the_prompt_is_left_alone(server, plain, bound):
    assert chat_prompt(server, user("Hi"), **plain, **bound) == chat_prompt(server, user("Hi"), **plain)


def test_a_schema_stays_text(server):
    tokens, plain = (chat_prompt(server, user("Hi"), guided_choice=[text]) for text in (MARKERS, "a"))
    assert CLOSE not in tokens and tokens.count(EOS) == plain.count(EOS)


def test_the_other_dialects_show_it_too(server):
    shape = {"type": "json_schema", "schema": SCHEMA}
    body = {"input": "Hi", "text": {"format": shape | {"name": "x", "description": "An invoice"}}}
    counted = server.http.post("/v1/responses/input_tokens", json=body).json()["input_tokens"]
    assert counted == len(chat_prompt(server, user("Hi"), response_format=FORMAT))
    body = {"messages": user("Hi"), "output_config": {"format": shape}}
    counted = server.http.post("/v1/messages/count_tokens", json=body).json()["input_tokens"]
    assert counted == len(chat_prompt(server, user("Hi"), guided_json=SCHEMA, enable_thinking=False))


def test_a_schema_that_overflows_the_context_names_the_way_out(server):
    choices = [str(number) for number in range(900)]
    with pytest.raises(openai.BadRequestError, match="schema_in_prompt: false"):
        server.chat(guided_choice=choices)
    assert server.chat(guided_choice=choices, schema_in_prompt=False).choices[0].message.content in choices


def test_the_server_s_default_yields_to_the_request_offline_too(plain_model):
    llm = LLM(plain_model, schema_in_prompt=False)
    params = SamplingParams(max_tokens=1, guided_decoding=GuidedDecodingParams(json=SCHEMA))
    prompts = [
        llm.chat(user("Hi"), params, **asked)[0].prompt_token_ids
        for asked in ({}, {"schema_in_prompt": True})
    ]
    assert [SHOWN in llm._model.tokenizer.decode(prompt) for prompt in prompts] == [False, True]
