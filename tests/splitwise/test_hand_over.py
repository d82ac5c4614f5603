"""Prefill and decode nodes behind the real router."""

import itertools
import json
import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import psutil
import pytest
import zmq
from safetensors.torch import load_file, save_file

from tests.support.answer_now import ENDLESS_THOUGHT, answer_now
from tests.support.cluster import LEASE_SECONDS, assert_no_block_is_held, node, router_for
from tests.support.models import CALL, CLOSE, EOS, NEVER_CLOSE, OPEN, copy_model
from tests.support.server import joined, user, wait_until
from tests.support.traps import Trap

TOOLS = [
    {"type": "function", "function": {"name": "f", "parameters": {"properties": {"a": {"enum": [1, 2]}}}}}
]
SCORED = {"logprobs": True, "top_logprobs": 2, "return_token_ids": True}

_numbers = itertools.count()


def story(sentences=8):
    """One that no node has cached."""
    return (
        f"{next(_numbers)}. "
        + "The keeper counted the ships that passed the light. " * sentences
        + "Who counted?"
    )


def transfers(decode):
    return [decode.metric(f"kv_{kind}_blocks_total") for kind in ("pulled", "missed")]


def without_call_ids(reply):
    """Log-probabilities are fp32. The router rewrites them as doubles, and may change the last digit."""
    for choice in reply.choices:
        for entry in choice.logprobs.content if choice.logprobs else ():
            for scored in (entry, *entry.top_logprobs):
                scored.logprob = float(np.float32(scored.logprob))
        for entry in getattr(choice.logprobs, "reasoning_content", ()):
            for scored in (entry, *entry["top_logprobs"]):
                scored["logprob"] = float(np.float32(scored["logprob"]))
        for call in choice.message.tool_calls or []:
            call.id = ""
    return reply.choices, reply.usage.completion_tokens_details, reply.usage.completion_tokens


def lease(prefill, messages):
    body = {"messages": messages, "max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
    return prefill.http.post("/v1/chat/completions", json=body).json()["kv_transfer_params"]


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"enable_thinking": True},
        {"enable_thinking": True, "seed": 4, "temperature": 0.6, "top_p": 0.9, "n": 2},
        *({"reasoning_max_tokens": budget, "logit_bias": NEVER_CLOSE} for budget in (0, 1, 9)),
        {"guided_regex": "[a-z]{3} [0-9]", "reasoning_max_tokens": 3},
        {
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "a", "schema": {"enum": ["x", "y"]}},
            }
        },
        {
            "tools": TOOLS,
            "logit_bias": {CALL: 100},
            "max_tokens": 60,
            "reasoning_max_tokens": 2,
            "parallel_tool_calls": False,
        },
        {"max_tokens": 1},
        {"max_tokens": None, "max_completion_tokens": 9, "min_tokens": 9},
        {"enable_thinking": False, "logit_bias": {EOS: 100}},
        {"enable_thinking": False, "logit_bias": {EOS: 100}, "ignore_eos": True},
        {"chat_template_kwargs": {"model_opens": True}, "logit_bias": {OPEN: 100}},
        {"chat_template_kwargs": {"model_opens": True}, "logit_bias": {OPEN: 100}, "enable_thinking": True},
        {"logit_bias": {CLOSE: 100}, "enable_thinking": True},
        {"reasoning_min_tokens": 5, "reasoning_wait": "But wait", "logit_bias": {CLOSE: 100}},
        {"reasoning_wrap_up": " So.", "response_max_tokens": 2, "logit_bias": NEVER_CLOSE},
    ],
    ids=lambda fields: json.dumps(fields)[:70],
)
def test_a_disaggregated_reply_equals_the_mixed_one(server, prefill, decode, router, fields):
    text, (pulled, missed) = story(), transfers(decode)
    reply, expected = router.chat(text, **SCORED | fields), server.chat(text, **SCORED | fields)
    assert without_call_ids(reply) == without_call_ids(expected)
    assert transfers(decode)[0] >= pulled + 5 and transfers(decode)[1] == missed
    chunks = list(router.chat(text, stream=True, **fields))
    assert joined(chunks, "reasoning_content") == expected.choices[0].message.reasoning_content
    assert joined(chunks, "content") == (expected.choices[0].message.content or "")


def test_completions_and_other_routes_go_through(server, prefill, decode, router):
    prompts, (pulled, missed) = [story(), story()], transfers(decode)
    assert router.complete(prompts, logprobs=1).choices == server.complete(prompts, logprobs=1).choices
    assert transfers(decode) == [pulled + 10, missed]
    # Here the router rewrites the numbers, and may change their last digit as doubles. They are fp32.
    echoed = [each.complete(prompts[0], echo=True, logprobs=1).choices[0] for each in (router, server)]
    routed, direct = (np.float32(choice.logprobs.token_logprobs[1:]).tolist() for choice in echoed)
    assert routed == direct and echoed[0].text == echoed[1].text
    for bad in ({"guided_json": {"unevaluatedItems": False}}, {"reasoning_max_tokens": -5}):
        with pytest.raises(openai.BadRequestError):
            router.chat(story(), **bad)
    assert_no_block_is_held(prefill, decode)


def test_only_blocks_that_the_decode_node_lacks_are_pulled_and_the_lease_ends_at_once(
    prefill, decode, router
):
    assert_no_block_is_held(prefill)
    text = story(16)
    first = router.chat(text, max_tokens=1).usage.prompt_tokens
    pulled = transfers(decode)[0]
    second = router.chat(text + story(), max_tokens=1).usage.prompt_tokens
    assert 0 <= transfers(decode)[0] - pulled - ((second - 1) // 16 - first // 16) <= 1
    wait_until(lambda: not prefill.metric("kv_leases"), seconds=2.5)


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_the_first_token_may_end_the_reply_in_either_role(request, role):
    def outcome(**fields):
        reply = request.getfixturevalue(role).chat(enable_thinking=False, **fields)
        return (
            bool(reply.choices[0].message.content),
            reply.choices[0].finish_reason,
            reply.usage.completion_tokens,
        )

    assert outcome(logit_bias={EOS: 100}) == (False, "stop", 1)
    assert outcome(logit_bias={EOS: 100}, ignore_eos=True, max_tokens=3) == (False, "length", 3)
    assert outcome(max_tokens=1) == (True, "length", 1)


@pytest.fixture(scope="module")
def tiny(thinking_model):
    with node(
        thinking_model, "decode", "--num-gpu-blocks-override", 14, "--decode-reserve-tokens", 0
    ) as server:
        yield server


def test_prompts_that_arrive_together_but_do_not_fit_together_take_turns(server, tiny):
    """Each needs eight blocks. On a decode node, a wrong admission would show as a failure."""
    prompts = [list(range(start, start + 120)) for start in (1000, 2000)]
    assert tiny.complete(prompts, max_tokens=4).choices == server.complete(prompts, max_tokens=4).choices


def test_a_preempted_request_fails_on_a_decode_node_and_harms_no_other(server, prefill, tiny):
    def ask(client, seed, stream=False):
        reply = client.chat(
            f"{seed}. Tell me a story about a lighthouse.", stream=stream, seed=seed, **fields
        )
        return joined(list(reply), "content") if stream else reply.choices[0].message.content

    fields = {"temperature": 1, "max_tokens": 150, "ignore_eos": True, "reasoning_max_tokens": 5}
    alone = ask(server, 1)
    with router_for(prefill, tiny) as router:
        for stream in [False, True] * 6:  # more failures than would make a router drop the node
            before = tiny.metric("num_preemptions_total")
            with ThreadPoolExecutor() as threads:
                older = threads.submit(ask, router, 1)
                wait_until(lambda: tiny.metric("num_requests_running"))
                with pytest.raises(
                    openai.APIError, match=r"Request chatcmpl-\w+ .*not enough blocks"
                ) as failure:
                    ask(router, 2, stream)
                assert stream or failure.value.status_code == 500
                assert older.result() == alone
            assert tiny.metric("num_preemptions_total") == before + 1
        assert_no_block_is_held(prefill, tiny)
        assert ask(router, 2) == ask(server, 2)


def test_a_lease_that_is_never_pulled_expires_and_one_pulled_twice_is_harmless(server, prefill, decode):
    assert_no_block_is_held(prefill)
    messages, other = user(story()), user(story())
    stale = lease(prefill, messages)
    assert prefill.metric("kv_leases") == 1 and prefill.metric("gpu_cache_usage_perc") > 0
    assert_no_block_is_held(prefill)
    fresh, (pulled, missed) = lease(prefill, other), transfers(decode)
    assert decode.chat(messages, kv_transfer_params=stale).choices == server.chat(messages).choices
    assert transfers(decode)[0] == pulled and transfers(decode)[1] >= missed + 5
    assert decode.chat(other, kv_transfer_params=fresh).choices == server.chat(other).choices
    assert transfers(decode)[0] >= pulled + 5
    for replayed in (other, user(story())):
        assert decode.chat(replayed, kv_transfer_params=fresh).choices == server.chat(replayed).choices
    assert_no_block_is_held(prefill, decode)


def test_a_refused_call_ends_its_own_lease_and_no_other(prefill, decode):
    def refuse(**fields):
        with pytest.raises(openai.BadRequestError, match="keyword 'unevaluatedItems'"):
            decode.chat(refused, guided_json={"unevaluatedItems": False}, **fields)

    kept, refused = user(story()), user(story())
    refuse()  # so that no lease waits for the compiler to start
    assert_no_block_is_held(prefill)
    # Left to expire, the older would go first.
    older, newer = lease(prefill, kept), lease(prefill, refused)
    refuse(kv_transfer_params=newer)
    wait_until(lambda: prefill.metric("kv_leases") < 2)
    pulled = transfers(decode)[0]
    decode.chat(kept, kv_transfer_params=older, max_tokens=1)
    assert transfers(decode)[0] >= pulled + 5


def test_answer_now_passes_the_prefill_node_and_reaches_the_decode_node(prefill, router):
    stream = router.chat(story(), stream=True, **ENDLESS_THOUGHT)
    reply_id = next(stream).id
    assert answer_now(prefill, reply_id).json() == {"id": reply_id, "running": False}
    assert answer_now(router, reply_id).json() == {"id": reply_id, "running": True}
    assert "client" in [getattr(chunk.choices[0], "reasoning_end_reason", None) for chunk in stream]
    assert answer_now(router, reply_id).status_code == 404


def test_a_deadline_counts_the_time_since_the_prefill_node_got_the_call(prefill, decode):
    def end_reason(shift_ms):
        messages = user(story())
        params = lease(prefill, messages)
        params["arrived_ms"] += shift_ms
        fields = {"reasoning_max_seconds": 600, "logit_bias": NEVER_CLOSE, "max_tokens": 6}
        return decode.chat(messages, kv_transfer_params=params, **fields).choices[0].reasoning_end_reason

    assert [end_reason(shift) for shift in (0, -600_000, 10**400)] == ["budget", "deadline", "budget"]


def test_a_pickle_on_the_transfer_port_is_not_opened(prefill, decode, router, tmp_path):
    (port,) = [
        link.laddr.port for link in prefill.engine.net_connections() if link.status == psutil.CONN_LISTEN
    ]
    with zmq.Context() as context, context.socket(zmq.DEALER) as stranger:
        stranger.connect(f"tcp://127.0.0.1:{port}")
        for signature in (b"", bytes(32)):
            stranger.send(signature + pickle.dumps(Trap(tmp_path / "sprung")))
    pulled = decode.metric("kv_pulled_blocks_total")
    router.chat("A stranger has just knocked. " * 8, max_tokens=2)
    assert decode.metric("kv_pulled_blocks_total") > pulled and not (tmp_path / "sprung").exists()


def test_another_prompt_s_ticket_or_a_made_up_one_gives_no_blocks(server, prefill, decode):
    real = lease(prefill, user(story()))["ticket"]
    for params in (
        {"ticket": real},
        {"ticket": real[:-2] + "00"},
        {"ticket": 7},
        {"remote_host": "127.0.0.1"},
        None,
    ):
        messages, pulled = user(story()), transfers(decode)[0]
        assert decode.chat(messages, kv_transfer_params=params).choices == server.chat(messages).choices
        assert transfers(decode)[0] == pulled


@pytest.mark.parametrize("difference", ["weights", "dtype", "block size", "key", "peers"])
def test_a_peer_that_does_not_match_gives_no_blocks(thinking_model, prefill, tmp_path, difference):
    model = thinking_model
    if difference == "weights":
        model = copy_model(thinking_model, tmp_path)
        weights = load_file(model / "model.safetensors")
        weights["model.layers.3.self_attn.k_proj.weight"] *= 2
        (model / "model.safetensors").unlink()
        save_file(weights, model / "model.safetensors")
    flags = {
        "dtype": ["--quantization", "wint8"],
        "block size": ["--block-size", 32],
        "peers": ["--prefill-peers", "127.0.0.2/31"],
    }.get(difference, [])
    env = {"FD_TRANSFER_KEY": "other"} if difference == "key" else {}
    with node(model, "decode", "--no-enable-prefix-caching", *flags, env=env) as other:
        messages = user(story())
        assert (
            other.chat(messages, kv_transfer_params=lease(prefill, messages)).choices
            == other.chat(messages).choices
        )
        assert transfers(other)[0] == 0 < transfers(other)[1]
        assert_no_block_is_held(prefill, other)


def test_the_prefill_node_dies_mid_transfer_while_other_streams_go_on(server, thinking_model, decode):
    with node(thinking_model, "prefill") as doomed, ThreadPoolExecutor() as threads:
        messages = user(story(100))
        ticket = lease(doomed, messages)
        doomed.engine.suspend()
        reply = threads.submit(decode.chat, messages, kv_transfer_params=ticket)
        wait_until(lambda: decode.metric("num_requests_running"))
        assert decode.chat("Hi", max_tokens=4).usage.completion_tokens == 4 and not reply.done()
        doomed.engine.kill()
        assert reply.result(30).choices == server.chat(messages).choices
    assert_no_block_is_held(decode)


def test_the_decode_node_dies(thinking_model, prefill):
    with node(thinking_model, "decode") as doomed, router_for(prefill, doomed) as router:
        stream = router.chat(story(), stream=True, max_tokens=1000, ignore_eos=True)
        next(stream)
        doomed.engine.kill()
        with pytest.raises(openai.APIError, match="engine was killed"):
            list(stream)
        doomed.process.wait(30)
        with pytest.raises(openai.InternalServerError):
            router.chat(story())
        assert_no_block_is_held(prefill)


@pytest.mark.parametrize("stage", ["prefill", "transfer", "decode"])
def test_a_client_may_leave_at_any_stage(prefill, decode, router, stage):
    messages, finished = user(story(150)), decode.metric("request_success_total")
    body, target = {"model": "default", "messages": messages, "max_tokens": 300, "ignore_eos": True}, router
    if stage == "transfer":
        body["kv_transfer_params"], target = lease(prefill, messages), decode
        prefill.engine.suspend()
    try:
        with target.send(body):
            wait_until(lambda: (prefill if stage == "prefill" else decode).metric("num_requests_running"))
            time.sleep(0.2 * (stage == "decode"))
        assert_no_block_is_held(decode)
    finally:
        prefill.engine.resume()
    assert_no_block_is_held(prefill, decode)
    assert decode.metric("request_success_total") == finished


@pytest.fixture(scope="module")
def small(thinking_model):
    with node(thinking_model, "decode", "--num-gpu-blocks-override", 60, "--max-num-seqs", 16) as server:
        yield server


def test_a_burst_queues_on_a_decode_node_instead_of_failing(prefill, small):
    with router_for(prefill, small) as router, ThreadPoolExecutor(24) as threads:
        replies = threads.map(
            lambda text: router.chat(text, max_tokens=90, ignore_eos=True), map(story, [1] * 24)
        )
        assert {reply.usage.completion_tokens for reply in replies} == {90}
    assert not small.metric("num_preemptions_total")


def test_a_queued_request_keeps_its_lease(prefill, thinking_model):
    with node(thinking_model, "decode", "--max-num-seqs", 1) as decode, ThreadPoolExecutor() as threads:
        with decode.chat(stream=True, max_tokens=8000, ignore_eos=True, reasoning_max_tokens=0):
            wait_until(lambda: decode.metric("num_requests_running"))
            messages, (_, missed) = user(story()), transfers(decode)
            queued = threads.submit(decode.chat, messages, kv_transfer_params=lease(prefill, messages))
            time.sleep(LEASE_SECONDS + 1)
            assert not queued.done()
        queued.result()
        assert transfers(decode)[0] >= 5 and transfers(decode)[1] == missed
