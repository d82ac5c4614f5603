"""What the CPU kernels promise beyond matching the reference."""

import numpy as np
import pytest

from fastdeploy_lite.model_executor.ops.interface import make_batch
from fastdeploy_lite.model_executor.self_check import make_picks, random_bf16
from tests.model_executor.test_ops import SHAPES, Attention, ExactOps, random_norm, run_experts


@pytest.fixture
def ops(cpu_device):
    return ExactOps(cpu_device)


def test_real_looking_weights_take_twelve_bits(ops):
    weights = random_bf16(np.random.default_rng(0), 512, 2048, scale=0.02)
    assert ops.weight(weights).packed.shape[1] * 8 / weights.size < 12.2


@pytest.mark.parametrize("shape", SHAPES[1:3], ids=str)
def test_attention_is_bit_exact_however_it_is_chunked_and_threaded(ops, shape):
    _, whole = Attention(ops, shape).step((0, 0, 600))
    ops.device.kernels.use_threads(1)
    chunked, cuts = Attention(ops, shape), [0, 1, 2, 17, 250, 255, 258, 259, 511, 512, 513, 593, 600]
    pieces = [chunked.step((0, cuts[i], cuts[i + 1]), (1, i, i + 1))[1][:-1] for i in range(len(cuts) - 1)]
    assert np.array_equal(np.concatenate(pieces), whole)


def test_choices_of_one_prompt_attend_exactly_as_each_does_alone(ops):
    attention = Attention(ops, SHAPES[1])
    attention.step((0, 0, 600))
    attention.blocks[1, :20] = attention.blocks[0, :20]
    attention.step((1, 320, 600))
    spans = [(index % 2, end - 1, end) for index, end in enumerate([600, 590, 514, 512, 400, 330] * 2)]
    spans += [(0, 99, 100), (0, 519, 520)]
    alone = [attention.step(span)[1] for span in spans]
    assert np.array_equal(attention.step(*spans, lone_rows=len(spans))[1], np.concatenate(alone))


def test_a_better_head_scores_the_likeliest_tokens_again(ops, cpu_device):
    rng, rough_ops = np.random.default_rng(0), ExactOps(cpu_device, 4)
    head, hidden = random_bf16(rng, 3000, 100, scale=0.1), ops.activation(rng.standard_normal((5, 100)))
    given = make_picks(ops.device, [(4, 0, 0), (1, 0, 0)]), hidden, random_norm(ops, 100)
    exact, rough, mended = (
        ops.read(ops.logits(*given, *heads), 2)
        for heads in (
            [ops.weight(head)],
            [rough_ops.weight(head)],
            [rough_ops.weight(head), ops.weight(head)],
        )
    )
    likeliest = [[0], [1]], np.argsort(-exact)[:, :4]
    assert np.array_equal(mended[likeliest], exact[likeliest]) and (rough != exact)[likeliest].all()
    assert ((mended == exact) | (mended == rough)).all() and (mended == rough).mean() > 0.5


def test_experts_are_bit_exact_whatever_the_other_rows_choose(ops):
    hidden = np.random.default_rng(0).standard_normal((20, 130), np.float32)
    alone = [run_experts(ops, hidden[row : row + 1], 40, 3, 1, True) for row in range(20)]
    assert np.array_equal(np.concatenate(alone), run_experts(ops, hidden, 40, 3, 1, True))


def test_ops_refuse_bad_indices(ops):
    with pytest.raises(ValueError, match="embed: a token is out of range"):
        ops.embed(make_batch(ops.device, ([8], 0, [0])), ops.weight(np.ones((8, 16), np.uint16)))
    shape, qkv = SHAPES[0], ops.activation(np.ones((1, 48)))
    with pytest.raises(ValueError, match="a block is out of range"):
        ops.attend(make_batch(ops.device, ([0], 16, [2, 0])), shape, ops.cache(shape, 2), qkv)
    with pytest.raises(ValueError, match="a position is out of range"):
        ops.attend(make_batch(ops.device, ([0], 16, [1])), shape, ops.cache(shape, 2), qkv)
