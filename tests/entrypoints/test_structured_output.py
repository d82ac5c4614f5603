import json
import re
from concurrent.futures import ThreadPoolExecutor
from enum import Enum
from unittest.mock import Mock

import openai
import psutil
import pydantic
import pytest

from fastdeploy_lite import LLM, GuidedDecodingParams, SamplingParams
from tests.support.dialects import DEAD_END
from tests.support.models import CLOSE, EOS, NEVER_CLOSE, NEWLINE, OPEN
from tests.support.server import ENDLESS, Server, has_ended, joined, thought, user, wait_until
from tests.support.slow_grammar import AMBIGUOUS, slow_schema


class Colour(str, Enum):
    RED = "red"
    BLUE = "blue"


class Sky(pydantic.BaseModel):
    colour: Colour
    clouds: int = pydantic.Field(ge=0, le=9)


TAG = {
    "type": "tag",
    "begin": "<sky>",
    "content": {"type": "json_schema", "json_schema": Sky.model_json_schema()},
    "end": "</sky>",
}
QUESTION = "Describe the sky as a very small JSON object."
KINDS = {
    "json": (Sky.model_json_schema(), Sky.model_validate_json),
    "json_object": (True, lambda text: isinstance(json.loads(text), dict)),
    "regex": (r" \d{3}-[a-z]{2}", re.compile(r" \d{3}-[a-z]{2}").fullmatch),
    "choice": (["blue, mostly", "grey"], ["blue, mostly", "grey"].__contains__),
    "grammar": ('root ::= "sky=" hue\nhue ::= "red" | "blue"', ["sky=red", "sky=blue"].__contains__),
    "structural_tag": (
        {"format": TAG},
        lambda text: Sky.model_validate_json(re.fullmatch("(?s)<sky>(.*)</sky>", text)[1]),
    ),
}
SOON = {109: 12}  # "}", so that a free object ends
# Each has its request fields, its template's, and why thinking should end.
PHASES = {
    "closes itself": ({"logit_bias": SOON | {CLOSE: 22}}, {}, "model"),
    "closer forced": (
        {"logit_bias": SOON | {CLOSE: -100, EOS: -20}, "reasoning_max_tokens": 6},
        {},
        "budget",
    ),
    "opens the block": (
        {"logit_bias": SOON | NEVER_CLOSE | {OPEN: 100}, "reasoning_max_tokens": 6},
        {"model_opens": True},
        "budget",
    ),
    "thinking off": ({"logit_bias": SOON}, {"enable_thinking": False}, None),
    "declines": ({"logit_bias": SOON | {OPEN: -100}}, {"model_opens": True}, None),
}
CASES = [(kind, phase) for kind in KINDS for phase in PHASES]
COMMON = {"max_tokens": 200, "temperature": 0, "reasoning_effort": "high"}


def test_every_constraint_holds_in_every_phase_whole_streamed_offline_and_preempted(server, thinking_model):
    def ask(case, stream=False):
        fields, template, _ = PHASES[case[1]]
        guided = {"structured_outputs": {case[0]: KINDS[case[0]][0]}, "chat_template_kwargs": template}
        reply = server.chat(QUESTION, stream=stream, **COMMON, **fields, **guided)
        return list(reply) if stream else reply

    with ThreadPoolExecutor(2 * len(CASES)) as threads:
        streams = threads.map(ask, CASES, [True] * len(CASES))
        wholes, streams = list(threads.map(ask, CASES)), list(streams)
    online = {}
    for (kind, phase), whole, chunks in zip(CASES, wholes, streams, strict=True):
        choice = whole.choices[0]
        online[kind, phase] = choice.message.content, choice.message.reasoning_content
        assert (choice.finish_reason, choice.reasoning_end_reason) == ("stop", PHASES[phase][2]), (
            kind,
            phase,
        )
        assert KINDS[kind][1](choice.message.content), (kind, phase)
        assert thought(whole) == {"budget": 6, None: 0}.get(choice.reasoning_end_reason, thought(whole))
        assert (joined(chunks, "content"), joined(chunks, "reasoning_content")) == online[kind, phase]
    assert online["json", "closes itself"][1]

    cramped = LLM(thinking_model, num_gpu_blocks_override=16, enable_prefix_caching=False)
    for phase, (fields, template, _) in PHASES.items():
        params = [
            SamplingParams(**COMMON, **fields, guided_decoding=GuidedDecodingParams(**{kind: source}))
            for kind, (source, _) in KINDS.items()
        ]
        results = cramped.chat([user(QUESTION)] * len(KINDS), params, chat_template_kwargs=template)
        assert [(each.outputs.text, each.outputs.reasoning_content) for each in results] == [
            online[kind, phase] for kind in KINDS
        ]
    assert cramped._engine.resource_manager.stats().preemptions >= 3


def test_the_client_parses_an_object_with_an_enum_after_thinking(server):
    extra = {"reasoning_max_tokens": 5, "logit_bias": NEVER_CLOSE}
    reply = server.client.chat.completions.parse(
        model="default", messages=user(QUESTION), response_format=Sky, n=3, extra_body=extra
    )
    assert all(isinstance(choice.message.parsed, Sky) for choice in reply.choices) and thought(reply) == 15


def test_a_grammar_changes_no_thought_and_no_logprob(server):
    fields = {"reasoning_max_tokens": 6, "logit_bias": NEVER_CLOSE, "logprobs": True, "top_logprobs": 3}
    fields["schema_in_prompt"] = False
    free, held = (server.chat(**fields, **guided).choices[0] for guided in ({}, {"guided_choice": ["~"]}))
    assert (held.message.reasoning_content, held.message.content) == (free.message.reasoning_content, "~")
    assert held.logprobs.content[0].top_logprobs == free.logprobs.content[0].top_logprobs


def test_annotations_and_a_one_of_that_cannot_overlap_are_accepted(server):
    notes = {
        "title": "t",
        "description": "d",
        "default": 1,
        "examples": [1],
        "format": "hue",
        "x-a": {"not": 1},
    }
    schema = {"oneOf": [{"const": 7, **notes}, {"type": "string", "maxLength": 0, **notes}], **notes}
    assert json.loads(server.complete("a", guided_json=schema).choices[0].text) in (7, "")


def test_a_forced_token_beats_a_ban_and_a_ban_beats_a_bias(server):
    (word,) = server.http.post("/tokenize", json={"prompt": " So"}).json()["tokens"]
    fields = {"reasoning_wrap_up": " So", "logit_bias": NEVER_CLOSE | {word: 100}, "max_tokens": 10}
    message = server.chat(bad_words=["So"], return_token_ids=True, **fields).choices[0].message
    assert [token == word for token in message.completion_token_ids] == [False] * 4 + [True] + [False] * 5


LEGACY_TAG = {"structures": [{"begin": "<n>", "schema": {"const": 7}, "end": "</n>"}], "triggers": ["<n"]}


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"guided_json": {"const": 7}}, "7"),
        ({"guided_json": '{"const": 7}'}, "7"),
        ({"guided_regex": "7|8", "guided_json_object": False, "response_format": {"type": "text"}}, "[78]"),
        ({"guided_choice": ["7"]}, "7"),
        ({"guided_grammar": 'root ::= "7"'}, "7"),
        ({"guided_json_object": True}, r"\{.*"),
        ({"response_format": {"type": "json_object"}}, r"\{.*"),
        ({"response_format": {"type": "structural_tag", "format": TAG}}, "<sky>.*"),
        ({"structural_tag": json.dumps(LEGACY_TAG), "logit_bias": {44: 50, 94: 50}}, ".*<n>\\s*7</n>.*"),
    ],
)
def test_each_spelling_is_honoured_in_completions_too(server, fields, pattern):
    assert re.fullmatch(
        pattern, server.complete("Say it: <n> <", **fields).choices[0].text.strip(), re.DOTALL
    )


@pytest.mark.parametrize(
    "fields",
    [
        {"ignore_eos": True},
        {"min_tokens": 20},
        {"stop": [",", "b"]},
        {"stop_token_ids": [28]},
        {"bad_words": ["a", ",", "b"]},
        {"max_tokens": 3},
    ],
)
def test_nothing_cuts_a_grammar_short_or_runs_past_it(server, fields):
    choice = server.chat(guided_choice=["a,b"], enable_thinking=False, **fields).choices[0]
    assert (choice.message.content, choice.finish_reason) == ("a,b", "stop")


def test_whitespace_is_bounded(server):
    reply = server.chat(
        guided_json=Sky.model_json_schema(),
        logit_bias={NEWLINE: 100, 216: 100},
        max_tokens=300,
        reasoning_max_tokens=1,
    )
    assert Sky.model_validate_json(reply.choices[0].message.content)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "param", "says"),
    [
        ({"guided_json": {"unevaluatedItems": False}}, "guided_json", "keyword 'unevaluatedItems'"),
        ({"guided_json": {"oneOf": [{}, {}]}}, "guided_json", "no value meets it"),
        ({"guided_json": "{"}, "guided_json", "EOF"),
        ({"guided_json": {"const": "x" * 2**20}}, "guided_json", "limit"),
        ({"guided_regex": "(a"}, "guided_regex", "regular expression"),
        ({"guided_choice": []}, "guided_choice", "at least 1"),
        ({"guided_grammar": "root ::= missing"}, "guided_grammar", "missing"),
        ({"structural_tag": {"structures": []}}, "structural_tag", "'triggers' is missing"),
        ({"response_format": {"type": "yaml"}}, "response_format", "json_schema"),
        ({"guided_regex": "a", "response_format": {"type": "json_object"}}, "response_format", "both set"),
    ],
)
def test_a_bad_grammar_is_a_400_before_the_stream(server, fields, param, says, stream):
    response = server.http.post(
        "/v1/chat/completions", json={"messages": user("Hi"), "stream": stream, **fields}
    )
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, param) and says in error["message"]


def test_a_dead_end_fails_its_own_request(server):
    with pytest.raises(openai.BadRequestError, match="no token can continue"):
        server.complete("a", **DEAD_END)
    stream = server.complete("a", stream=True, **DEAD_END)
    assert next(stream).choices[0].text == "x"
    with pytest.raises(openai.APIError, match="no token can continue") as failure:
        next(stream)
    assert failure.value.body.keys() == {"message", "type", "param", "code"}
    assert server.complete("a", guided_choice=["b"]).choices[0].text == "b"


def test_a_reply_that_would_be_valid_anyway_is_the_same_token_for_token(server):
    fields = {"temperature": 0.9, "top_p": 0.8, "n": 8, "seed": 3, "max_tokens": 30, "return_token_ids": True}
    free, held = (
        [choice.message.completion_token_ids for choice in server.chat(**fields, **guided).choices]
        for guided in ({}, {"guided_regex": "(?s).*"})
    )
    assert free == held and len(set(map(tuple, free))) > 1


def test_the_best_allowed_token_wins_however_many_are_refused_first(server):
    def token(text):
        (only,) = server.http.post("/tokenize", json={"prompt": text}).json()["tokens"]
        return only

    bias = {token(word): 100 - 15 * rank for rank, word in enumerate(["other", "often", "on", "one", "o"])}
    reply = server.complete("a", guided_regex="one|ox", logit_bias=bias, max_tokens=1)
    assert reply.choices[0].text == "on"


def test_a_model_that_wants_nothing_valid_still_finishes(server):
    schema = {"type": "array", "items": {"enum": ["ab", "ac", 1]}, "uniqueItems": True, "minItems": 3}
    for choice in server.chat(guided_json=schema, n=8, temperature=2, seed=0, max_tokens=400).choices:
        assert sorted(map(str, json.loads(choice.message.content))) == ["1", "ab", "ac"]
    schema = {"type": "object", "required": ["zq9"], "additionalProperties": {"const": 1}}
    reply = server.chat(guided_json=schema, logit_bias=SOON, schema_in_prompt=False, max_tokens=200)
    assert "zq9" in json.loads(reply.choices[0].message.content)
    # Each refusal rules out only the tokens that share two letters with it.
    reply = server.complete("Once upon a", guided_regex=r"( ?[a-z]\d){6}", max_tokens=30)
    assert re.fullmatch(r"( ?[a-z]\d){6}", reply.choices[0].text)


def test_a_grammar_that_grows_too_slow_fails_its_own_request(server):
    with pytest.raises(openai.BadRequestError, match="read in fewer ways"):
        server.complete("Once upon a time", guided_grammar=AMBIGUOUS, **ENDLESS)
    assert server.complete("a", guided_choice=["b"]).choices[0].text == "b"


def test_an_interrupted_call_leaves_no_compile_behind(plain_model, monkeypatch):
    llm = LLM(plain_model, grammar_timeout=3600)
    slow = [SamplingParams(guided_decoding=GuidedDecodingParams(json=slow_schema(end))) for end in "wxyz"]
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(llm._engine, "add", Mock(side_effect=KeyboardInterrupt))
        llm.generate(["a"] * 4, slow)
    (result,) = llm.generate("a", SamplingParams(guided_decoding=GuidedDecodingParams(choice=["b"])))
    assert result.outputs.text == "b"


def test_a_slow_grammar_is_killed_while_others_are_served_and_cached(plain_model):
    flags = ["--grammar-timeout", 3, "--default-stop", ",", "--guided-decoding-backend", "xgrammar"]
    with Server(plain_model, *flags) as server, ThreadPoolExecutor() as threads:
        refused = threads.submit(server.complete, "a", guided_json=slow_schema())
        wait_until(server.engine.children)
        assert server.complete("1, 2, 3,").choices[0].text == " 4"
        assert not refused.done()
        assert server.complete("a", guided_choice=["b, c"]).choices[0].text == "b, c"
        with pytest.raises(openai.BadRequestError, match="over 3 s to compile"):
            refused.result()
        (helper,) = server.engine.children()
        assert not [each for each in psutil.Process(helper.pid).memory_maps() if "libtorch" in each.path]
        helper.suspend()
        try:
            assert server.complete("b", guided_choice=["b, c"]).choices[0].text == "b, c"
        finally:
            helper.resume()
        server.process.kill()
        wait_until(lambda: has_ended(helper))


def test_a_changed_copy_of_used_params_has_its_own_grammar():
    first = GuidedDecodingParams(regex="a")
    assert first.constraint().source == '"a"'
    assert first.model_copy(update={"regex": "b"}).constraint().source == '"b"'


def test_a_schema_with_slow_masks_is_served_again_and_again_beside_drafts(plain_model):
    words = {"type": "string", "pattern": "^([A-Za-z]+ ?)+$"}
    properties = {"short_story_title": words, "short_story_text": words}
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    with Server(plain_model) as server:
        wait_until(lambda: server.metric("draft_ready"))
        server.chat()
        replies = [
            server.chat("Write a very short story with a title.", guided_json=schema, max_tokens=30)
            for _ in range(4)
        ]
    (content,) = {reply.choices[0].message.content for reply in replies}
    assert re.match(r'\s*\{\s*"short_story_title": "[A-Za-z]', content)
