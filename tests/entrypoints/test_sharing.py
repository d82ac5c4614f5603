"""Calls that share a server neither starve nor see each other."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from fastdeploy_lite import LLM, SamplingParams
from tests.support.server import Server, user, wait_until

LONG = {"max_tokens": 1500, "ignore_eos": True}


@pytest.fixture(scope="module")
def narrow(plain_model):
    with Server(plain_model, "--max-num-seqs", 2) as server:
        yield server


def test_a_small_call_passes_one_with_many_choices_and_changes_none(narrow):
    fields = {"n": 3, "seed": 1, "temperature": 1, "max_tokens": 150, "ignore_eos": True}
    expected, before = narrow.complete("Once", **fields).choices, narrow.metric("num_preemptions_total")
    with ThreadPoolExecutor() as threads:
        many = threads.submit(narrow.complete, "Once", **fields)
        wait_until(lambda: narrow.metric("num_requests_running") == 2)
        assert narrow.complete("1, 2, 3,", max_tokens=2).choices[0].text == " 4"
        assert not many.done() and many.result().choices == expected
    assert narrow.metric("num_preemptions_total") == before + 1


@pytest.mark.parametrize("route", ["chat/completions", "messages"])
def test_a_lower_priority_number_goes_first(narrow, route):
    with narrow.complete("a", stream=True, **LONG), narrow.complete("b", stream=True, **LONG):
        wait_until(lambda: narrow.metric("num_requests_running") == 2)
        before = narrow.metric("num_preemptions_total")
        body = {"messages": user("Hi"), "max_tokens": 2, "priority": -1}
        assert narrow.http.post(f"/v1/{route}", json=body).status_code == 200
        assert narrow.metric("num_preemptions_total") == before + 1
    wait_until(lambda: not narrow.metric("num_requests_running"))


def test_only_requests_with_one_salt_share_a_prefix(narrow):
    def cached(salt):
        reply = narrow.chat("The secret plan is this. " * 9, max_tokens=1, cache_salt=salt)
        return bool(reply.usage.prompt_tokens_details.cached_tokens)

    assert [cached(salt) for salt in ("ann", "bo", "ann", "bö")] == [False, False, True, False]
    unsalted = narrow.chat("The secret plan is this. " * 9, max_tokens=1).usage.prompt_tokens_details
    assert unsalted.cached_tokens <= 32  # the template's own start, from other tests


@pytest.mark.parametrize(
    "fields", [{"cache_salt": ""}, {"cache_salt": 5}, {"priority": 2**70}, {"priority": 0.5}]
)
def test_a_bad_salt_or_priority_is_a_400(narrow, fields):
    with pytest.raises(openai.BadRequestError, match=next(iter(fields))):
        narrow.chat(**fields)


@pytest.mark.parametrize("caching", [True, False])
def test_a_prompt_is_scored_once_for_all_its_choices(plain_model, caching):
    llm = LLM(plain_model, max_num_batched_tokens=16, enable_prefix_caching=caching)
    runner, scored = llm._engine._runner, []
    forward = runner.forward
    runner.forward = lambda plan: (scored.extend(len(range(*s.scored)) for s in plan.spans), forward(plan))
    prompts = [list(range(start, start + 40)) for start in (100, 200)]
    results = llm.generate(prompts, SamplingParams(n=3, max_tokens=2, prompt_logprobs=1))
    assert sum(scored) == 2 * 39
    alone = llm.generate(prompts, SamplingParams(max_tokens=2, prompt_logprobs=1))
    assert [each.prompt_logprobs for each in results] == [each.prompt_logprobs for each in alone]


def test_every_choice_echoes_the_scores(narrow):
    choices = narrow.complete("One two three four", n=3, echo=True, logprobs=1, max_tokens=1).choices
    assert len(choices[0].logprobs.tokens) == 5 and all(
        each.logprobs == choices[0].logprobs for each in choices
    )
