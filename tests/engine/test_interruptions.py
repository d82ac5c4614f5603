"""A deadline and "answer now" inside the engine, where a test can choose the step at which they fall."""

from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from fastdeploy_lite.engine import engine as engine_module
from fastdeploy_lite.inter_communicator import messages
from fastdeploy_lite.request import Label, Phase, Request, Sampling, ThinkingEnd, ThinkingRules
from tests.gpu.c_device import CDevice
from tests.gpu.random_model import CLOSE, EOS, TINY, start_engine, write_random_model
from tests.support.engine_loop import take_turns

WRAP_UP = (10, 11, 12, 13, 14, 15)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_random_model(tmp_path_factory.mktemp("random"), **TINY)


def thinker(index, prompt_length=8, seconds=None):
    return Request(
        index,
        [5 + index] * prompt_length,
        24,
        Sampling(seed=index, logit_bias={CLOSE: -100.0, EOS: -100.0}),
        phase=Phase.THINKING,
        thinking_budget=20,
        thinking_rules=ThinkingRules(wrap_up=WRAP_UP, max_seconds=seconds),
        arrived=100,
    )


def ending(outputs):
    """How many thoughts the model chose, and why there were no more."""
    thoughts = tuple(output.token for output in outputs if output.label == Label.THINKING)
    (end,) = filter(None, (output.thinking_end for output in outputs))
    assert thoughts[-len(WRAP_UP) :] == WRAP_UP
    return len(thoughts) - len(WRAP_UP), end


@pytest.mark.parametrize("reason", [ThinkingEnd.DEADLINE, ThinkingEnd.CLIENT])
def test_an_interruption_keeps_its_place_through_a_preemption(folder, monkeypatch, reason):
    def run(blocks):
        engine = start_engine(CDevice("portable"), folder, num_gpu_blocks_override=blocks)
        replies = [], []
        monkeypatch.setattr(
            engine_module,
            "time",
            SimpleNamespace(perf_counter=float, monotonic=lambda: 100 + len(replies[1])),
        )
        engine.add(thinker(0))
        engine.add(thinker(1, seconds=5 if reason == ThinkingEnd.DEADLINE else None))
        while engine.busy:
            if len(replies[1]) == 5 and reason == ThinkingEnd.CLIENT:
                engine.answer_now(1)
            for output in engine.step():
                replies[output.request_id].append(output)
        return replies, engine.resource_manager.stats().preemptions

    # Each needs a second block at its ninth token, which is inside the wrap-up.
    (roomy, never), (cramped, preemptions) = run(8), run(2)
    assert [ending(reply) for reply in roomy] == [(14, ThinkingEnd.BUDGET), (5, reason)]
    assert cramped == roomy and never == 0 < preemptions


def test_an_interruption_during_a_chunked_prefill_or_in_the_queue_leaves_only_the_wrap_up(folder):
    engine = start_engine(
        CDevice("portable"), folder, max_num_seqs=1, max_num_batched_tokens=8, max_model_len=64
    )
    replies = [], []
    for index in range(2):
        engine.add(thinker(index, prompt_length=30))
    assert not engine.step()
    for index in range(3):
        engine.answer_now(index)
    while engine.busy:
        for output in engine.step():
            replies[output.request_id].append(output)
    assert [ending(reply) for reply in replies] == [(0, ThinkingEnd.CLIENT)] * 2


def test_only_the_step_of_an_interruption_copies_more_to_the_device(folder):
    device = CDevice("portable")
    engine, upload, sizes = start_engine(device, folder, max_model_len=64), device.kernels.upload, []
    device.kernels.upload = lambda values, *rest: (sizes.append(values.nbytes), upload(values, *rest))
    engine.add(thinker(0, seconds=1e12))
    engine.step()
    copies = []
    for step in range(4):
        sizes.clear()
        if step >= 1:
            engine.answer_now(0)
        engine.step()
        copies.append(len(sizes))
    assert copies == [1, 2, 1, 1]


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("compiling", [False, True])
def test_the_message_reaches_a_request_mid_step_or_while_its_grammar_compiles(folder, overlap, compiling):
    engine, grammar, outputs = start_engine(CDevice("portable"), folder, max_model_len=64), Future(), []
    if compiling:
        engine.prepare = lambda _: [SimpleNamespace(future=grammar), None]
    sent = {0: messages.Add([thinker(0)]), 3: messages.AnswerNow([0])}
    for turn, new in enumerate(take_turns(engine, sent, 16, overlap=overlap)):
        outputs += new
        if turn == 4:
            grammar.set_result(None)
    assert ending(outputs) == (0 if compiling else 3 + overlap, ThinkingEnd.CLIENT)
