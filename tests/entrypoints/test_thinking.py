from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.models import CLOSE, CLOSER, EOS, NEVER_CLOSE, NEWLINE, OPEN, TURN_START
from tests.support.server import Server, joined, thought, user

MODEL_OPENS = {"model_opens": True}
ON = {"enable_thinking": True}


def tokens_of(reply):
    return reply.choices[0].message.completion_token_ids


def test_the_probe_is_logged(server):
    assert f"think_end_id={CLOSE}" in server.log


@pytest.mark.parametrize("opens", ["template", "model"])
@pytest.mark.parametrize("budget", [1, 2, 17])
def test_thinking_stops_exactly_at_the_budget(server, budget, opens):
    reply = server.chat(
        reasoning_max_tokens=budget,
        logit_bias=NEVER_CLOSE | {OPEN: 100},
        chat_template_kwargs=MODEL_OPENS if opens == "model" else {},
        return_token_ids=True,
    )
    choice, tokens, first = reply.choices[0], tokens_of(reply), int(opens == "model")
    assert thought(reply) == budget and tokens[first + budget :][:3] == CLOSER
    assert tokens.count(OPEN) == first and reply.usage.completion_tokens == len(tokens) == 24
    assert choice.reasoning_end_reason == "budget"
    for text, part in [
        (choice.message.reasoning_content, tokens[first : first + budget]),
        (choice.message.reasoning, tokens[first : first + budget]),
        (choice.message.content, tokens[first + budget + 3 :]),
    ]:
        assert text == server.http.post("/detokenize", json={"tokens": part}).json()["prompt"].lstrip()


BASIC_REQUESTS = [
    ({"chat_template_kwargs": {"enable_thinking": True}, "max_tokens": None}, True),
    ({"max_tokens": 20, "reasoning_max_tokens": 5}, True),
    ({"reasoning_max_tokens": None, "max_tokens": None}, True),
    ({"reasoning_max_tokens": None, "max_tokens": 20, "chat_template_kwargs": ON}, True),
    ({"chat_template_kwargs": {"enable_thinking": False}}, False),
]


def assert_answers(reply, thinks):
    message = reply.choices[0].message
    assert message.content
    assert message.reasoning_content if thinks else message.reasoning_content is None


@pytest.mark.parametrize(("fields", "thinks"), BASIC_REQUESTS)
def test_the_four_basic_requests(server, fields, thinks):
    assert_answers(server.chat("What is 2 + 2?", **fields), thinks)


def test_budgets_mixed_in_one_batch_do_not_affect_each_other(server):
    def ask(budget):
        return server.chat(reasoning_max_tokens=budget, logit_bias=NEVER_CLOSE, max_tokens=40, **ON)

    budgets = [0, 1, 13, None, -1] * 2
    with ThreadPoolExecutor(len(budgets)) as threads:
        replies = list(threads.map(ask, budgets))
    assert [thought(reply) for reply in replies] == [0, 1, 13, 32, 40] * 2
    assert [reply.choices for reply in replies[:5]] == [ask(budget).choices for budget in budgets[:5]]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"max_tokens": 30, **ON}, 24),
        ({"max_tokens": 30, "thinking": {"type": "enabled"}}, 24),
        ({"max_tokens": 30, "reasoning": {"enabled": True}}, 24),
        ({"max_tokens": 30, "reasoning_max_seconds": 3600}, 24),
        ({"max_tokens": 30}, 0),
        ({"max_tokens": 70, "response_max_tokens": 3}, 56),
        ({"max_tokens": 10, "reasoning_max_tokens": 10**12}, 5),
        ({"max_tokens": 10, "reasoning_max_tokens": 10, "chat_template_kwargs": MODEL_OPENS}, 4),
        ({"max_tokens": 6, **ON}, 1),
        ({"max_tokens": 5, **ON}, 0),
        ({"max_tokens": 2, **ON}, 0),
        ({"max_tokens": 1}, 0),
        ({"max_tokens": 99, "max_completion_tokens": 20, "reasoning_effort": "medium"}, 10),
        ({"max_tokens": 20, "reasoning": {"effort": "low"}}, 4),
        ({"max_tokens": 20, "reasoning_effort": "minimal"}, 2),
        ({"max_tokens": 30, "reasoning_effort": "high"}, 24),
        ({"max_tokens": 120, "reasoning_effort": "xhigh"}, 114),
        ({"reasoning_effort": "none", "reasoning_max_tokens": 3}, 3),
        ({"reasoning_effort": "high", "thinking_token_budget": 3}, 3),
        ({"thinking_budget": 3, "reasoning_max_tokens": 3}, 3),
        ({"thinking": {"type": "enabled", "budget_tokens": 3}}, 3),
        ({"reasoning": {"max_tokens": 3}}, 3),
        ({"chat_template_kwargs": {"thinking_budget": 3}}, 3),
        ({"custom_params": {"thinking_budget": 3}}, 3),
    ],
)
def test_the_budget_is_settled_so_that_there_is_an_answer(server, fields, expected):
    reply = server.chat(logit_bias=NEVER_CLOSE | {OPEN: 100}, **fields)
    assert thought(reply) == expected and reply.choices[0].message.content.strip()
    assert (reply.choices[0].message.reasoning_content is None) == (expected == 0)


def test_max_tokens_is_capped_to_the_context_before_the_budget_is_settled(server):
    prompt = [100] * 2017 + [OPEN]
    reply = server.complete(prompt, max_tokens=5000, logit_bias=NEVER_CLOSE)
    assert (reply.usage.completion_tokens, thought(reply)) == (30, 24) and reply.choices[0].text


@pytest.mark.parametrize(
    "off",
    [
        {"reasoning_max_tokens": 0},
        {"reasoning_effort": "none"},
        {"enable_thinking": False, "reasoning_max_tokens": 9},
        {"thinking": {"type": "disabled"}},
        {"reasoning": {"enabled": False}},
    ],
)
def test_turning_thinking_off_closes_the_block_in_the_prompt(server, off):
    reply = server.chat(logit_bias={OPEN: 100, CLOSE: 100}, return_token_ids=True, **off)
    assert reply.choices[0].message.prompt_token_ids[-2:] == [CLOSE, NEWLINE]
    assert not {OPEN, CLOSE} & set(tokens_of(reply)) and reply.choices[0].message.reasoning_content is None


@pytest.mark.parametrize(
    ("variables", "added"),
    [({}, "\n</think>\n"), (MODEL_OPENS, "<think>\n\n</think>\n")],
    ids=["open", "unopened"],
)
def test_a_derived_budget_of_zero_closes_the_block_after_what_the_template_rendered(server, variables, added):
    asked = {"messages": user("Hi"), "chat_template_kwargs": variables}
    rendered = server.http.post("/tokenize", json=asked).json()["tokens"]
    fields = {"max_tokens": 2, "logit_bias": {OPEN: 100, EOS: 99}, "return_token_ids": True}
    choice = server.chat(**asked, **fields).choices[0]
    prompt = choice.message.prompt_token_ids
    assert prompt[: len(rendered)] == rendered
    assert server.http.post("/detokenize", json={"tokens": prompt[len(rendered) :]}).json()["prompt"] == added
    assert choice.message.content.strip() and choice.message.reasoning_content is None
    chunks = server.chat(**asked, **fields, stream=True)
    reasons = [getattr(chunk.choices[0], "reasoning_end_reason", None) for chunk in chunks]
    assert [choice.reasoning_end_reason] == list(filter(None, reasons)) == ["budget"]


@pytest.mark.parametrize(
    ("prompt", "fields", "expected"),
    [
        ("Why?\n", {"max_tokens": 5}, [OPEN, *CLOSER]),
        ("<|im_start|>assistant\n", {"max_tokens": 5, "enable_thinking": False}, [OPEN, *CLOSER]),
        ("Why?\n", {"max_tokens": 4}, []),
    ],
)
def test_a_raw_prompt_s_model_may_write_an_empty_block_if_there_is_room(server, prompt, fields, expected):
    choice = server.complete(prompt, logit_bias={OPEN: 100}, return_token_ids=True, **fields).choices[0]
    tokens = choice.completion_token_ids
    assert tokens[: len(expected)] == expected and OPEN not in tokens[len(expected) :] and choice.text.strip()
    assert choice.reasoning_end_reason == ("budget" if expected else None)


@pytest.mark.parametrize("fields", [{"reasoning_max_tokens": 2}, {"enable_thinking": False}], ids=str)
def test_no_answer_has_a_hidden_token_unless_it_is_a_stop(server, fields):
    fields = fields | {
        "logit_bias": NEVER_CLOSE | {TURN_START: 100},
        "max_tokens": 9,
        "return_token_ids": True,
    }
    reply = server.chat(**fields)
    assert TURN_START not in tokens_of(reply)[thought(reply) :] and reply.choices[0].message.content.strip()
    stopped = server.chat(**fields, stop_token_ids=[TURN_START])
    assert tokens_of(stopped)[-1] == TURN_START


def test_a_reply_has_one_block_however_much_the_model_wants_markers(server):
    for bias in ({OPEN: 100, CLOSE: 60}, {OPEN: 60, CLOSE: 100}):
        reply = server.chat(
            chat_template_kwargs=MODEL_OPENS | ON, logit_bias=bias, max_tokens=8, return_token_ids=True
        )
        opener, closer, *answer = tokens_of(reply)
        assert (opener, closer) == (OPEN, CLOSE) and answer and not {OPEN, CLOSE} & set(answer)


def test_end_of_text_closes_thinking_and_waits_for_an_answer(server):
    reply = server.chat(logit_bias={EOS: 100}, return_token_ids=True, **ON)
    choice = reply.choices[0]
    assert (tokens_of(reply)[0], tokens_of(reply)[-1]) == (CLOSE, EOS)
    assert (choice.reasoning_end_reason, choice.finish_reason) == (
        "model",
        "stop",
    ) and choice.message.content.strip()


def test_under_ignore_eos_end_of_text_is_a_thought_like_any_other(server):
    reply = server.chat(logit_bias={EOS: 100}, ignore_eos=True, reasoning_max_tokens=3, return_token_ids=True)
    assert tokens_of(reply)[:6] == [EOS, EOS, EOS, *CLOSER] and reply.choices[0].finish_reason == "length"


def test_a_model_that_wants_only_whitespace_still_answers(server):
    choice = server.chat(logit_bias={NEWLINE: 100}, max_tokens=8, **ON).choices[0]
    assert choice.message.reasoning_content == "" and choice.message.content.strip()


def test_a_wide_space_in_two_tokens_is_not_an_answer(server):
    halves = server.http.post("/tokenize", json={"prompt": "\u2003"}).json()["tokens"]
    reply = server.chat(logit_bias={EOS: 100} | dict.fromkeys(halves, 60), return_token_ids=True, **ON)
    assert len(halves) == 2 and tokens_of(reply)[:4] == [CLOSE, NEWLINE, *halves]
    assert reply.choices[0].message.content.strip()


def test_a_model_may_decline_to_think_whatever_earlier_turns_did(server):
    history = [*user("Hi"), {"role": "assistant", "content": "<think>never closed"}, *user("Why <think>?")]
    reply = server.chat(history, chat_template_kwargs=MODEL_OPENS | ON, logit_bias={OPEN: -100, CLOSE: 100})
    assert (
        thought(reply) == 0
        and reply.choices[0].reasoning_end_reason is None
        and reply.choices[0].message.content
    )


@pytest.mark.parametrize(
    ("final", "expected"),
    [
        ({"content": "<think>\nThe sky is"}, 4),
        ({"content": None, "reasoning_content": "The sky is"}, 4),
        ({"content": "<think>\nLight.</think>The sky is"}, 0),
        ({"content": "The sky is"}, 0),
    ],
)
def test_a_continued_message_resumes_in_its_phase(server, final, expected):
    messages = [*user("What colour is the sky?"), {"role": "assistant", **final}]
    reply = server.chat(
        messages, continue_final_message=True, reasoning_max_tokens=4, logit_bias=NEVER_CLOSE | {OPEN: 100}
    )
    message = reply.choices[0].message
    assert thought(reply) == expected and (message.reasoning_content or message.content).startswith(" ")


@pytest.mark.parametrize(
    ("prompt", "bias", "expected"),
    [
        ("Q: Why?\n<think>\n", {}, 4),
        ("Q: Why?\n<think>\nBecause", {}, 4),
        ("Q: Why?\n", {OPEN: 100}, 4),
        ("<think>a</think>b\nQ: Why?\n", {OPEN: 100}, 4),
        ("Q: Why?\n", {OPEN: -100}, 0),
        ("<think>a</think>\n", {OPEN: 100}, 0),
        ("<think>a<|im_end|>Q: Why?\n", {OPEN: -100}, 0),
    ],
)
def test_completions_think_too(server, prompt, bias, expected):
    fields = {"reasoning_max_tokens": 4, "logit_bias": NEVER_CLOSE | bias}
    reply, chunks = server.complete(prompt, **fields), list(server.complete(prompt, stream=True, **fields))
    choice = reply.choices[0]
    assert thought(reply) == expected and choice.text.strip() and "think>" not in choice.text
    assert (joined(chunks, "text"), joined(chunks, "reasoning_content")) == (
        choice.text,
        choice.reasoning_content,
    )


@pytest.mark.parametrize(
    "off",
    [
        {"reasoning_max_tokens": 0},
        {"reasoning_effort": "none"},
        {"enable_thinking": False},
        {"chat_template_kwargs": {"enable_thinking": False}},
    ],
    ids=str,
)
def test_with_thinking_off_an_open_block_is_closed_at_once_and_another_cannot_open(server, off):
    fields = {"logit_bias": NEVER_CLOSE | {OPEN: 100}, "max_tokens": 8, "return_token_ids": True}
    opened, unopened = server.complete(["Why?\n<think>\n", "Why?\n"], **fields, **off).choices
    assert opened.completion_token_ids[:3] == CLOSER and OPEN not in unopened.completion_token_ids


def test_two_different_budgets_are_refused(server):
    with pytest.raises(openai.BadRequestError, match="reasoning_max_tokens and thinking_budget disagree"):
        server.chat(reasoning_max_tokens=3, thinking_budget=4)


def test_the_server_s_defaults_yield_to_the_request(thinking_model):
    flags = [
        "--reasoning_max_tokens",
        17,
        "--reasoning-effort-base=30",
        "--reasoning-answer-reserve=0",
        "--enable-reasoning",
        "--reasoning-parser",
        "qwen3",
    ]
    with Server(thinking_model, *flags, "--max-model-len", 64) as server:
        asked = [
            {},
            {"max_tokens": 20},
            {"reasoning_max_tokens": 19},
            {"max_tokens": None, "reasoning_effort": "low"},
        ]
        assert [thought(server.chat(logit_bias=NEVER_CLOSE, **fields)) for fields in asked] == [17, 15, 19, 6]


def test_a_plain_model_ignores_the_thinking_fields(plain_model):
    with Server(plain_model) as server:
        assert "cannot reason" in server.log
        reply = server.chat(
            reasoning_max_tokens=2,
            enable_thinking=True,
            reasoning_min_tokens=2,
            reasoning_wrap_up="So.",
            reasoning_max_seconds=0,
        )
        assert reply.choices == server.chat().choices
        assert server.chat(response_max_tokens=2).usage.completion_tokens == 2
        assert reply.choices[0].message.content and reply.choices[0].message.reasoning_content is None
