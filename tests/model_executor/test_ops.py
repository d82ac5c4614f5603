"""Each op against the Paddle reference, on every instruction set."""

import numpy as np
import paddle
import pytest

from fastdeploy_lite.model_executor.ops.device import widen
from fastdeploy_lite.model_executor.ops.interface import AttentionShape, Norm
from fastdeploy_lite.model_executor.ops.native import NativeOps
from fastdeploy_lite.model_executor.ops.reference import ReferenceOps
from tests.support.tensors import download, make_batch, make_picks, random_bf16, relative_error, upload

# Rounding to bf16 moves a number by at most this share of itself. A tolerance is this times the number of
# roundings between an op's input and its output, and fp32 noise where there are none.
ROUNDING = 2.0**-8
FP32_NOISE = 1e-5
SIZES = [(1, 3, 5), (1, 64, 64), (2, 65, 191), (5, 127, 193), (6, 200, 384), (7, 33, 1001), (37, 130, 577)]

reference = ReferenceOps()


@pytest.fixture
def ops(device):
    return NativeOps(device, max_rows=700, max_picks=64)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def tolerance(device, roundings):
    return roundings * ROUNDING if device.target == "avx512_bf16" else FP32_NOISE


def rows_only(device, count):
    return make_batch(device, ([0] * count, 0, [0]))


def norms(ops, rng, width):
    scale = rng.uniform(0.5, 1.5, width).astype(np.float32)
    return Norm(ops.vector(scale), 0.1), Norm(reference.vector(scale), 0.1)


@pytest.mark.parametrize("kind", ["gaussian", "every bit pattern"])
@pytest.mark.parametrize("shape", [(1, 1), (70, 33), (129, 600)])
def test_packing_loses_no_bit(device, ops, rng, kind, shape):
    weights = random_bf16(rng, *shape) if kind == "gaussian" else rng.integers(0, 2**16, shape, np.uint16)
    batch = make_batch(device, (range(shape[0]), 0, [0]))
    unpacked = download(device, ops.embed(batch, ops.weight(weights)), shape[0])
    assert unpacked.tobytes() == widen(weights).tobytes()


def test_real_looking_weights_take_twelve_bits(ops, rng):
    weights = random_bf16(rng, 512, 2048, scale=0.02)
    assert ops.weight(weights).packed.shape[1] * 8 / weights.size < 12.2


@pytest.mark.parametrize("rows", [1, 3, 6, 7, 210])
def test_products_see_the_rare_weights_exactly(device, ops, rng, rows):
    weights = random_bf16(rng, 100, 210, scale=10.0 ** rng.uniform(-15, 15, (100, 210)))
    chosen = rng.permutation(210)[:rows]
    hidden, one_hot = upload(device, np.zeros((rows, 100))), upload(device, np.eye(210)[chosen])
    ops.add_projection(rows_only(device, rows), hidden, one_hot, ops.weight(weights[:9], weights[9:]))
    assert np.array_equal(download(device, hidden, rows), widen(weights).T[chosen])


@pytest.mark.parametrize(("rows", "outputs", "inputs"), SIZES)
def test_add_projection(device, ops, rng, rows, outputs, inputs):
    weights, values = random_bf16(rng, outputs, inputs), widen(random_bf16(rng, rows, inputs))
    hidden, batch = widen(random_bf16(rng, rows, outputs)), rows_only(device, rows)
    actual = ops.add_projection(batch, upload(device, hidden), upload(device, values), ops.weight(weights))
    expected = reference.add_projection(
        batch, paddle.to_tensor(hidden), paddle.to_tensor(values), reference.weight(weights)
    )
    assert relative_error(download(device, actual, rows), expected.numpy()) < FP32_NOISE


@pytest.mark.parametrize(("rows", "width", "inner"), SIZES)
def test_add_gated_mlp(device, ops, rng, rows, width, inner):
    gate, up, down = (random_bf16(rng, *shape) for shape in [(inner, width), (inner, width), (width, inner)])
    hidden, batch = rng.standard_normal((rows, width), np.float32), rows_only(device, rows)
    norm, plain_norm = norms(ops, rng, width)
    actual = ops.add_gated_mlp(
        batch, upload(device, hidden), norm, ops.gated_weight(gate, up), ops.weight(down)
    )
    expected = reference.add_gated_mlp(
        batch, paddle.to_tensor(hidden), plain_norm, reference.gated_weight(gate, up), reference.weight(down)
    )
    assert relative_error(download(device, actual, rows), expected.numpy()) < tolerance(device, 3)


@pytest.mark.parametrize(("rows", "vocabulary", "width"), SIZES)
def test_logits(device, ops, rng, rows, vocabulary, width):
    head, hidden = random_bf16(rng, vocabulary, width), rng.standard_normal((50, width), np.float32)
    picks = make_picks(device, [(row, 0, 0) for row in rng.permutation(50)[:rows]])
    norm, plain_norm = norms(ops, rng, width)
    actual = ops.logits(picks, upload(device, hidden), norm, ops.weight(head))
    expected = reference.logits(picks, paddle.to_tensor(hidden), plain_norm, reference.weight(head))
    assert relative_error(download(device, actual, rows), expected.numpy()) < tolerance(device, 1)


def test_rotation(device, ops):
    frequencies = (1e4 ** -np.linspace(0, 1, 24)).astype(np.float32)
    batch, shape = make_batch(device, ([0] * 3, 0, [0]), ([0] * 9, 65_000, [0])), AttentionShape(1, 1, 48, 16)
    actual = download(device, ops.rotation(batch, shape, ops.vector(frequencies)), 12)
    assert (
        relative_error(actual, reference.rotation(batch, shape, reference.vector(frequencies)).numpy())
        < FP32_NOISE
    )


class Attention:
    """One layer's attention, on a cache whose blocks are shuffled and start out as NaN."""

    WIDTH = 41

    def __init__(self, device, ops, shape, rotate=True):
        rng = np.random.default_rng(1)
        self.device, self.ops, self.shape, self.rotate = device, ops, shape, rotate
        self.hidden = rng.standard_normal((2, 600, self.WIDTH), np.float32)
        self.blocks = rng.permutation(80).reshape(2, 40)
        outputs = (shape.heads + 2 * shape.kv_heads) * shape.head_dim
        self.weight = ops.weight(random_bf16(rng, outputs, self.WIDTH, scale=self.WIDTH**-0.5))
        self.norm = Norm(ops.vector(rng.uniform(0.5, 1.5, self.WIDTH).astype(np.float32)), 1e-5)
        self.frequencies = ops.vector((1e4 ** -np.linspace(0, 1, shape.head_dim // 2)).astype(np.float32))
        self.cache = ops.cache(shape, 80)
        if ops is not reference:
            device.kernels.upload(np.full(self.cache.shape, 255, np.uint8), self.cache, 0)

    def step(self, *spans):
        """Each span is (sequence, start, end). Returns the queries and the context."""
        ops, shape = self.ops, self.shape
        batch = make_batch(
            self.device, *[([0] * (end - start), start, self.blocks[i]) for i, start, end in spans]
        )
        hidden = np.concatenate([self.hidden[i, start:end] for i, start, end in spans])
        given = paddle.to_tensor(hidden) if ops is reference else upload(self.device, hidden)
        rotation = ops.rotation(batch, shape, self.frequencies)
        qkv = ops.project_qkv(batch, shape, self.cache, given, self.norm, self.weight, rotation, self.rotate)
        results = qkv, ops.attend(batch, shape, self.cache, qkv)
        qkv, context = (
            x.numpy() if ops is reference else download(self.device, x, len(hidden)) for x in results
        )
        return qkv[:, : shape.heads * shape.head_dim], context


SHAPES = [
    AttentionShape(*shape) for shape in [(1, 1, 16, 16), (3, 9, 64, 16), (2, 14, 80, 48), (2, 8, 128, 64)]
]


@pytest.mark.parametrize("rotate", [True, False])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_project_qkv_and_attend(device, ops, shape, rotate):
    native, plain = Attention(device, ops, shape, rotate), Attention(device, reference, shape, rotate)
    for spans in [
        [(0, 0, 255), (1, 0, 1)],
        [(0, 255, 256), (1, 1, 18)],
        [(0, 256, 531)],
        [(1, 18, 19), (0, 531, 534)],
    ]:
        (queries, context), (expected_queries, expected) = native.step(*spans), plain.step(*spans)
        assert relative_error(queries, expected_queries) < tolerance(device, 1)
        assert relative_error(context, expected) < 5 * ROUNDING  # inputs, queries, keys, weights, values


@pytest.mark.parametrize("shape", SHAPES[1:3], ids=str)
def test_attention_is_bit_exact_however_it_is_chunked_and_threaded(device, ops, shape):
    _, whole = Attention(device, ops, shape).step((0, 0, 600))
    device.kernels.use_threads(1)
    chunked, cuts = Attention(device, ops, shape), [0, 1, 2, 17, 250, 255, 258, 259, 511, 512, 513, 593, 600]
    pieces = [chunked.step((0, cuts[i], cuts[i + 1]), (1, i, i + 1))[1][:-1] for i in range(len(cuts) - 1)]
    assert np.array_equal(np.concatenate(pieces), whole)


def test_ops_refuse_bad_shapes_and_indices(device, ops, rng):
    weight = ops.weight(random_bf16(rng, 8, 16))
    with pytest.raises(ValueError, match="embed: a token is out of range"):
        ops.embed(make_batch(device, ([8], 0, [0])), weight)
    with pytest.raises(ValueError, match="hidden has the wrong width"):
        ops.add_projection(
            rows_only(device, 1), upload(device, np.ones((1, 9))), upload(device, np.ones((1, 16))), weight
        )
    with pytest.raises(ValueError, match="input has the wrong number of rows"):
        ops.add_projection(
            rows_only(device, 2), upload(device, np.ones((2, 8))), upload(device, np.ones((1, 16))), weight
        )
    with pytest.raises(ValueError, match="smaller than its shape"):
        ops.embed(rows_only(device, 1), weight._replace(outputs=500))
    shape, qkv = SHAPES[0], upload(device, np.ones((1, 48)))
    with pytest.raises(ValueError, match="a block is out of range"):
        ops.attend(make_batch(device, ([0], 0, [2])), shape, ops.cache(shape, 2), qkv)
    with pytest.raises(ValueError, match="a position is out of range"):
        ops.attend(make_batch(device, ([0], 16, [1])), shape, ops.cache(shape, 2), qkv)
