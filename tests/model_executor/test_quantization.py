"""Quantized weights on every target: how near they are to the checkpoint's, and their products."""

import numpy as np
import pytest
from scipy.linalg import hadamard

from fastdeploy_lite.model_executor.ops.device import narrow, widen
from fastdeploy_lite.model_executor.ops.interface import make_batch
from fastdeploy_lite.model_executor.self_check import random_bf16, relative_error
from tests.model_executor.test_ops import SHAPES, Attention, ExactOps, random_norm, rows_only, run_experts

# The relative error of Gaussian weights: 64 of them peak near 2.6 sigma, and a step's error is 1 / sqrt(12).
WEIGHT_ERROR = {8: 2.6 / 127 / 12**0.5, 4: 0.083}
INPUT_ERROR = WEIGHT_ERROR[8]


@pytest.fixture(params=[8, 4])
def bits(request):
    return request.param


@pytest.fixture
def ops(device, bits):
    return ExactOps(device, bits)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def read_back(ops, weight):
    return ops.read(
        ops.embed(make_batch(ops.device, (range(weight.outputs), 0, [0])), weight), weight.outputs
    )


def overall_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("kind", ["gaussian", "heavy tails", "any magnitude"])
def test_weights_are_as_near_as_the_format_allows(ops, bits, rng, kind):
    exact = rng.standard_t(3, (70, 640)) if kind == "heavy tails" else rng.standard_normal((70, 640))
    sizes = 10.0 ** rng.uniform(-12, 12, (70, 1)) if kind == "any magnitude" else 1
    weights = narrow((exact * sizes).astype(np.float32))
    error = overall_error(read_back(ops, ops.weight(weights)) / sizes, widen(weights) / sizes)
    assert 0.7 * WEIGHT_ERROR[bits] < error < 1.03 * WEIGHT_ERROR[bits]


def test_zeros_stay_zeros(ops):
    weight, zeros = ops.weight(np.zeros((3, 70), np.uint16)), np.zeros((2, 70), np.float32)
    assert not read_back(ops, weight).any()
    assert not ops.read(ops.project(rows_only(ops, 2), ops.activation(zeros), weight), 2).any()


@pytest.mark.parametrize(
    ("rows", "outputs", "inputs"),
    [(1, 70, 64), (2, 65, 192), (6, 200, 576), (7, 33, 4224), (21, 40, 320), (45, 130, 448)],
)
def test_a_product_is_that_of_the_quantized_weights(ops, rng, rows, outputs, inputs):
    weight, values = (
        ops.weight(random_bf16(rng, outputs, inputs)),
        rng.standard_normal((rows, inputs), np.float32),
    )
    values[:, 5] *= 30  # an outlier must not cost its neighbours their precision
    expected = values @ read_back(ops, weight).T
    actual = ops.read(ops.project(rows_only(ops, rows), ops.activation(values), weight), rows)
    assert overall_error(actual, expected) < 1.25 * INPUT_ERROR


def test_the_largest_levels_do_not_saturate(ops):
    """The transform spreads a lone value evenly, so every input and half of the weights are at their peak."""
    weights, values = np.zeros((64, 64), np.float32), np.zeros((2, 64), np.float32)
    weights[:, 0], weights[:, 32], values[:, 0] = 1, np.linspace(-0.9, 0.9, 64), [1, -1]
    weight = ops.weight(narrow(weights))
    actual = ops.read(ops.project(rows_only(ops, 2), ops.activation(values), weight), 2)
    assert overall_error(actual, values @ read_back(ops, weight).T) < INPUT_ERROR


def test_inputs_that_line_up_with_the_weights_do_not_overflow(ops, rng):
    """After the transform every weight is at the top level, and has the sign of some row's input."""
    signs = np.vstack([np.ones(64), rng.choice([-1, 1], (11, 64))]) @ hadamard(64) / 8
    weight, values = ops.weight(narrow(signs.astype(np.float32))), signs.astype(np.float32)
    for rows in (1, 12):
        actual = ops.read(ops.project(rows_only(ops, rows), ops.activation(values), weight), rows)
        assert overall_error(actual, values[:rows] @ read_back(ops, weight).T) < 2 * INPUT_ERROR


def test_a_row_does_not_depend_on_its_batch(cpu_device, bits, rng):
    ops = ExactOps(cpu_device, bits)
    weight, values = ops.weight(random_bf16(rng, 100, 1001)), rng.standard_normal((23, 1001), np.float32)
    whole, *starts = (
        ops.read(ops.project(rows_only(ops, rows), ops.activation(values), weight), rows)
        for rows in (23, 1, 6, 7)
    )
    assert all(np.array_equal(start, whole[: len(start)]) for start in starts)


@pytest.mark.parametrize("rows", [1, 9, 43])
def test_each_op_takes_quantized_weights_of_odd_sizes(ops, reference, bits, rng, rows):
    hidden, matrices = (
        rng.standard_normal((rows, 201), np.float32),
        [random_bf16(rng, 91, 201) for _ in range(3)],
    )

    def run(ops):
        weights = ops.gated_weight(*matrices[:2]), ops.weight(matrices[2].T.copy())
        given = rows_only(ops, rows), ops.activation(hidden), random_norm(ops, 201)
        yield ops.read(ops.add_gated_mlp(*given, *weights), rows)
        yield run_experts(ops, hidden, 91, 3, 1, True)
        yield from Attention(ops, SHAPES[1]).step((0, 0, rows))

    for actual, expected in zip(run(ops), run(reference), strict=True):
        # No result passes through more than three weights and three roundings of inputs.
        assert relative_error(actual, expected) < 3 * (WEIGHT_ERROR[bits] + INPUT_ERROR)
