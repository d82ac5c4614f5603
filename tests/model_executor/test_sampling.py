import numpy as np
import pytest
from scipy import special, stats

from fastdeploy_lite.model_executor.ops.device import Records
from fastdeploy_lite.model_executor.ops.reference_sampling import keyed_sample, sampling_probabilities
from fastdeploy_lite.model_executor.pre_and_post_process import Sampler
from fastdeploy_lite.model_executor.self_check import make_picks
from fastdeploy_lite.request import Request, Sampling, Vocabulary

PROMPT, OUTPUT = [0, 1, 2], [2, 3, 3, 3]
SETTINGS = [
    {},
    {"temperature": 0.6, "top_p": 0.95},
    {"temperature": 2.0, "top_p": 0.4},
    {"top_k": 5},
    {"top_k": 12, "top_p": 0.7},
    {"min_p": 0.2},
    {"repetition_penalty": 1.8, "presence_penalty": 0.5, "frequency_penalty": -0.4},
    {"logit_bias": {7: 3.0, 1: -100.0}, "top_k": 9, "top_p": 0.9, "min_p": 0.05},
]


def draw(device, logits, samplings, output=OUTPUT, masks=()):
    """One token for each of `samplings`, where the choice is its index modulo 4."""
    count, tokens = len(samplings), PROMPT + output
    sampler = Sampler(device, Vocabulary([b"a"] * len(logits), (), None), count, len(tokens) + 1, count)
    for slot, sampling in enumerate(samplings):
        sampler.admit(slot, Request(slot, PROMPT, 10**6, sampling, choice=slot % 4), tokens)
    picks = make_picks(device, [(slot, slot, len(tokens)) for slot in range(count)])
    sampler.mask(masks)
    sampler.sample(picks, Records.of(device, np.tile(logits, (count, 1))).buffer)
    return [outcome[0] for outcome in sampler.outcomes(count)]


def assert_drawn_from(tokens, probabilities):
    counts = np.bincount(tokens, minlength=len(probabilities))
    assert not counts[probabilities == 0].any()
    assert (
        stats.chisquare(counts[probabilities > 0], probabilities[probabilities > 0] * len(tokens)).pvalue
        > 1e-3
    )


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_samples_follow_the_distribution(device, settings):
    logits = np.random.default_rng(0).uniform(-1.5, 1.5, 37).astype(np.float32)
    tokens = draw(device, logits, [Sampling(seed=i // 4, **settings) for i in range(4000)])
    assert_drawn_from(tokens, sampling_probabilities(logits, Sampling(**settings), PROMPT, OUTPUT))


def test_one_seed_draws_afresh_at_each_position(device):
    logits = np.zeros(8, np.float32)
    tokens = [draw(device, logits, [Sampling(seed=1)], [0] * length)[0] for length in range(600)]
    assert_drawn_from(tokens, np.full(8, 1 / 8))


def test_a_long_tail_keeps_its_share(device):
    logits = np.full(20_001, np.log(0.25 / 20_000), np.float32)
    logits[0] = np.log(0.75)
    tokens = draw(device, logits, [Sampling(seed=i) for i in range(2000)])
    assert_drawn_from(np.minimum(tokens, 1), np.array([0.75, 0.25]))


@pytest.mark.parametrize("size", [17, 1000, 128_257])
@pytest.mark.parametrize("settings", [{"temperature": 0.0}, *SETTINGS], ids=str)
def test_the_sample_is_the_reference_s(device, settings, size):
    logits = np.random.default_rng(size).standard_normal(size, np.float32) * 3
    probabilities = sampling_probabilities(logits, Sampling(**settings), PROMPT, OUTPUT)
    seeds = [0, 1, 2, 3, 2**32, 2**63, 2**64 - 1, 12345]
    expected = [keyed_sample(probabilities, seed, i % 4, len(OUTPUT)) for i, seed in enumerate(seeds)]
    assert draw(device, logits, [Sampling(seed=seed, **settings) for seed in seeds]) == expected


def test_each_pick_has_its_own_mask(device):
    rng = np.random.default_rng(0)
    logits, allowed = rng.standard_normal(1001, np.float32), rng.random((5, 1024)) < 0.1
    masks = [np.packbits(row, bitorder="little").view(np.uint32)[None] for row in allowed]
    masks[1], allowed[1] = None, True
    expected = np.where(allowed[:, :1001], logits, -np.inf).argmax(axis=1).tolist()
    assert draw(device, logits, [Sampling(temperature=0)] * 5, masks=masks) == expected


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_broken_logits_still_give_a_valid_token(device, value):
    samplings = [Sampling(**settings) for settings in SETTINGS]
    assert all(0 <= token < 21 for token in draw(device, np.full(21, value, np.float32), samplings))


@pytest.mark.parametrize("size", [21, 50_001])
def test_scores_are_the_log_softmax(device, size):
    logits = np.random.default_rng(0).standard_normal((3, size), np.float32) * 5
    sampler = Sampler(device, Vocabulary([b"a"] * size, (), None), 3, 4, 3)
    sampler.propose([4, 5, 20])
    few, unwanted, many = sampler.score(Records.of(device, logits).buffer, [0, None, 20])
    expected = special.log_softmax(logits.astype(np.float64), axis=1)
    assert (few.top_ids, unwanted) == ([], None)
    assert [few.logprob, many.logprob] == pytest.approx([expected[0, 4], expected[2, 20]], abs=1e-5)
    assert many.top_ids == np.argsort(-logits[2])[:20].tolist()
    assert many.top_logprobs == pytest.approx(expected[2, many.top_ids], abs=1e-5)
