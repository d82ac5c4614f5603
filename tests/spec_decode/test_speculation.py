"""Drafts change no reply, and each source's are accepted."""

import random

import pytest

from fastdeploy_lite import LLM, GuidedDecodingParams, SamplingParams
from fastdeploy_lite.model_executor.guided_decoding.grammar import Grammar
from fastdeploy_lite.spec_decode import speculator
from fastdeploy_lite.worker.cpu_model_runner import CPUModelRunner
from tests.engine.test_equivalence import CHATS, PARAMS, contents
from tests.support.models import NEVER_CLOSE
from tests.support.server import user, wait_until

CAR = {
    "type": "object",
    "properties": {
        "name_of_the_manufacturer": {"type": "string", "maxLength": 12},
        "doors": {"enum": [2, 4]},
    },
    "required": ["name_of_the_manufacturer", "doors"],
}
WRAP_UP = "\n\nZebras juggle seven purple umbrellas."
THINKS = {"max_tokens": 60, "logprobs": 1, "seed": 5, "temperature": 0.7, "logit_bias": NEVER_CLOSE}
SCHEMA = SamplingParams(**THINKS, reasoning_max_tokens=5, guided_decoding=GuidedDecodingParams(json=CAR))
WRAPPED = SamplingParams(**THINKS, reasoning_max_tokens=30, reasoning_wrap_up=WRAP_UP, response_max_tokens=3)
BOUNDARIES = [
    SCHEMA,
    WRAPPED,
    SamplingParams(
        **THINKS, reasoning_max_tokens=3, guided_decoding=GuidedDecodingParams(regex=r"[a-z ]{20}!")
    ),
    SamplingParams(**THINKS, reasoning_max_tokens=9, stop=[" the", " a "]),
    *(
        SamplingParams(**THINKS | {"max_tokens": 12 + budget}, reasoning_max_tokens=budget)
        for budget in (4, 6, 11)
    ),
]
CARS = [user("Describe a car.")] * len(BOUNDARIES)


@pytest.fixture(scope="module")
def plain(thinking_model):
    return LLM(thinking_model, speculative_config={"method": None})


def test_drafts_change_no_token_or_logprob(thinking_model, plain, eager_drafts):
    drafted = LLM(
        thinking_model, num_gpu_blocks_override=25, speculative_config={"num_speculative_tokens": 4}
    )
    for chats, params in ((CHATS, PARAMS), (CARS, BOUNDARIES)):
        assert contents(drafted.chat(chats, params)) == contents(plain.chat(chats, params))
    stats = drafted._engine.stats()
    assert stats.preemptions and stats.drafts > stats.accepted_drafts > stats.drafts / 3


@pytest.mark.parametrize(
    ("source", "chat", "params"),
    [
        ("Repeats", CHATS[0], SamplingParams(temperature=0, max_tokens=20, reasoning_max_tokens=0)),
        ("ForcedText", CARS[0], WRAPPED),
        ("FixedText", CARS[0], SCHEMA),
    ],
)
def test_each_free_source_saves_steps(thinking_model, plain, eager_drafts, monkeypatch, source, chat, params):
    for other in {"Repeats", "ForcedText", "FixedText"} - {source}:
        monkeypatch.setattr(getattr(speculator, other), "guess", lambda *_: None)
    drafted = LLM(thinking_model, speculative_config={"method": "ngram"})
    assert contents(drafted.chat([chat], params)) == contents(plain.chat([chat], params))
    assert drafted._engine.stats().accepted_drafts >= 4


def test_a_draft_shrinks_to_the_free_blocks_and_preempts_nobody(thinking_model, eager_drafts):
    """Each has one block of the two. The first would draft past its own while the second is running."""
    llm = LLM(thinking_model, num_gpu_blocks_override=2, speculative_config={"method": "ngram"})
    params = [SamplingParams(temperature=0, max_tokens=most) for most in (12, 2)]
    assert llm.generate([" a b" * 7, "Hi"], params)[0].outputs.text == " a b" * 6
    stats = llm._engine.stats()
    assert stats.accepted_drafts and not stats.preemptions


def test_a_quantized_model_s_replies_do_not_depend_on_drafts_or_batches(thinking_model, eager_drafts):
    alone = LLM(thinking_model, quantization="wint8", max_num_seqs=1, speculative_config={"method": None})
    drafted = LLM(thinking_model, quantization="wint8")
    assert contents(drafted.chat(CARS, BOUNDARIES)) == contents(alone.chat(CARS, BOUNDARIES))
    assert drafted._engine.stats().accepted_drafts


@pytest.mark.parametrize(
    ("left", "options"),
    [(100e6, {}), (400e6, {"max_model_len": 8000}), (400e6, {"num_gpu_blocks_override": 1000})],
)
def test_there_is_no_draft_model_when_memory_is_short(thinking_model, monkeypatch, left, options):
    free = iter([700e6])
    monkeypatch.setattr(CPUModelRunner.MEMORY, "free_bytes", lambda _: int(next(free, left)))
    engine = LLM(thinking_model, **options)._engine
    assert engine.stats().draft_ready and not engine._runner.weights.draft


def test_the_gauge_comes_to_say_that_the_draft_model_is_built(server):
    assert wait_until(lambda: server.metric("draft_ready")) == 1


def test_picks_that_a_grammar_puts_off_among_drafts_change_no_reply(
    thinking_model, plain, eager_drafts, monkeypatch
):
    expected, rng = contents(plain.chat(CARS, BOUNDARIES)), random.Random(0)
    monkeypatch.setattr(Grammar, "has_time", property(lambda _: rng.random() < 0.7))
    drafted = LLM(thinking_model, speculative_config={"method": "ngram"})
    assert contents(drafted.chat(CARS, BOUNDARIES)) == expected
    assert drafted._engine.stats().accepted_drafts
