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

STEPS = 1500


def speed_up(monkeypatch, streams, acceptance, seconds, draft_seconds):
    """A pass takes the `seconds` of its rows. Token n + 1 follows token n."""
    rng, clock = random.Random(0), SimpleNamespace(now=0)
    monkeypatch.setattr(speculator, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def draft(plan, _):
        clock.now += draft_seconds * seconds(len(plan.spans)) * rng.uniform(0.95, 1.05)
        tokens = [span.end if rng.random() < acceptance else -rng.randrange(1, 10**9) for span in plan.spans]
        return [(token, Scores(0, [token, -1], [0, -1])) for token in tokens]

    runner = SimpleNamespace(
        config=Config(max_num_batched_tokens=256),
        max_picks=64,
        ASYNCHRONOUS=False,
        vocabulary=Vocabulary([], (), None),
        weights=SimpleNamespace(draft=True),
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


def check(monkeypatch, streams, acceptance, seconds, draft_seconds):
    def at_depth(depth):
        step = seconds(streams * (depth + 1)) + depth * draft_seconds * seconds(streams)
        return sum(acceptance**index for index in range(depth + 1)) * seconds(streams) / step

    found = speed_up(monkeypatch, streams, acceptance, seconds, draft_seconds)
    assert found > max(0.97, 0.93 * max(map(at_depth, range(8))))
