"""Recurrent state under everything that the engine does to a request. The weights are random."""

import random
from pydoc_data.topics import topics

import pytest

from fastdeploy_lite import LLM, SamplingParams
from fastdeploy_lite.errors import StartupError
from fastdeploy_lite.model_executor.guided_decoding.grammar import Grammar
from fastdeploy_lite.worker.cpu_model_runner import CPUModelRunner
from tests.engine.test_equivalence import CHATS, PARAMS, contents
from tests.spec_decode.test_speculation import BOUNDARIES, CARS
from tests.support.models import NEVER_CLOSE
from tests.support.server import user

NO_DRAFTS = {"speculative_config": {"method": None}}
MANUAL = " ".join(topics["execmodel"].split())


@pytest.fixture(scope="module")
def alone(hybrid_model):
    return LLM(
        hybrid_model, enable_prefix_caching=False, max_num_batched_tokens=1024, max_num_seqs=1, **NO_DRAFTS
    )


@pytest.fixture(scope="module")
def expected(alone):
    return contents(alone.chat(CHATS + CARS, PARAMS + BOUNDARIES))


@pytest.mark.parametrize(
    "options",
    [
        {"block_size": 64, **NO_DRAFTS},
        {"max_num_batched_tokens": 7, "cpu_threads": 3, "num_state_snapshots": 2},
        {"num_gpu_blocks_override": 25, "speculative_config": {"method": "mtp"}},
        {
            "num_gpu_blocks_override": 25,
            "speculative_config": {"method": "model", "num_speculative_tokens": 3},
        },
        {"num_gpu_blocks_override": 25, "enable_prefix_caching": False},
    ],
    ids=str,
)
def test_replies_are_bit_exact_batched_chunked_cached_drafted_and_preempted(
    hybrid_model, expected, eager_drafts, options
):
    llm = LLM(hybrid_model, **options)
    for _ in range(2):
        results = llm.chat(CHATS + CARS, PARAMS + BOUNDARIES)
        assert contents(results) == expected
    stats = llm._engine.stats()
    if "block_size" in options:
        assert results[0].usage.cached_tokens >= 256
    else:
        assert stats.drafts > stats.accepted_drafts > 0
    assert bool(stats.preemptions) == ("num_gpu_blocks_override" in options)
    snapshots = llm._engine.resource_manager.snapshots.pool
    assert snapshots.free == snapshots.size


def test_picks_that_a_grammar_puts_off_change_no_reply(hybrid_model, expected, eager_drafts, monkeypatch):
    rng = random.Random(0)
    monkeypatch.setattr(Grammar, "has_time", property(lambda _: rng.random() < 0.7))
    assert contents(LLM(hybrid_model).chat(CARS, BOUNDARIES)) == expected[len(CHATS) :]


def test_a_second_turn_starts_near_the_end_of_what_it_shares_with_the_first(hybrid_model, alone):
    """The template drops the thinking, so the turns part just before the end of the first prompt."""
    llm, messages = LLM(hybrid_model, num_state_snapshots=8, **NO_DRAFTS), user(MANUAL[:3000])
    thinks = SamplingParams(max_tokens=1400, reasoning_max_tokens=1380, seed=0, logit_bias=NEVER_CLOSE)
    (first,) = llm.chat([messages], thinks)
    messages += [{"role": "assistant", "content": first.outputs.text}, *user("Go on.")]
    brief = SamplingParams(max_tokens=5, seed=0, logprobs=1, reasoning_max_tokens=2)
    second = llm.chat([messages], brief)
    assert contents(second) == contents(alone.chat([messages], brief))
    assert first.usage.prompt_tokens - second[0].usage.cached_tokens < 16 + 8


def test_the_default_slots_shrink_to_the_memory_and_those_asked_for_must_fit(hybrid_model, monkeypatch):
    monkeypatch.setattr(CPUModelRunner.MEMORY, "free_bytes", lambda _: 16 * 10**6)
    assert 1 < LLM(hybrid_model)._engine.limits.slots < 32
    with pytest.raises(StartupError, match=r"Recurrent state for 500 replies .* Lower --max-num-seqs"):
        LLM(hybrid_model, max_num_seqs=500)
