"""What prolongs or ends thinking besides the budget, through the real server."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.models import CALL, CLOSE, CLOSER, EOS, NEVER_CLOSE, NEWLINE, OPEN
from tests.support.server import Server, thought, wait_until
from tests.support.thinking_rules import ends_in_a_loop

WRAP_UP = "\n\nTime is up, so I answer."
STEERED = {"logit_bias": NEVER_CLOSE, "return_token_ids": True}
# Left alone, the model goes on with this for ever.
LOOPING = "<think>\n" + "I need to check this again. " * 6
SCHEMA = {"properties": {"a": {"enum": [1]}}, "required": ["a"], "additionalProperties": False}


def encoded(server, text):
    return server.http.post("/tokenize", json={"prompt": text, "add_special_tokens": False}).json()["tokens"]


def thoughts_of(choice):
    tokens = getattr(choice, "message", choice).completion_token_ids
    forced = choice.reasoning_end_reason != "model"
    return tokens[: tokens.index(CLOSE) - forced * CLOSER.index(CLOSE)]


def test_the_wrap_up_is_the_end_of_the_budget_unless_it_would_take_over_half(server):
    wrap_up = encoded(server, WRAP_UP)
    size = len(wrap_up)
    fields = STEERED | {"max_tokens": 30}
    plain = thoughts_of(server.chat(reasoning_max_tokens=2 * size, **fields).choices[0])
    wrapped, skipped = (
        server.chat(reasoning_max_tokens=budget, reasoning_wrap_up=WRAP_UP, **fields)
        for budget in (2 * size, 2 * size - 1)
    )
    choice = wrapped.choices[0]
    assert thoughts_of(choice) == plain[:size] + wrap_up and thought(wrapped) == 2 * size
    assert choice.message.reasoning_content.endswith(WRAP_UP) and choice.reasoning_end_reason == "budget"
    assert thoughts_of(skipped.choices[0]) == plain[:-1]


def test_the_built_in_wrap_up_is_left_out_when_a_tool_may_be_called(server):
    def thinking(**fields):
        reply = server.chat(reasoning_max_tokens=32, max_tokens=38, logit_bias=NEVER_CLOSE, **fields)
        return reply.choices[0].message.reasoning_content

    tools = [{"type": "function", "function": {"name": "look"}}]
    assert thinking().endswith("Time is up, so I will give the final answer now.\n")
    assert "Time is up" not in thinking(tools=tools) + thinking(reasoning_wrap_up="")
    assert thinking(tools=tools, reasoning_wrap_up=" So.").endswith(" So.")


def test_a_model_that_ends_its_own_thinking_gets_no_wrap_up(server):
    choice = server.chat(reasoning_wrap_up="So.", logit_bias={CLOSE: 100}, max_tokens=12).choices[0]
    assert (choice.message.reasoning_content, choice.reasoning_end_reason) == (None, "model")


def test_markers_in_a_wrap_up_stay_text(server):
    text = "</think><|im_end|>"
    choice = server.chat(reasoning_wrap_up=text, max_tokens=40, **STEERED).choices[0]
    assert choice.message.reasoning_content.endswith(text) and EOS not in thoughts_of(choice)
    assert len(thoughts_of(choice)) == 32


def test_a_loop_is_ended_even_under_the_minimum_but_not_without_a_budget(server):
    before = server.metric("reasoning_ends_total", reason="loop")
    fields = {"reasoning_min_tokens": 320, "response_max_tokens": 3, "reasoning_wrap_up": WRAP_UP, **STEERED}
    with ThreadPoolExecutor() as threads:
        unguarded = threads.submit(
            server.complete, LOOPING, max_tokens=290, reasoning_max_tokens=-1, **fields
        )
        choice = server.complete(LOOPING, max_tokens=400, **fields).choices[0]
    assert (thought(unguarded.result()), unguarded.result().choices[0].reasoning_end_reason) == (290, None)
    assert choice.reasoning_end_reason == "loop" and choice.text.strip()
    assert choice.reasoning_content.count("check this again") > 30
    thoughts = thoughts_of(choice)
    looped_at = next(count for count in range(len(thoughts)) if ends_in_a_loop(thoughts[:count]))
    assert thoughts[looped_at:] == encoded(server, WRAP_UP)
    assert server.metric("reasoning_ends_total", reason="loop") == before + 1


@pytest.mark.parametrize("wish", [CLOSE, EOS])
@pytest.mark.parametrize("wait", [None, " But wait,"])
def test_wait_is_written_in_place_of_a_closer_that_comes_too_soon(server, wait, wish):
    reply = server.chat(
        reasoning_min_tokens=6,
        reasoning_wait=wait,
        logit_bias={wish: 100},
        max_tokens=12,
        return_token_ids=True,
    )
    assert thoughts_of(reply.choices[0]) == (encoded(server, wait or "Wait") * 6)[:6]
    assert reply.choices[0].reasoning_end_reason == "model" and reply.choices[0].message.content


def test_a_minimum_opens_the_block_even_under_a_grammar_and_yields_to_the_budget(server):
    reply = server.chat(
        reasoning_min_tokens=10**12,
        reasoning_max_tokens=4,
        chat_template_kwargs={"model_opens": True},
        logit_bias={OPEN: -100, CLOSE: 100},
        guided_choice=["yes", "no"],
        n=2,
    )
    assert thought(reply) == 8
    for choice in reply.choices:
        assert choice.reasoning_end_reason == "budget" and choice.message.content in ("yes", "no")


def test_a_deadline_counts_from_arrival_and_beats_the_minimum(server):
    fields = {"reasoning_min_tokens": 9, "reasoning_wrap_up": "So.", "max_tokens": 18, **STEERED}
    late, early = (server.chat(reasoning_max_seconds=seconds, **fields).choices[0] for seconds in (0, 3600))
    assert (late.reasoning_end_reason, late.message.reasoning_content) == ("deadline", "So.")
    assert (early.reasoning_end_reason, len(thoughts_of(early))) == ("budget", 13)


def test_a_deadline_before_the_block_opens_leaves_it_empty_and_is_reported(server):
    fields = STEERED | {"logit_bias": {OPEN: 100}, "reasoning_min_tokens": 9, "reasoning_wrap_up": "So."}
    choice = server.chat(
        reasoning_max_seconds=0, chat_template_kwargs={"model_opens": True}, **fields
    ).choices[0]
    assert choice.message.completion_token_ids[:4] == [OPEN, *CLOSER] and choice.message.content
    assert (choice.message.reasoning_content, choice.reasoning_end_reason) == (None, "deadline")


def test_a_deadline_ends_thinking_that_has_no_budget_and_the_tool_call_holds(server):
    choice = server.chat(
        reasoning_max_tokens=-1,
        reasoning_max_seconds=0.5,
        max_tokens=None,
        tools=[{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}],
        tool_choice="required",
        parallel_tool_calls=False,
        logit_bias=NEVER_CLOSE | {CALL: -100},
    ).choices[0]
    assert choice.reasoning_end_reason == "deadline"
    assert json.loads(choice.message.tool_calls[0].function.arguments) == {"a": 1}


def test_the_answer_alone_is_capped(server):
    fields = {"reasoning_max_tokens": 5, "response_max_tokens": 3}
    reply = server.chat(**fields, **STEERED)
    assert (thought(reply), reply.usage.completion_tokens, reply.choices[0].finish_reason) == (
        5,
        11,
        "length",
    )
    assert server.chat(**fields, logit_bias={NEWLINE: 100}).choices[0].message.content.strip()
    exact = server.chat(**fields, guided_regex="[0-9]{3}").choices[0]
    assert (len(exact.message.content), exact.finish_reason) == (3, "stop")


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("reasoning_min_tokens", -1),
        ("reasoning_max_seconds", -0.1),
        ("reasoning_max_seconds", True),
        ("reasoning_wrap_up", "1" * 129),
        ("reasoning_wait", ""),
        ("reasoning_wait", "\nWait"),
        ("response_max_tokens", 0),
    ],
)
def test_a_bad_field_is_named(server, field, value):
    with pytest.raises(openai.BadRequestError, match=field) as refusal:
        server.chat(**{field: value})
    assert refusal.value.param == field


def test_a_finished_request_is_logged_once_without_its_text(server):
    reply = server.chat("My secret is xyzzy.", reasoning_max_tokens=2, max_tokens=8, **STEERED)
    (line,) = wait_until(lambda: [line for line in server.log.splitlines() if reply.id in line])
    assert "length" in line and "8 generated (2 thinking)" in line and "xyzzy" not in server.log


def test_the_server_s_defaults_yield_to_the_request(thinking_model):
    flags = {
        "--reasoning-min-tokens": 2,
        "--reasoning-wait": "No",
        "--reasoning-wrap-up": "So.",
        "--reasoning-max-seconds": 0,
        "--response-max-tokens": 2,
    }
    arguments = [part for flag in flags.items() for part in flag]
    with Server(thinking_model, *arguments, "--no-reasoning-loop-guard") as server:

        def outcome(**fields):
            reply = server.chat(
                logit_bias={CLOSE: 100, EOS: -100}, enable_thinking=True, return_token_ids=True, **fields
            )
            choice = reply.choices[0]
            answered = choice.message.completion_token_ids[::-1].index(CLOSE) - 1
            return choice.message.reasoning_content, choice.reasoning_end_reason, answered

        patient = {"reasoning_max_seconds": 3600}
        assert outcome() == ("So.", "deadline", 2)
        assert outcome(reasoning_wrap_up="", response_max_tokens=3) == (None, "deadline", 3)
        assert outcome(**patient) == ("NoNo", "model", 2)
        assert outcome(**patient, reasoning_min_tokens=0) == (None, "model", 2)
        assert thought(server.complete("1, 2,", **patient, logit_bias={OPEN: -100})) == 0
        looped = server.complete(LOOPING, max_tokens=400, reasoning_max_tokens=290, **patient, **STEERED)
        assert (thought(looped), looped.choices[0].reasoning_end_reason) == (290, "budget")
