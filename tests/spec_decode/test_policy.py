"""The speculator on simulated machines, whose clock and whose draft model's luck the test controls."""

import random
from types import SimpleNamespace

import pytest

from fastdeploy_lite.config import Config
from fastdeploy_lite.model_executor.guided_decoding.guides import Guides
from fastdeploy_lite.request import (
    Finish,
    Label,
    Request,
    Sampling,
    Scores,
    ThinkingEnd,
    TokenOutput,
    Vocabulary,
)
from fastdeploy_lite.sequence import Chunk, Sequence
from fastdeploy_lite.spec_decode import speculator
from fastdeploy_lite.spec_decode.sources import Guess

STEPS = 1500


def speed_up(monkeypatch, streams, acceptance, seconds, draft_seconds, free_hits=0, reads_ahead=True):
    """A pass takes the `seconds` of its rows. Token n + 1 follows token n."""
    rng, clock = random.Random(0), SimpleNamespace(now=0)
    monkeypatch.setattr(speculator, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    if free_hits:
        luck = [rng.random() < free_hits for _ in range(8 * STEPS + 16)]

        def repeat(_, sequence):
            position = len(sequence.tokens) + len(sequence.drafts)
            return Guess(position if luck[position] else -1, "free", 0.3)

        monkeypatch.setattr(speculator.Repeats, "guess", repeat)

    def sample(position):
        token = position if rng.random() < acceptance else -rng.randrange(2, 10**9)
        return token, Scores(0, [token, -1], [0, -1])

    def draft(plan, _):
        rows = sum(len(span.tokens) for span in plan.spans)
        assert reads_ahead or rows == len(plan.spans)
        clock.now += draft_seconds * seconds(rows) * rng.uniform(0.95, 1.05)
        return [[sample(span.end - back) for back in reversed(range(span.picks))] for span in plan.spans]

    runner = SimpleNamespace(
        config=Config(max_num_batched_tokens=256),
        max_picks=64,
        ASYNCHRONOUS=False,
        vocabulary=Vocabulary([], (), None),
        weights=SimpleNamespace(draft=SimpleNamespace(reads_ahead=reads_ahead)),
        draft=draft,
    )
    policy = speculator.Speculator(runner, Guides())
    sequences = [
        Sequence(Request(index, [0], 10**6, Sampling(temperature=0)), [0, 1]) for index in range(streams)
    ]
    for _ in range(STEPS):
        chunks = [Chunk(each, len(each.tokens) - 1, len(each.tokens), False) for each in sequences]
        chunks = policy.extend(chunks, lambda _: True)
        clock.now += seconds(sum(chunk.end - chunk.start for chunk in chunks)) * rng.uniform(0.95, 1.05)
        outputs = []
        for each in sequences:
            for token, guess in enumerate([*each.drafts, None], len(each.tokens)):
                outputs.append(
                    TokenOutput(each.request.id, token, Label.ANSWER, Finish.UNFINISHED, ThinkingEnd.NOT_HERE)
                )
                if guess != token:
                    break
        policy.observe(outputs)
        for output in outputs:
            sequences[output.request_id].tokens.append(output.token)
            sequences[output.request_id].drafts.clear()
    return sum(len(each.tokens) - 2 for each in sequences) / clock.now / (streams / seconds(streams))


@pytest.mark.parametrize(
    ("streams", "acceptance", "free_rows", "draft_seconds"),
    [
        (1, 0.0, 6, 0.3),
        (1, 0.2, 6, 0.3),
        (1, 0.88, 6, 0.3),
        (1, 0.6, 6, 0.3),
        (1, 0.88, 6, 1.0),
        (1, 0.7, 1, 0.3),
        (2, 0.88, 6, 0.3),
        (8, 0.88, 6, 0.3),
        (16, 0.88, 6, 0.3),
        (8, 0.88, 100, 0.3),
    ],
)
def test_it_comes_near_the_best_fixed_depth(monkeypatch, streams, acceptance, free_rows, draft_seconds):
    check(monkeypatch, streams, acceptance, lambda rows: max(1, rows / free_rows), draft_seconds)


@pytest.mark.parametrize(
    ("acceptance", "several", "draft_seconds"),
    [(0.88, 1.8, 0.1), (0.95, 2.2, 0.2), (0.8, 1.5, 0.2), (0.4, 2, 0.3)],
)
def test_a_dear_second_row_does_not_hide_the_free_ones_after_it(
    monkeypatch, acceptance, several, draft_seconds
):
    check(monkeypatch, 1, acceptance, lambda rows: 1 if rows == 1 else several, draft_seconds)


@pytest.mark.parametrize(("acceptance", "row_seconds"), [(0.95, 0.22), (0.97, 0.3), (0.9, 0.12)])
def test_it_keeps_a_small_gain_where_no_row_is_free(monkeypatch, acceptance, row_seconds):
    check(monkeypatch, 1, acceptance, lambda rows: 1 + row_seconds * (rows - 1), 0.42)


@pytest.mark.parametrize(("free_rows", "least_gain"), [(8, 1.15), (1, 0.97)])
def test_the_draft_model_checks_free_guesses_where_its_rows_are_cheap(monkeypatch, free_rows, least_gain):
    machine = 1, 0.95, lambda rows: max(1, rows / free_rows), 0.4
    alone = speed_up(monkeypatch, *machine)
    assert speed_up(monkeypatch, *machine, free_hits=0.4) > least_gain * alone


@pytest.mark.parametrize(("acceptance", "free_hits"), [(0, 0), (0.6, 0), (0.8, 0), (0.8, 0.7)])
def test_an_mtp_head_takes_one_row_at_a_time_and_drafts_as_deep_as_pays(monkeypatch, acceptance, free_hits):
    machine = 1, acceptance, lambda rows: 1 + 0.14 * (rows - 1), 0.15
    check(monkeypatch, *machine, free_hits=free_hits, reads_ahead=False)


def check(monkeypatch, streams, acceptance, seconds, draft_seconds, **options):
    def at_depth(depth):
        step = seconds(streams * (depth + 1)) + depth * draft_seconds * seconds(streams)
        return sum(acceptance**index for index in range(depth + 1)) * seconds(streams) / step

    found = speed_up(monkeypatch, streams, acceptance, seconds, draft_seconds, **options)
    assert found > max(0.97, 0.93 * max(map(at_depth, range(8))))
