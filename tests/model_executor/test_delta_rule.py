"""The gated delta rule against the reference, and however its rows are divided between steps."""

from typing import NamedTuple

import numpy as np
import pytest

from fastdeploy_lite.model_executor.ops.interface import DeltaShape, make_batch
from fastdeploy_lite.model_executor.ops.layout import NO_SNAPSHOT
from fastdeploy_lite.model_executor.self_check import random_delta_weights, relative_error, with_states
from tests.model_executor.test_ops import FP32_NOISE, ExactOps

SMALL = DeltaShape(key_heads=1, value_heads=2, key_dim=32, value_dim=32, taps=4, pending=3)
SHAPES = [
    SMALL,
    DeltaShape(2, 4, 128, 128, 4, 3),
    DeltaShape(1, 3, 96, 64, 8, 4),
    DeltaShape(1, 1, 256, 160, 3, 3),
    DeltaShape(1, 1, 160, 256, 2, 64),
]
LENGTH = 40


class Run(NamedTuple):
    """One sequence's rows in a step."""

    text: int
    start: int
    end: int
    state: int = 0
    unsettled: int = 1  # rows at its end, or more than it has
    wrong: int = 0  # rows at its end that have another text's tokens
    load: int = NO_SNAPSHOT
    saves: dict[int, int] = {}  # noqa: RUF012  by a number of tokens


class Recurrence:
    """One layer, on three texts. Through the C interface, its states start out as NaN."""

    def __init__(self, ops, shape=SMALL, states=3):
        rng = np.random.default_rng(0)
        self.ops, self.shape, self.states = ops, shape, ops.states(shape, states, 3)
        self.weights = random_delta_weights(ops, shape, rng)
        self.projected = rng.standard_normal((3, LENGTH, shape.channels + shape.outputs), np.float32)
        self.controls = rng.standard_normal((3, LENGTH, 2 * shape.value_heads), np.float32)

    def step(self, *runs):
        """Returns each run's outputs."""
        ops, tokens, state_rows = self.ops, [], []
        for run in runs:
            for position in range(run.start, run.end):
                tokens.append((run.text - (position >= run.end - run.wrong), position))
                save = run.saves.get(position + 1, NO_SNAPSHOT)
                state_rows.append((run.state, run.end - run.unsettled, run.load, save))
        batch = make_batch(ops.device, *(([0] * (run.end - run.start), run.start, [0]) for run in runs))
        inputs = (
            ops.activation(each[tuple(np.transpose(tokens))]) for each in (self.projected, self.controls)
        )
        batch = with_states(ops.device, batch, state_rows)
        context = ops.read(ops.delta_rule(batch, self.shape, self.states, *inputs, self.weights), len(tokens))
        return np.split(context, np.cumsum([run.end - run.start for run in runs[:-1]], dtype=int))


@pytest.fixture
def ops(device):
    return ExactOps(device)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_delta_rule(ops, reference, shape):
    native, plain = Recurrence(ops, shape), Recurrence(reference, shape)
    for runs in [
        [Run(1, 0, 1, state=2), Run(0, 0, 19, unsettled=3, wrong=1, saves={2: 1, 12: 2})],
        [Run(0, 18, 19, unsettled=2), Run(2, 12, 13, state=1, load=2, saves={13: 0}), Run(1, 1, 3, state=2)],
        [Run(2, 13, 14, state=1), Run(0, 19, 20), Run(1, 2, 4, state=2, load=1)],
        [Run(2, 13, 15, load=0)],
    ]:
        actual, expected = (np.concatenate(each.step(*runs)) for each in (native, plain))
        assert relative_error(actual, expected) < FP32_NOISE


def test_heads_that_forget_at_once_or_never(ops, reference):
    def run(ops):
        layer = Recurrence(ops)
        layer.controls[0, 3:9] = [[100, -100, 1e4, -1e4], [-100, 100, -1e4, 1e4]] * 3
        return layer.step(Run(0, 0, 12))[0]

    assert relative_error(run(ops), run(reference)) < FP32_NOISE


def test_a_state_that_was_never_written_is_followed_safely_by_several_sequences(ops):
    """As in a GPU's trial step. Under scripts/sanitize.sh, a stray access fails."""
    layer = Recurrence(ops, states=1)
    (expected,) = layer.step(Run(0, 0, 5))
    for word in (-(2**31), -1, 27, 29, 31, 2**31 - 1):
        ops.device.kernels.upload(np.full((1, SMALL.state_bytes // 4), word, np.int32), layer.states.live, 0)
        ops.device.kernels.use_threads(1)  # the race is the GPU's alone
        layer.step(Run(0, 30, 33), Run(1, 28, 29), Run(2, 30, 31))
    assert np.array_equal(layer.step(Run(0, 0, 5))[0], expected)


@pytest.mark.parametrize(("seed", "taps", "pending"), [(0, 4, 1), (1, 4, 3), (2, 8, 2), (3, 2, 5)])
def test_outputs_are_bit_exact_through_chunks_batches_wrong_drafts_and_snapshots(ops, seed, taps, pending):
    rng, shape = np.random.default_rng(seed), SMALL._replace(taps=taps, pending=pending)
    whole = Recurrence(ops, shape)
    expected = [whole.step(Run(text, 0, LENGTH))[0] for text in range(3)]

    layer, states = Recurrence(ops, shape), [0, 1, 2]
    starts, settled, saved, loads = [0] * 3, [0] * 3, [0] * 3, [NO_SNAPSHOT] * 3
    for step in range(24):
        if step % 8 == 7:  # each is preempted, and comes back in another's place
            states, starts, settled = states[1:] + states[:1], saved.copy(), saved.copy()
            loads = [text if saved[text] else NO_SNAPSHOT for text in range(3)]
        runs = []
        for text in rng.permutation(3)[: rng.integers(1, 4)].tolist():
            start = starts[text]
            end = min(start + rng.choice([1, 1, 2, 3, 11]), LENGTH)
            settled[text] = max(settled[text], end - rng.integers(1, pending + 1))
            right = min(rng.integers(max(settled[text], start), end + 1), LENGTH - 1)
            saves = {}
            if right > start and loads[text] == NO_SNAPSHOT and rng.random() < 0.4:
                saved[text] = rng.integers(start, right) + 1
                saves = {saved[text]: text}
            runs.append(
                Run(text, start, end, states[text], end - settled[text], end - right, loads[text], saves)
            )
            starts[text], loads[text] = rng.integers(settled[text], right + 1), NO_SNAPSHOT
        for run, actual in zip(runs, layer.step(*runs), strict=True):
            right = run.end - run.wrong
            assert np.array_equal(actual[: right - run.start], expected[run.text][run.start : right])


def test_more_sequences_than_a_gpu_takes_at_once(ops):
    layer = Recurrence(ops, SMALL._replace(value_heads=1), states=70)
    expected = [layer.step(Run(text, 0, 2))[0] for text in range(3)]
    steps = [layer.step(*(Run(state % 3, at, at + 1, state) for state in range(70))) for at in range(2)]
    assert np.array_equal(np.concatenate(steps, 1), [expected[state % 3] for state in range(70)])
