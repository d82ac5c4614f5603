"""What clients of OpenAI, FastDeploy, vLLM and llama.cpp send is honoured or refused."""

import json

import openai
import pytest

from tests.support.conversations import call, result, said
from tests.support.models import CALL, NEVER_CLOSE
from tests.support.server import Server, thought, user

THINKS = {"logit_bias": NEVER_CLOSE, "max_tokens": 40}


def prompt_of(server, messages, **fields):
    tokens = server.http.post("/tokenize", json={"messages": messages, **fields}).json()["tokens"]
    return server.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]


@pytest.mark.parametrize(
    ("fields", "tokens"),
    [
        ({"logits_processors_args": {"thinking_budget": 5}}, 5),
        ({"thinking_budget_tokens": 6}, 6),
        ({"reasoning_budget_tokens": 7}, 7),
        ({"metadata": {"reasoning_max_tokens": 3, "temperature": "warm"}}, 3),
        ({"metadata": {"enable_thinking": True}}, 32),
        ({"metadata": {"enable_thinking": False}, "reasoning_max_tokens": 9}, 0),
        ({"reasoning_effort": "max", "max_tokens": 120}, 114),
    ],
)
def test_each_spelling_of_the_budget(server, fields, tokens):
    assert thought(server.chat(**THINKS | fields)) == tokens


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"logits_processors_args": {"think_stop_sentence": " So."}}, {"reasoning_wrap_up": " So."}),
        ({"reasoning_budget_message": " So."}, {"reasoning_wrap_up": " So."}),
        ({"n_predict": 15, "max_tokens": None}, {"max_tokens": 15}),
        ({"n_cmpl": 2}, {"n": 2}),
        ({"repeat_penalty": 9, "repeat_last_n": -1}, {"repetition_penalty": 9}),
        ({"grammar": 'root ::= "~"'}, {"guided_grammar": 'root ::= "~"'}),
        ({"json_schema": {"const": 7}}, {"guided_json": {"const": 7}}),
        ({"response_format": {"type": "json_object", "schema": {"const": 7}}}, {"guided_json": {"const": 7}}),
    ],
)
def test_another_server_s_name_does_what_ours_does(server, theirs, ours):
    first, second, plain = (
        server.chat(reasoning_max_tokens=8, **each).choices for each in (theirs, ours, {})
    )
    assert first == second != plain


@pytest.mark.parametrize(
    "fields",
    [
        {"allowed_token_ids": [5]},
        {"use_beam_search": True},
        {"best_of": 2},
        {"echo": True},
        {"mirostat": 2},
        {"typical_p": 0.5},
        {"temp_scaled_logprobs": True},
        {"logits_processors_args": {"mine": 1}},
        {"structured_outputs": {"whitespace_pattern": " "}},
        {"repeat_last_n": 64, "repeat_penalty": 1.1},
        {"n_predict": 3},
        {"bad_words_token_ids": [10**6]},
        {"truncate_prompt_tokens": 0},
    ],
)
def test_the_rest_are_refused_by_name(server, fields):
    with pytest.raises(openai.BadRequestError, match=next(iter(fields))):
        server.chat(**fields)


def test_their_idle_values_are_accepted(server):
    idle = {"best_of": 1, "typical_p": 1.0, "mirostat": 0, "lora": [], "grammar": "", "echo": False}
    idle |= {"repeat_last_n": 64, "top_n_sigma": -1, "n_predict": -1, "modalities": ["text"]}
    assert server.chat(**idle).choices == server.chat().choices


def test_a_prompt_may_be_given_whole_on_the_chat_route(server):
    tokens = server.http.post("/tokenize", json={"prompt": "1, 2, 3,"}).json()["tokens"]
    expected = server.complete(tokens, max_tokens=4).choices[0].text
    assert server.complete("x", prompt_token_ids=tokens, max_tokens=4).choices[0].text == expected
    for messages, fields in (
        ([], {"prompt_token_ids": tokens}),
        ("1, 2, 3,", {"disable_chat_template": True}),
    ):
        assert server.chat(messages, max_tokens=4, **fields).choices[0].message.content == expected


def test_banned_token_ids_and_tokens_shown_as_ids(server):
    def first(**fields):
        reply = server.complete(
            "1, 2, 3,", max_tokens=1, logprobs=0, return_tokens_as_token_ids=True, **fields
        )
        return int(reply.choices[0].logprobs.tokens[0].removeprefix("token_id:"))

    assert first(bad_words_token_ids=[first()]) != first()


def test_logprobs_content_is_the_answer_and_the_thinking_stands_beside_it(server):
    fields = THINKS | {"reasoning_max_tokens": 5, "logprobs": True, "guided_choice": ["yes", "no"]}
    choice = server.chat(**fields).choices[0]
    assert "".join(entry.token for entry in choice.logprobs.content) == choice.message.content
    thoughts = [entry["token"] for entry in choice.logprobs.reasoning_content]
    assert len(thoughts) == 5 and "".join(thoughts).lstrip() == choice.message.reasoning_content
    hidden = server.chat(include_reasoning=False, **fields).choices[0]
    assert hidden.message.reasoning_content is None and not hasattr(hidden.logprobs, "reasoning_content")


def test_usage_in_every_chunk(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, last = server.chat(stream=True, stream_options=options, max_tokens=6, ignore_eos=True)
    assert [chunk.usage.completion_tokens for chunk in chunks] == [1, 2, 3, 4, 5, 6]
    assert chunks[-1].usage.total_tokens == last.usage.total_tokens


def test_allowed_tools_narrow_the_calls_and_not_the_prompt(server):
    tools = [{"type": "function", "function": {"name": name}} for name in ("alpha", "beta")]
    sizes = set()
    for tool in tools:
        for mode, bias in (("required", {}), ("auto", {CALL: 100})):
            choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [tool]}}
            reply = server.chat(
                tools=tools, tool_choice=choice, logit_bias=bias, parallel_tool_calls=False, max_tokens=40
            )
            assert reply.choices[0].message.tool_calls[0].function.name == tool["function"]["name"]
            sizes.add(reply.usage.prompt_tokens)
    assert len(sizes) == 1
    with pytest.raises(openai.BadRequestError, match="not in tools"):
        server.chat(tools=tools[:1], tool_choice=choice)


@pytest.mark.parametrize("thinking", ["Hmm.", [{"type": "text", "text": "Hmm."}]])
def test_a_thinking_part_is_reasoning_content(server, thinking):
    parts = [{"type": "thinking", "thinking": thinking}, {"type": "redacted_thinking", "data": "x"}]
    continued = {"continue_final_message": True}
    given = prompt_of(server, [*user("Hi"), {"role": "assistant", "content": parts}], **continued)
    assert given == prompt_of(
        server, [*user("Hi"), {"role": "assistant", "reasoning_content": "Hmm."}], **continued
    )
    assert given.endswith("Hmm.")


def test_an_overflow_is_worded_as_clients_expect(server):
    with pytest.raises(openai.BadRequestError, match="maximum context length is 2048 tokens") as failure:
        server.chat("word " * 3000)
    assert failure.value.code == "context_length_exceeded"


def test_truncate_prompt_tokens_keeps_one_end(server):
    def kept(prompt, **fields):
        return (
            server.complete(prompt, max_tokens=48, stop=" ", return_token_ids=True, **fields)
            .choices[0]
            .prompt_token_ids
        )

    tokens = list(range(100, 3100))
    assert kept(tokens, truncate_prompt_tokens=3) == tokens[-3:]
    assert kept(tokens, truncate_prompt_tokens=3, truncation_side="right") == tokens[:3]
    assert (
        len(
            server.http.post(
                "/tokenize",
                json={"messages": user("word " * 90_000), "max_tokens": 48, "truncate_prompt_tokens": -1},
            ).json()["tokens"]
        )
        == 2000
    )


def test_automatic_truncation_drops_the_oldest_turns_and_parts_no_result_from_its_call(server):
    def turn(index):
        return [*user(f"question{index} " + "word " * 200), said("assistant", f"answer{index}")]

    system, fields = [{"role": "system", "content": "rules"}], {"truncation": "auto", "max_tokens": 48}
    history = [message for index in range(20) for message in turn(index)]
    shortened = prompt_of(server, [*system, *history, *user("last")], **fields)
    assert shortened == prompt_of(server, [*system, *history[-18:], *user("last")])
    assert server.chat([*system, *history, *user("last")], **fields).usage.prompt_tokens > 1800

    steps = [
        each
        for index in range(9)
        for each in (
            said("assistant", "", tool_calls=[call(f"f{index}", index)]),
            result(index, f"out{index} " * 200),
        )
    ]
    shortened = prompt_of(server, [*user("the task"), *steps], **fields)
    assert "the task" in shortened and "out8" in shortened and "out0" not in shortened
    assert all((f"f{index}" in shortened) == (f"out{index}" in shortened) for index in range(9))
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        server.chat("word " * 3000, **fields)


def test_any_model_name_will_do_unless_one_is_given_and_a_silent_stream_is_kept_alive(plain_model, server):
    body = {"model": "null", "messages": user("Hi"), "max_tokens": 2}
    assert server.http.post("/v1/chat/completions", json=body).status_code == 404
    with (
        Server(plain_model, "--max-num-seqs", 1) as open_server,
        open_server.chat(stream=True, max_tokens=8000, ignore_eos=True) as first,
    ):
        with open_server.http.stream("POST", "/v1/chat/completions", json=body | {"stream": True}) as queued:
            lines = queued.iter_lines()
            assert next(lines) == ": keep-alive"
            first.close()
            assert [line for line in lines if line][-1] == "data: [DONE]"
        assert json.loads(open_server.http.get("/v1/models").text)["data"][0]["id"] == str(plain_model)
