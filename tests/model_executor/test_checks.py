"""Ops refuse what they cannot safely follow. Under scripts/sanitize.sh, what they accept must be harmless."""

import re
from collections import defaultdict
from itertools import product

import numpy as np
import pytest

from fastdeploy_lite.model_executor.ops import layout
from fastdeploy_lite.model_executor.ops.device import Records
from fastdeploy_lite.model_executor.ops.interface import Router, VisionExperts, make_batch, with_places
from fastdeploy_lite.model_executor.ops.native import NativeOps
from fastdeploy_lite.model_executor.pre_and_post_process import Sampler, _markers_record, _slot_record
from fastdeploy_lite.model_executor.self_check import check_kernels, make_picks, random_bf16, relative_error
from fastdeploy_lite.request import Markers, Phase, Request, Sampling, ThinkingRules, Vocabulary
from tests.gpu.c_device import CDevice
from tests.model_executor.test_delta_rule import SMALL, Recurrence, Run
from tests.model_executor.test_ops import ExactOps, random_norm, rows_only

LOWEST, HIGHEST = -(2**31), 2**31 - 1
TOKENS = 37
VOCABULARY = Vocabulary(
    [b"a"] * TOKENS, (0, 1), Markers(2, 3, (4, 3, 4), (5, 4)), hidden_runs=((6, 6), (7, 8))
)
HISTORY = [5, 6, 7, 8]
REQUEST = Request(
    0,
    HISTORY[:2],
    9,
    Sampling(repetition_penalty=2, logit_bias={9: 1, 10: 1}, bad_words=[[8, 11]], stop_token_ids=[12, 13]),
    phase=Phase.THINKING,
    thinking_budget=5,
    thinking_rules=ThinkingRules(3, (14, 15), (16, 17), loop_guard=True),
)


def refusal(call, *values):
    try:
        call(*values)
    except ValueError as error:
        return str(error)
    return None


def step_to_check(rows=((1, 16, 0), (2, 17, 0)), picks=((0, 1, 17), (1, 1, 18)), blocks=(3, 0)):
    arrays = np.array(list(picks), layout.PICK), np.array(list(rows), layout.ROW), np.array(blocks, "i4")
    return [TOKENS, 16, 4, 2, 20, *(value for array in arrays for value in (len(array), array))]


def recurrent_step_to_check(first=(1, 16, -1, -1), second=(1, 16, -1, -1)):
    """With two states, three snapshots, and two rows that may be unsettled."""
    return [*step_to_check(), 2, 3, 2, np.array([first, second], layout.STATE_ROW)]


def contents(device, value):
    if isinstance(value, np.ndarray):
        return value.copy()
    copy = np.empty(tuple(value.shape), np.uint8)
    device.kernels.download(value, copy)
    return copy


def record_calls(device, reference):
    """Good calls of each op: their arguments, and what the arrays among them held beforehand."""
    calls, real = defaultdict(list), type(device)(device.target)
    for name, op in vars(real.kernels).items():

        def recorded(*values, name=name, op=op):
            held = {i: contents(real, value) for i, value in enumerate(values) if not np.isscalar(value)}
            calls[name, len(values)].append((values, held))
            return op(*values)

        setattr(device.kernels, name, recorded)
    check_kernels(device, reference)
    batch, cache = make_batch(device, ([1, 2], 2, [0])), device.empty(3, 32)
    Sampler(device, VOCABULARY, 2, 5, 2).write_drafts(make_picks(device, [(0, 1, 3), (1, 1, 4)]), batch.rows)
    device.kernels.copy_blocks(np.array([1, 2], "i4"), np.empty((2, 64), np.uint8), False, cache, cache)
    device.kernels.check_step(*step_to_check())
    device.kernels.check_step(*recurrent_step_to_check())
    return real, calls


def spoilt_arrays(array, rng):
    rows = array.reshape(len(array), -1)
    yield from (rows[:-1], rows[:1], rows[:, :-1], rows[:, :-4], rows[:, : rows.shape[1] // 2])
    yield from (np.tile(rows, (1, 2)), rows.reshape(1, -1))
    if array.nbytes % 4 == 0 and array.nbytes <= 1024:  # so not a packed weight, whose bytes are trusted
        for word in rng.permutation(array.nbytes // 4)[:6]:
            for bad in (LOWEST, -1, 2, 300, 2**20, HIGHEST):
                words = array.copy().reshape(-1).view(np.int32)
                words[word] = bad
                yield words.view(array.dtype).reshape(array.shape)


def test_each_argument_spoilt_in_turn_is_refused_or_harmless(cpu_device, reference):
    rng, (device, calls) = np.random.default_rng(0), record_calls(cpu_device, reference)
    without_arrays = {"begin_capture", "end_capture", "replay", "device_memory", "use_threads"}
    assert {name for name, _ in calls} == set(vars(device.kernels)) - without_arrays

    def like(original, array):
        if isinstance(original, np.ndarray):
            return array.copy()
        return Records.of(device, array.copy()).buffer if array.size else device.empty(*array.shape)

    def restore(values, held):
        for index, array in held.items():
            if isinstance(values[index], np.ndarray):
                values[index][...] = array
            else:
                device.kernels.upload(array, values[index], 0)

    for (name, _), recorded in calls.items():
        op = getattr(device.kernels, name)
        for choice in {1 % len(recorded), len(recorded) - 1, rng.integers(len(recorded))}:
            values, held = recorded[choice]
            restore(values, held)
            op(*values)
            for index, value in enumerate(values):
                if index in held:
                    spoilt = [1, *(like(value, array) for array in spoilt_arrays(held[index], rng))]
                else:
                    spoilt = [-1, 0, 0.5, value - 1, value + 1, value // 2, 2 * value, 2**24, HIGHEST, np.nan]
                if name == "post_process_normal":  # Paddle's operator takes only its declared types
                    spoilt = [bad for bad in spoilt if type(bad) is type(value)]
                for bad in spoilt:
                    restore(values, held)
                    complaint = refusal(op, *values[:index], bad, *values[index + 1 :])
                    assert complaint is None or re.search(f"{name}: |contiguous rows", complaint)
                    assert complaint or np.isscalar(bad) == np.isscalar(value)


def spoilt_records(records):
    """Yields each field's name, with copies in which it, or one of its first items, is a bad number."""
    state = [("state", name) for name in layout.REPLY_STATE.names] + [("interruption", "reason")]
    paths = [(name,) for name in records.dtype.names if not records.dtype[name].names]
    for path in paths + (state if records.dtype == layout.SLOT else []):
        for bad, item in product((LOWEST, -2, TOKENS, 2049, HIGHEST), range(2)):
            field = spoilt = records.copy()
            for name in path:
                field = field[name]
            if field.dtype.kind != "u" and item < field.size:
                field.flat[item] = np.nan if field.dtype.kind == "f" and bad == -2 else bad
                yield path[-1], bad, spoilt


# Fields that are counts, cursors or token ids.
FOLLOWED = {
    *("prompt_length", "length", "thought", "answered", "cut_by", "reason", "closer_cursor", "wait_cursor"),
    *("stop_count", "bias_count", "bad_words_size", "wait_length", "wrap_up_length"),
    *("stop_ids", "bias_ids", "bad_words", "wait", "wrap_up", "history"),
    *("think_start_id", "think_end_id", "closer_length", "eos_count", "closer", "eos_ids"),
    *("wrap_cursor", "answer_opener_length", "answer_opener", "hidden_runs", "hidden_firsts", "hidden_lasts"),
}


def spoilt_slots():
    markers, slot, history = _markers_record(VOCABULARY), _slot_record(REQUEST), np.array(HISTORY, "i4")
    yield from ((name, bad, (each, slot, history)) for name, bad, each in spoilt_records(markers))
    yield from ((name, bad, (markers, each, history)) for name, bad, each in spoilt_records(slot))
    for bad, place in product((-1, TOKENS), range(len(history))):
        yield "history", bad, (markers, slot, np.where(np.arange(len(history)) == place, bad, history))


def test_a_spoilt_slot_is_refused_alike_by_the_sampler_and_the_host_s_check(cpu_device):
    sampler, gpu = Sampler(cpu_device, VOCABULARY, 1, len(HISTORY) + 1, 1), CDevice("emulated")
    picks = make_picks(cpu_device, [(0, 0, len(HISTORY))])
    logits = Records.of(cpu_device, np.zeros((1, TOKENS), np.float32)).buffer
    markers_buffer, _, slots_buffer, history_buffer, *_ = sampler._state
    refused = set()
    for name, bad, records in spoilt_slots():
        for record, buffer in zip(records, (markers_buffer, slots_buffer, history_buffer), strict=True):
            cpu_device.kernels.upload(record, buffer, 0)
        complaint = refusal(sampler.sample, picks, logits)
        assert refusal(gpu.kernels.check_slot, TOKENS, *records) == (
            complaint and complaint.replace("sample", "check_slot")
        )
        if complaint:
            refused.add(name)
            sampler.propose([0])
            assert name == "history" or refusal(sampler.post_process, picks)
        else:
            assert name not in FOLLOWED or bad == TOKENS  # as a count, that one can be in range
            sampler.post_process(picks)
            assert 0 <= sampler.outcomes(1)[0][0] < TOKENS
    assert refused == FOLLOWED


@pytest.mark.parametrize(
    ("spoilt", "complaint"),
    [
        ({}, None),
        ({"rows": [(TOKENS, 16, 0), (2, 17, 0)]}, "a token is out of range"),
        ({"rows": [(1, 32, 0), (2, 17, 0)]}, "a position is out of range"),
        ({"rows": [(1, 16, 0), (2, 0, 2)]}, "a block list is out of range"),
        ({"blocks": [4, 0]}, "a block is out of range"),
        ({"picks": [(2, 1, 17)]}, "a picked row is out of range"),
        ({"picks": [(0, 2, 17)]}, "a slot is out of range"),
        ({"picks": [(0, 1, 20)]}, "a length is out of range"),
        ({"picks": [(0, 1, 17), (1, 1, 17)]}, "a slot's picks must follow one another"),
        ({"picks": [(0, 1, 17), (0, 0, 5), (1, 1, 18)]}, "a slot's picks must follow one another"),
    ],
    ids=str,
)
def test_the_host_s_check_of_a_step(device, spoilt, complaint):
    found = refusal(device.kernels.check_step, *step_to_check(**spoilt))
    assert found == (complaint and f"check_step: {complaint}")


@pytest.mark.parametrize(
    ("spoilt", "complaint"),
    [
        ({"first": (1, 17, 2, 2), "second": (1, 17, 2, 0)}, None),
        ({"first": (2, 16, -1, -1)}, "a state"),
        ({"first": (-1, 16, -1, -1)}, "a state"),
        ({"first": (1, 15, -1, -1)}, "settled"),
        ({"first": (1, 18, -1, -1)}, "settled"),
        ({"first": (1, LOWEST, -1, -1)}, "settled"),
        ({"first": (1, 16, 3, -1)}, "a snapshot"),
        ({"first": (1, 16, -2, -1)}, "a snapshot"),
        ({"second": (1, 16, -1, 3)}, "a snapshot"),
    ],
    ids=str,
)
def test_the_host_s_check_of_a_step_s_states(device, spoilt, complaint):
    found = refusal(device.kernels.check_step, *recurrent_step_to_check(**spoilt))
    assert found == (complaint and f"check_step: {complaint} is out of range")


@pytest.mark.parametrize(
    ("spoilt", "complaint"),
    [
        ({"state": 3}, "a state"),
        ({"unsettled": 0}, "settled"),
        ({"unsettled": SMALL.pending + 1}, "settled"),
        ({"load": 3}, "a snapshot"),
        ({"saves": {5: 3}}, "a snapshot"),
    ],
    ids=str,
)
def test_the_delta_rule_refuses_bad_indices(cpu_device, spoilt, complaint):
    with pytest.raises(ValueError, match=f"delta_rule: {complaint} is out of range"):
        Recurrence(ExactOps(cpu_device)).step(Run(1, 0, 2, state=1), Run(0, 0, 6, **spoilt))


@pytest.mark.parametrize(
    ("claim", "complaint"),
    [
        ({"key_heads": 3}, "value_heads is out of range"),
        ({"key_dim": 48}, "key_dim is out of range"),
        ({"value_dim": 288}, "value_dim is out of range"),
        ({"taps": 9}, "taps is out of range"),
        ({"pending": 65}, "pending is out of range"),
        ({"pending": SMALL.pending + 1}, "states has the wrong width"),
        ({"pending": SMALL.pending - 1}, "states has the wrong width"),
    ],
    ids=str,
)
def test_the_delta_rule_refuses_bad_shapes(device, claim, complaint):
    recurrence = Recurrence(ExactOps(device))
    recurrence.shape = SMALL._replace(**claim)
    with pytest.raises(ValueError, match=f"delta_rule: {complaint}"):
        recurrence.step(Run(0, 0, 1))


def test_a_bad_request_is_not_admitted(device):
    with pytest.raises(ValueError, match="bias_ids is out of range"):
        request = Request(0, HISTORY, 1, Sampling(logit_bias={TOKENS: 1}))
        Sampler(device, VOCABULARY, 1, 9, 1).admit(0, request, HISTORY)


def test_the_picks_of_a_slot_cannot_move_its_state_past_its_history(cpu_device):
    sampler = Sampler(cpu_device, VOCABULARY, 1, len(HISTORY) + 1, 2)
    sampler.admit(0, REQUEST, HISTORY)
    sampler.propose([5, 5])
    with pytest.raises(ValueError, match="must follow one another"):
        sampler.post_process(make_picks(cpu_device, [(0, 0, len(HISTORY))] * 2))


@pytest.mark.parametrize("claim", [{"outputs": 64}, {"inputs": 20}, {"outputs": 64, "inputs": 80}], ids=str)
def test_a_packed_weight_cannot_pass_for_another_shape(cpu_device, claim):
    ops = ExactOps(cpu_device)
    weight = ops.weight(random_bf16(np.random.default_rng(0), 200, 40))
    with pytest.raises(ValueError, match="was not packed in this shape"):
        ops.embed(rows_only(ops, 1), weight._replace(**claim))


def test_banks_of_experts_may_differ_in_their_bits(cpu_device):
    def run(vision_bits):
        rng, ops = np.random.default_rng(0), ExactOps(cpu_device)

        def bank(ops):
            gate, up, down = (random_bf16(rng, 64, 64) for _ in range(3))
            routing = ops.activation(np.ones((1, 64))), ops.vector(np.zeros(1, np.float32))
            return *routing, ops.gated_weight(gate, up), ops.stacked_weight(down)

        (gates, bias, *text), vision = bank(ops), VisionExperts(*bank(ExactOps(cpu_device, vision_bits)))
        batch = with_places(cpu_device, rows_only(ops, 1), [(0, 0, 0, 1)])
        given = ops.activation(np.ones((1, 64))), random_norm(ops, 64), Router(gates, bias, 1, 0, True)
        return ops.read(ops.add_experts(batch, *given, *text, vision), 1)

    assert relative_error(run(8), run(16)) < 0.05


def test_arrays_must_have_the_right_type_and_be_writable(device):
    kernels, buffer = device.kernels, device.empty(2, 16)
    frozen, blocks = np.frombuffer(bytes(16), np.uint8)[None], np.zeros(1, "i4")
    with pytest.raises(ValueError, match="parts has the wrong type"):
        NativeOps(device, 1, 1).weight(np.ones((2, 8), np.float16))
    with pytest.raises(ValueError, match="parts is empty"):
        NativeOps(device, 1, 1).weight(np.ones((2, 0), np.uint16))
    with pytest.raises(ValueError, match="blocks has the wrong type"):
        kernels.copy_blocks(blocks.astype("f4"), frozen, True, buffer)
    with pytest.raises(ValueError, match="blocks is misaligned"):
        kernels.copy_blocks(np.zeros(5, np.uint8)[1:].view("i4"), frozen, True, buffer)
    with pytest.raises(ValueError, match="target is read-only"):
        kernels.download(buffer, frozen)
    with pytest.raises(ValueError, match="host is read-only"):
        kernels.copy_blocks(blocks, frozen, False, buffer)
    kernels.copy_blocks(blocks, frozen, True, buffer)
    assert not contents(device, buffer)[0].any()


def test_the_gpu_s_arrays_must_be_where_they_are_used_and_aligned():
    gpu, host = CDevice("emulated"), np.zeros((1, 16), np.uint8)
    buffer = gpu.empty(1, 16)
    with pytest.raises(ValueError, match="bias is on the wrong device"):
        gpu.kernels.add_bias(1, buffer, host, 0)
    with pytest.raises(ValueError, match="source is on the wrong device"):
        gpu.kernels.upload(buffer, buffer, 0)
    with pytest.raises(ValueError, match="values is on the wrong device"):
        CDevice("portable").kernels.add_bias(1, buffer, host, 0)
    with pytest.raises(ValueError, match="bias is misaligned"):
        gpu.kernels.add_bias(1, buffer, gpu.empty(1, 20)[:, 4:], 0)


def test_a_graph_cannot_hold_another(cpu_device):
    kernels = cpu_device.kernels
    kernels.begin_capture()
    complaints = refusal(kernels.begin_capture), refusal(kernels.replay, 0)
    kernels.end_capture()
    assert all("cannot hold another" in str(complaint) for complaint in complaints)


def test_paddle_s_binding_takes_only_plain_memory():
    import paddle

    from fastdeploy_lite.model_executor.ops.paddle_device import PaddleDevice

    device, host = PaddleDevice("portable"), np.zeros((4, 4), np.uint8)
    buffer = device.empty(4, 4)
    for tensor in (paddle.zeros([4, 4], "float16"), buffer[:, :2], buffer[0, 0]):
        with pytest.raises(ValueError, match="a tensor must be contiguous rows of uint8"):
            device.kernels.upload(host[0], tensor, 0)
    for array in (host[:, :2], np.array(1), np.array([None]), np.zeros(1, [("field", object)])):
        with pytest.raises(ValueError, match="an array must be contiguous rows of numbers"):
            device.kernels.download(buffer, array)
