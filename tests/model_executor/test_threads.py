"""Real kernels on the thread pool. scripts/sanitize.sh runs these under ThreadSanitizer."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from fastdeploy_lite.model_executor.ops.device import Records
from fastdeploy_lite.model_executor.ops.interface import Gelu
from fastdeploy_lite.model_executor.ops.native import NativeOps
from fastdeploy_lite.model_executor.pre_and_post_process import Sampler
from fastdeploy_lite.model_executor.self_check import make_picks, random_bf16
from fastdeploy_lite.request import Request, Sampling, Vocabulary
from tests.model_executor.test_delta_rule import Recurrence, Run
from tests.model_executor.test_ops import SHAPES, Attention, ExactOps, random_norm, rows_only, run_experts

ROWS, WIDTH, VOCABULARY = 13, 70, 300
UNTIL_ASLEEP = 0.02  # several times as long as an idle thread spins


def every_kernel(device, bits):
    """Each kernel that shares out its work, with several items of it."""
    ops, rng = ExactOps(device, bits), np.random.default_rng(0)
    batch, norm = rows_only(ops, ROWS), random_norm(ops, WIDTH)
    table = ops.weight(random_bf16(rng, VOCABULARY, WIDTH))
    hidden = ops.add_bias(batch, ops.embed(batch, table), norm.scale, gelu=Gelu.TANH)
    hidden = ops.layer_norm(batch, hidden, norm, norm.scale)
    gate_up = ops.gated_weight(random_bf16(rng, 99, WIDTH), random_bf16(rng, 99, WIDTH))
    ops.add_gated_mlp(batch, hidden, norm, gate_up, ops.weight(random_bf16(rng, WIDTH, 99)))
    yield run_experts(ops, ops.read(hidden, ROWS), 40, 2, 1, True, 20).tobytes()

    attention = Attention(ops, SHAPES[0])
    yield attention.step((0, 0, 259), (1, 0, 3))[1].tobytes()
    yield attention.step((0, 259, 260), (1, 3, 4))[1].tobytes()

    recurrence = Recurrence(ops)
    yield np.concatenate(recurrence.step(Run(0, 0, 9, saves={4: 0}), Run(1, 0, 2, state=1))).tobytes()
    yield np.concatenate(recurrence.step(Run(0, 4, 5, state=2, load=0), Run(1, 2, 3, state=1))).tobytes()

    cache = ops.hidden_cache(WIDTH, 16, 1)
    ops.keep_hidden(batch, 16, cache, hidden, norm)
    yield ops.read(ops.gate(batch, ops.recall_hidden(batch, 16, cache), hidden), ROWS).tobytes()

    sampler = Sampler(device, Vocabulary([b"a"] * VOCABULARY, (), None), ROWS, 4, ROWS)
    for slot in range(ROWS):
        sampler.admit(slot, Request(slot, [1, 2], 9, Sampling(seed=slot, repetition_penalty=2)), [1, 2])
    picks = make_picks(device, [(row, row, 2) for row in range(ROWS)])
    logits = ops.logits(picks, hidden, norm, table)
    sampler.sample(picks, logits)
    sampler.post_process(picks)
    yield sampler.outcomes(ROWS), sampler.score(logits, [3] * ROWS)


@pytest.mark.parametrize("bits", [16, 4])
def test_results_are_the_same_on_any_threads_awake_or_asleep(cpu_device, bits):
    cpu_device.kernels.use_threads(1)
    expected = list(every_kernel(cpu_device, bits))
    for threads, pause in [(2, 0), (7, UNTIL_ASLEEP), (3, 0), (3, UNTIL_ASLEEP)]:
        cpu_device.kernels.use_threads(threads)
        for actual, wanted in zip(every_kernel(cpu_device, bits), expected, strict=True):
            assert actual == wanted
            time.sleep(pause)


def test_a_graph_is_right_while_pools_start_and_stop(cpu_device):
    ops, kernels = ExactOps(cpu_device), cpu_device.kernels
    batch, values = rows_only(ops, ROWS), ops.activation(np.zeros((ROWS, WIDTH)))
    ones = ops.vector(np.ones(WIDTH, np.float32))
    kernels.begin_capture()
    for _ in range(10):
        ops.add_bias(batch, values, ones)
    graph = kernels.end_capture()
    for threads in np.random.default_rng(0).integers(1, 9, 60).tolist():
        kernels.use_threads(9)  # stopped before its threads have had a job, or even started
        kernels.use_threads(threads)
        kernels.replay(graph)
    assert (ops.read(values, ROWS) == 600).all()


def test_other_threads_may_call_ops_beside_a_step(cpu_device):
    weights = random_bf16(np.random.default_rng(1), 130, WIDTH)

    def quantize(in_background=True):
        ops = NativeOps(cpu_device, 1, 1, 4, in_background=in_background)
        return ops.read(ops.embed(rows_only(ops, 1), ops.weight(weights)), 1).tobytes()

    def copy_blocks():
        cache, host = Records.of(cpu_device, weights), np.empty_like(weights[None, :2])
        cpu_device.kernels.copy_blocks(np.array([5, 3], np.int32), host, False, cache.buffer)
        return host.tobytes()

    def step():
        return list(every_kernel(cpu_device, 16))

    expected = {step: step(), quantize: quantize(False), copy_blocks: weights[[5, 3]].tobytes()}
    jobs = [step, step, *[quantize, copy_blocks] * 20]
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda job: job(), jobs)) == [expected[job] for job in jobs]
