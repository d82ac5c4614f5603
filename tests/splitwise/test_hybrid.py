"""The hand-over of recurrent state and of an MTP head's cache."""

import pytest

from tests.scripts.test_soak import soak
from tests.splitwise.test_hand_over import SCORED, lease, story, transfers, without_call_ids
from tests.support.cluster import assert_no_block_is_held, node, router_for
from tests.support.server import Server, user


@pytest.fixture(scope="module")
def nodes(hybrid_model):
    """The prefill node keeps no prefixes and makes no drafts, and must still hand everything over."""
    plain = "--no-enable-prefix-caching", "--speculative-config", '{"method": null}'
    with (
        node(hybrid_model, "prefill", *plain) as prefill,
        node(hybrid_model, "decode", "--num-gpu-blocks-override", 60) as decode,
        router_for(prefill, decode) as router,
    ):
        yield prefill, decode, router


@pytest.fixture(scope="module")
def mixed(hybrid_model):
    with Server(hybrid_model, "--num-gpu-blocks-override", 26, "--num-state-snapshots", 6) as server:
        yield server


@pytest.mark.parametrize(
    "fields", [{}, {"n": 3, "seed": 1, "temperature": 1, "reasoning_max_tokens": 9}], ids=str
)
def test_a_disaggregated_reply_equals_the_mixed_one(mixed, nodes, fields):
    prefill, decode, router = nodes
    text, (pulled, missed) = story(), transfers(decode)
    reply, expected = router.chat(text, **SCORED | fields), mixed.chat(text, **SCORED | fields)
    assert without_call_ids(reply) == without_call_ids(expected)
    assert transfers(decode) == [pulled + (reply.usage.prompt_tokens - 1) // 16, missed]
    assert_no_block_is_held(prefill, decode)


def test_blocks_without_the_state_after_them_are_computed_again(mixed, nodes):
    prefill, decode, _ = nodes
    text, (pulled, _) = story(), transfers(decode)
    reply = decode.chat(text, **SCORED, kv_transfer_params=lease(prefill, user(text + story())))
    assert without_call_ids(reply) == without_call_ids(mixed.chat(text, **SCORED))
    assert transfers(decode)[0] == pulled


def test_the_soak(mixed, nodes):
    prefill, decode, router = nodes
    assert "decode node" not in soak(mixed.url) and mixed.metric("num_preemptions_total")
    soak(router.url, "--nodes", prefill.url, decode.url)
