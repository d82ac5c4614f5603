"""Each op against the reference, on every target."""

import numpy as np
import pytest

from fastdeploy_lite.model_executor.ops.device import Records, widen
from fastdeploy_lite.model_executor.ops.interface import (
    AttentionShape,
    Gelu,
    Norm,
    Qkv,
    Router,
    VisionExperts,
    make_batch,
    with_places,
)
from fastdeploy_lite.model_executor.ops.native import NativeOps
from fastdeploy_lite.model_executor.self_check import (
    ROUNDING,
    make_picks,
    random_bf16,
    relative_error,
)

FP32_NOISE = 1e-5
SIZES = [
    (1, 3, 5),
    (1, 64, 64),
    (2, 65, 191),
    (5, 127, 193),
    (6, 200, 384),
    (7, 33, 1001),
    (8, 40, 2100),
    (8, 300, 4104),
    (9, 67, 40),
    (37, 130, 577),
    (65, 66, 70),
]
SHAPES = [
    AttentionShape(*shape)
    for shape in [(1, 1, 16, 16), (3, 9, 64, 16), (2, 14, 80, 48), (2, 8, 128, 64), (1, 20, 32, 16)]
]


def with_exact_output(op):
    def run(ops, batch, *arguments, **options):
        ops._max_rows = ops._max_picks = getattr(batch, "rows", batch).count
        ops._outputs.clear()
        return op(ops, batch, *arguments, **options)

    return run


class ExactOps(NativeOps):
    """Outputs have no spare rows, in which an overrun would hide from a sanitizer."""

    def __init__(self, device, bits=16):
        super().__init__(device, 0, 0, bits)

    embed = with_exact_output(NativeOps.embed)
    rotation = with_exact_output(NativeOps.rotation)
    project_qkv = with_exact_output(NativeOps.project_qkv)
    attend = with_exact_output(NativeOps.attend)
    delta_rule = with_exact_output(NativeOps.delta_rule)
    recall_hidden = with_exact_output(NativeOps.recall_hidden)
    project = with_exact_output(NativeOps.project)
    layer_norm = with_exact_output(NativeOps.layer_norm)
    logits = with_exact_output(NativeOps.logits)


@pytest.fixture
def ops(device):
    return ExactOps(device)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def tolerance(ops, **roundings):
    """Counts the roundings to bf16 between an op's input and its output, on the targets that make any."""
    return roundings.get(ops.device.target, 0) * ROUNDING or FP32_NOISE


def rows_only(ops, count):
    return make_batch(ops.device, ([0] * count, 0, [0]))


def random_norm(ops, width):
    return Norm(ops.vector(np.random.default_rng(2).uniform(0.5, 1.5, width).astype(np.float32)), 0.1)


@pytest.mark.parametrize("kind", ["gaussian", "every bit pattern"])
@pytest.mark.parametrize("shape", [(1, 1), (70, 33), (129, 600)])
def test_packing_loses_no_bit(ops, rng, kind, shape):
    weights = random_bf16(rng, *shape) if kind == "gaussian" else rng.integers(0, 2**16, shape, np.uint16)
    batch = make_batch(ops.device, (range(shape[0]), 0, [0]))
    assert ops.read(ops.embed(batch, ops.weight(weights)), shape[0]).tobytes() == widen(weights).tobytes()


@pytest.mark.parametrize("rows", [1, 2, 3, 4, 5, 6, 7, 210])
def test_products_see_the_rare_weights_exactly(ops, rng, rows):
    weights = random_bf16(rng, 100, 210, scale=10.0 ** rng.uniform(-15, 15, (100, 210)))
    chosen = rng.permutation(210)[:rows]
    hidden, one_hot = ops.activation(np.zeros((rows, 100))), ops.activation(np.eye(210)[chosen])
    ops.add_projection(rows_only(ops, rows), hidden, one_hot, ops.weight(weights[:9], weights[9:]))
    assert np.array_equal(ops.read(hidden, rows), widen(weights).T[chosen])


@pytest.mark.parametrize(("rows", "outputs", "inputs"), SIZES)
def test_add_projection(ops, reference, rng, rows, outputs, inputs):
    weights, values = random_bf16(rng, outputs, inputs), widen(random_bf16(rng, rows, inputs))
    hidden = widen(random_bf16(rng, rows, outputs))

    def run(ops):
        given = ops.activation(hidden), ops.activation(values), ops.weight(weights)
        return ops.read(ops.add_projection(rows_only(ops, rows), *given), rows)

    assert relative_error(run(ops), run(reference)) < FP32_NOISE


@pytest.mark.parametrize(("rows", "outputs", "inputs"), [SIZES[0], SIZES[5], SIZES[9]])
def test_projections_through_a_norm(ops, reference, rng, rows, outputs, inputs):
    weights, values = random_bf16(rng, outputs, inputs), 3 * rng.standard_normal((rows, inputs), np.float32)

    def run(ops):
        batch, given = (
            rows_only(ops, rows),
            (ops.activation(values), ops.weight(weights), random_norm(ops, inputs)),
        )
        yield ops.read(hidden := ops.project(batch, *given), rows)
        yield ops.read(ops.add_projection(batch, hidden, *given), rows)

    for pair in zip(run(ops), run(reference), strict=True):
        assert relative_error(*pair) < tolerance(ops, avx512_bf16=1, cuda=1)


@pytest.mark.parametrize(("rows", "width", "inner"), SIZES)
def test_add_gated_mlp(ops, reference, rng, rows, width, inner):
    gate, up, down = (random_bf16(rng, *shape) for shape in [(inner, width), (inner, width), (width, inner)])
    hidden = rng.standard_normal((rows, width), np.float32)

    def run(ops):
        given = ops.activation(hidden), random_norm(ops, width), ops.gated_weight(gate, up), ops.weight(down)
        return ops.read(ops.add_gated_mlp(rows_only(ops, rows), *given), rows)

    assert relative_error(run(ops), run(reference)) < tolerance(ops, avx512_bf16=3, cuda=5)


def run_experts(ops, hidden, inner, chosen, shared, normalize, vision_inner=None, routed=7, gated=False):
    rng, (rows, width) = np.random.default_rng(3), hidden.shape

    def bank(inner, count, gates):
        return (
            ops.activation(rng.standard_normal((gates, width), np.float32) / width**0.5),
            ops.vector(rng.uniform(0, 1.4 / routed, routed).astype(np.float32)),
            ops.gated_weight(*(random_bf16(rng, inner, width) for _ in range(2 * count))),
            ops.stacked_weight(*(random_bf16(rng, width, inner) for _ in range(count))),
        )

    gates, bias, *matrices = bank(inner, routed + shared, routed + gated)
    batch, router = rows_only(ops, rows), Router(gates, bias, chosen, shared, normalize)
    if vision_inner:
        batch = with_places(ops.device, batch, [(0, 0, 0, row % 3 != 1) for row in range(rows)])
        matrices.append(VisionExperts(*bank(vision_inner, routed, routed)))
    return ops.read(
        ops.add_experts(batch, ops.activation(hidden), random_norm(ops, width), router, *matrices), rows
    )


@pytest.mark.parametrize(
    ("rows", "width", "options"),
    [
        (1, 64, (32, 1, 0, False)),
        (5, 201, (45, 3, 2, True)),
        (37, 70, (200, 2, 1, True)),
        (300, 130, (70, 2, 1, True)),
        (19, 70, (200, 2, 2, True, 45)),
        (1, 64, (32, 3, 0, True, 70)),
        (6, 70, (40, 2, 2, True, None, 33, True)),
        (2, 40, (8, 10, 1, True, None, 512, True)),
    ],
)
def test_add_experts(ops, reference, rng, rows, width, options):
    hidden = rng.standard_normal((rows, width), np.float32)
    error = relative_error(run_experts(ops, hidden, *options), run_experts(reference, hidden, *options))
    assert error < tolerance(ops, avx512_bf16=3, cuda=3)


@pytest.mark.parametrize(("rows", "vocabulary", "width"), SIZES)
def test_logits(ops, reference, rng, rows, vocabulary, width):
    head, hidden = random_bf16(rng, vocabulary, width), rng.standard_normal((70, width), np.float32)
    picks = [(row, 0, 0) for row in rng.permutation(70)[:rows]]

    def run(ops):
        given = ops.activation(hidden), random_norm(ops, width), ops.weight(head)
        return ops.read(ops.logits(make_picks(ops.device, picks), *given), rows)

    assert relative_error(run(ops), run(reference)) < tolerance(ops, avx512_bf16=1, cuda=1)


def test_rotation(ops, reference):
    frequencies = (1e4 ** -np.linspace(0, 1, 24)).astype(np.float32)
    frequencies[20:] = 0  # dimensions that partial RoPE leaves alone

    def run(ops):
        batch = make_batch(ops.device, ([0] * 3, 0, [0]), ([0] * 9, 65_000, [0]))
        return ops.read(ops.rotation(batch, AttentionShape(1, 1, 48, 16), ops.vector(frequencies), 1.3), 12)

    assert relative_error(run(ops), run(reference)) < FP32_NOISE


def test_rotation_by_axis(ops, reference, rng):
    frequencies, axes = rng.uniform(0, 1, 40).astype(np.float32), rng.integers(3, size=40, dtype=np.int32)
    places = [(*place, 0) for place in rng.integers(9000, size=(5, 3))]

    def run(ops):
        batch, shape = with_places(ops.device, rows_only(ops, 5), places), AttentionShape(1, 1, 80, 16)
        return ops.read(
            ops.rotation(batch, shape, ops.vector(frequencies), axes=Records.of(ops.device, axes)), 5
        )

    assert relative_error(run(ops), run(reference)) < FP32_NOISE


class Attention:
    """One layer's attention, on a cache whose blocks are shuffled and start out as NaN."""

    WIDTH = 41

    def __init__(self, ops, shape, rotate=True, extras=False):
        rng = np.random.default_rng(1)
        self.ops, self.shape = ops, shape
        self.hidden = rng.standard_normal((2, 600, self.WIDTH), np.float32)
        self.blocks = rng.permutation(80).reshape(2, 40)
        outputs = (shape.heads + 2 * shape.kv_heads) * shape.head_dim
        self.weights = Qkv(ops.weight(random_bf16(rng, outputs, self.WIDTH, scale=self.WIDTH**-0.5)), rotate)
        self.norm = Norm(ops.vector(rng.uniform(0.5, 1.5, self.WIDTH).astype(np.float32)), 1e-5)
        if extras:
            bias, norms = (
                ops.vector(rng.uniform(0.5, 1.5, size).astype(np.float32))
                for size in (outputs, 2 * shape.head_dim)
            )
            self.weights = self.weights._replace(bias=bias, head_norms=norms)
        self.frequencies = ops.vector((1e4 ** -np.linspace(0, 1, shape.head_dim // 2)).astype(np.float32))
        self.cache = ops.cache(shape, 80)
        if isinstance(ops, NativeOps):
            ops.device.kernels.upload(np.full(tuple(self.cache.shape), 255, np.uint8), self.cache, 0)

    def step(self, *spans, lone_rows=0, **options):
        """Each span is (sequence, start, end). Returns the queries and the context."""
        ops, shape = self.ops, self.shape
        sequences = [([0] * (end - start), start, self.blocks[i]) for i, start, end in spans]
        batch = make_batch(ops.device, *sequences, lone_rows=lone_rows)
        hidden = ops.activation(np.concatenate([self.hidden[i, start:end] for i, start, end in spans]))
        rotation = ops.rotation(batch, shape, self.frequencies)
        qkv = ops.project_qkv(batch, shape, self.cache, hidden, self.norm, self.weights, rotation)
        context = ops.read(ops.attend(batch, shape, self.cache, qkv, **options), batch.rows.count)
        return ops.read(qkv, batch.rows.count)[:, : shape.heads * shape.head_dim], context


def assert_attends_alike(native, plain, spans, lone_rows, **options):
    queries, context = native.step(*spans, lone_rows=lone_rows, **options)
    expected_queries, expected = plain.step(*spans, **options)
    assert relative_error(queries, expected_queries) < tolerance(native.ops, avx512_bf16=1, cuda=1)
    assert relative_error(context, expected) < 5 * ROUNDING  # inputs, queries, keys, weights, values


@pytest.mark.parametrize(
    ("shape", "options"),
    [*((shape, {}) for shape in SHAPES), (SHAPES[0], {"rotate": False}), (SHAPES[2], {"extras": True})],
    ids=str,
)
def test_project_qkv_and_attend(ops, reference, shape, options):
    native, plain = Attention(ops, shape, **options), Attention(reference, shape, **options)
    for lone_rows, spans in [
        (1, [(1, 0, 1), (0, 0, 255)]),
        (1, [(0, 255, 256), (1, 1, 18)]),
        (0, [(0, 256, 531), (1, 18, 19)]),
        (2, [(1, 19, 20), (0, 531, 534)]),
        (1, [(0, 534, 535)]),
    ]:
        assert_attends_alike(native, plain, spans, lone_rows)


@pytest.mark.parametrize(
    ("shape", "extras"),
    [(AttentionShape(1, 6, 256, 16), True), (AttentionShape(2, 2, 144, 32), False)],
    ids=str,
)
def test_heads_wider_than_128(ops, reference, shape, extras):
    native, plain = Attention(ops, shape, extras=extras), Attention(reference, shape, extras=extras)
    for lone_rows, spans in [(1, [(1, 0, 1), (0, 0, 75)]), (2, [(0, 75, 76), (1, 1, 4)]), (1, [(0, 76, 77)])]:
        assert_attends_alike(native, plain, spans, lone_rows)


@pytest.mark.parametrize("shape", [SHAPES[1], AttentionShape(1, 4, 256, 16)], ids=str)
def test_attention_that_skips_position_0(ops, reference, shape):
    native, plain = Attention(ops, shape), Attention(reference, shape)
    for each in (native, plain):
        each.step((0, 0, 1), (1, 0, 1))
    for lone_rows, spans in [(1, [(1, 1, 2), (0, 1, 70)]), (2, [(0, 70, 71), (1, 2, 3)])]:
        assert_attends_alike(native, plain, spans, lone_rows, skip_first=True)


def test_attention_over_a_whole_sequence(ops, reference):
    actual, expected = (
        Attention(each, SHAPES[1]).step((0, 0, 277), causal=False)[1] for each in (ops, reference)
    )
    assert relative_error(actual, expected) < 5 * ROUNDING


@pytest.mark.parametrize(("rows", "width"), [(1, 3), (9, 577)])
def test_layer_norm_and_add_bias(ops, reference, rng, rows, width):
    values, vector = (
        30 + 9 * rng.standard_normal((rows, width), np.float32),
        rng.standard_normal(width, np.float32),
    )

    def run(ops):
        batch, bias = rows_only(ops, rows), ops.vector(vector)
        yield ops.read(ops.layer_norm(batch, ops.activation(values), random_norm(ops, width), bias), rows)
        for gelu in Gelu:
            yield ops.read(ops.add_bias(batch, ops.activation(values - 30), bias, gelu=gelu), rows)

    assert all(relative_error(*pair) < FP32_NOISE for pair in zip(run(ops), run(reference), strict=True))


@pytest.mark.parametrize(("rows", "width"), [(1, 3), (9, 577)])
def test_gate(ops, reference, rng, rows, width):
    values, gates = rng.standard_normal((2, rows, width), np.float32) * 4
    gates[0, 1:3] = -200, 200

    def run(ops):
        return ops.read(ops.gate(rows_only(ops, rows), ops.activation(values), ops.activation(gates)), rows)

    assert relative_error(run(ops), run(reference)) < FP32_NOISE


@pytest.mark.parametrize("width", [3, 577])
def test_hidden_states_are_recalled_at_the_next_position(ops, reference, rng, width):
    hidden, first, second = rng.standard_normal((21, width), np.float32), [3, 0], [2, 1]

    def run(ops):
        cache = ops.hidden_cache(width, 16, 4)
        kept = make_batch(ops.device, ([0] * 18, 0, first), ([0] * 3, 14, second))
        ops.keep_hidden(kept, 16, cache, ops.activation(hidden), random_norm(ops, width))
        later = make_batch(ops.device, ([0] * 19, 0, first), ([0] * 3, 15, second))
        return ops.read(ops.recall_hidden(later, 16, cache), 22)

    actual, expected = run(ops), run(reference)
    assert not actual[0].any() and relative_error(actual[1:], expected[1:]) < ROUNDING


def test_ops_refuse_bad_shapes(ops, rng):
    weight, ones = ops.weight(random_bf16(rng, 8, 16)), ops.activation(np.ones((1, 16)))
    with pytest.raises(ValueError, match="hidden has the wrong width"):
        ops.add_projection(rows_only(ops, 1), ops.activation(np.ones((1, 9))), ones, weight)
    with pytest.raises(ValueError, match="input has the wrong number of rows"):
        ops.add_projection(rows_only(ops, 2), ops.activation(np.ones((2, 8))), ones, weight)
    with pytest.raises(ValueError, match="smaller than its shape"):
        ops.embed(rows_only(ops, 1), weight._replace(outputs=500))
