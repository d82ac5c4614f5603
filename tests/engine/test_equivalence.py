"""Same request and seed, same reply, whatever else the engine is doing."""

from fastdeploy_lite import LLM, SamplingParams
from tests.support.models import CLOSE, NEVER_CLOSE
from tests.support.server import user

STORY = "The lighthouse keeper counted the ships that passed, and wrote each name in a book. " * 15
CHATS = [
    user(STORY + "Who counted?"),
    user("Why is the sky blue?"),
    user(STORY + "What was written?"),
    user("Hi"),
]
COMMON = {"max_tokens": 60, "min_tokens": 60, "logprobs": 3}
PARAMS = [
    SamplingParams(**COMMON, temperature=0, reasoning_max_tokens=35, logit_bias=NEVER_CLOSE),
    SamplingParams(
        **COMMON,
        reasoning_effort="high",
        seed=1,
        top_p=0.9,
        n=2,
        frequency_penalty=0.5,
        logit_bias={CLOSE: 9},
    ),
    SamplingParams(
        **COMMON, seed=2, top_k=30, reasoning_max_tokens=1, repetition_penalty=1.2, prompt_logprobs=1
    ),
    SamplingParams(**COMMON, seed=3, reasoning_max_tokens=0, bad_words=["help you"]),
]


def contents(results):
    return [(result.choices, result.prompt_logprobs, result.usage.reasoning_tokens) for result in results]


def test_tokens_and_logprobs_are_bit_exact_alone_batched_chunked_cached_and_preempted(thinking_model):
    plain = LLM(
        thinking_model,
        enable_prefix_caching=False,
        max_num_batched_tokens=1024,
        max_num_seqs=1,
        speculative_config={"method": None},
    )
    alone = contents(plain.chat(CHATS, PARAMS))
    assert alone[0][2] == 35

    batched = LLM(thinking_model, max_num_batched_tokens=1024, block_size=64)
    assert contents(batched.chat(CHATS, PARAMS)) == alone
    cached = batched.chat(CHATS, PARAMS)
    assert cached[0].usage.cached_tokens >= 256
    assert contents(cached) == alone

    chunked = LLM(thinking_model, max_num_batched_tokens=7, cpu_threads=3, enable_prefix_caching=False)
    assert contents(chunked.chat(CHATS, PARAMS)) == alone

    for caching in (True, False):
        cramped = LLM(thinking_model, num_gpu_blocks_override=25, enable_prefix_caching=caching)
        assert contents(cramped.chat(CHATS, PARAMS)) == alone
        assert cramped._engine.resource_manager.stats().preemptions >= 2
