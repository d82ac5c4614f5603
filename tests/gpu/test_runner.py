"""The real scheduler, runner and decoder through the C interface: on a GPU in published shapes."""

import itertools
from collections import Counter

import numpy as np
import pytest
import torch
import transformers

from fastdeploy_lite.cache_manager.block_pool import chained_hash
from fastdeploy_lite.config import Config
from fastdeploy_lite.engine.engine import Engine
from fastdeploy_lite.errors import StartupError
from fastdeploy_lite.model_executor.self_check import check_kernels
from fastdeploy_lite.request import Label, Phase, Request, Sampling
from fastdeploy_lite.worker.gpu_model_runner import GPUModelRunner
from tests.gpu.c_device import CDevice
from tests.gpu.random_model import (
    CLOSE,
    EOS,
    HYBRID,
    QWEN3_5_2B,
    SMOLLM3_3B,
    TINY,
    run_to_the_end,
    start_engine,
    vocabulary_of,
    write_random_model,
)
from tests.support.hybrid import add_mtp_head

# As many as leave both the few-row and the many-row products to be replayed.
BUDGETS = [0, 1, 2, 7, 11, -1, 3, 4, 5, 6]
# The emulator is slow, so its models have one layer of each kind.
SHALLOW = TINY | {"num_hidden_layers": 2}
on_both_models = pytest.mark.parametrize("folder", ["dense", "hybrid"], indirect=True)


@pytest.fixture
def gpu(gpu_name):
    return CDevice(gpu_name)


@pytest.fixture(scope="module")
def dense(gpu_name, tmp_path_factory):
    place, shape = (
        ("cuda", SMOLLM3_3B) if gpu_name == "cuda" else ("cpu", SHALLOW | {"no_rope_layers": [1, 0]})
    )
    return write_random_model(tmp_path_factory.mktemp("dense"), place=place, **shape)


@pytest.fixture(scope="module")
def hybrid(gpu_name, tmp_path_factory):
    tiny = SHALLOW | HYBRID | {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.1}
    place, shape = ("cuda", QWEN3_5_2B | {"num_hidden_layers": 8}) if gpu_name == "cuda" else ("cpu", tiny)
    add_mtp_head(
        folder := write_random_model(tmp_path_factory.mktemp("hybrid"), "Qwen3_5Text", place, **shape)
    )
    return folder


@pytest.fixture
def folder(request):
    return request.getfixturevalue(getattr(request, "param", "dense"))


@pytest.fixture
def one_torch_thread():
    """On a busy machine, its threads spend longer waiting for each other than a tiny model takes."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def requests():
    rng, bias = np.random.default_rng(0), {CLOSE: -100.0, EOS: -100.0}
    return [
        Request(
            id=index,
            prompt=rng.integers(5, 300, 150 if index == 3 else 3 + index).tolist(),
            max_tokens=24 - index,
            sampling=Sampling(seed=index, top_p=0.95, logit_bias=bias),
            phase=Phase.THINKING,
            thinking_budget=budget,
            logprobs=0,
        )
        for index, budget in enumerate(BUDGETS)
    ]


def count_calls(device, *ops):
    calls = Counter()
    for op in ops:

        def counted(*values, op=op, kernel=getattr(device.kernels, op)):  # noqa: B008
            calls[op] += 1
            return kernel(*values)

        setattr(device.kernels, op, counted)
    return calls


@pytest.mark.parametrize(
    ("folder", "blocks", "drafts"),
    [
        ("dense", 64, None),
        ("dense", 14, None),
        ("dense", 64, "model"),
        ("hybrid", 14, None),
        ("hybrid", 64, "mtp"),
    ],
    ids=["roomy", "preempted", "drafted", "hybrid and preempted", "hybrid and drafted"],
    indirect=["folder"],
)
def test_budgets_are_exact_and_logprobs_are_transformers_s_under_graph_replay(
    gpu, folder, eager_drafts, one_torch_thread, blocks, drafts
):
    calls = count_calls(gpu, "replay")
    engine = start_engine(
        gpu,
        folder,
        drafts,
        max_num_seqs=16,
        max_num_batched_tokens=256 if blocks > 14 else 64,
        num_gpu_blocks_override=blocks,
    )
    replies, stats = run_to_the_end(engine, requests()), engine.stats()
    assert calls["replay"] >= 12 and bool(stats.preemptions) == (blocks == 14)
    assert not drafts or stats.drafts > stats.accepted_drafts > 20
    thoughts = [[output.label for output in reply].count(Label.THINKING) for reply in replies]
    assert thoughts == [19 if budget < 0 else budget for budget in BUDGETS]
    assert all(
        reply[budget].token == CLOSE for reply, budget in zip(replies, BUDGETS, strict=True) if budget >= 0
    )

    def transformers_logprobs(dtype):
        model, found = (
            transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(gpu.place),
            [],
        )
        for request, reply in zip(requests(), replies, strict=True):
            tokens = torch.tensor(request.prompt + [output.token for output in reply], device=gpu.place)
            with torch.no_grad():
                logprobs = model(tokens[None, :-1]).logits[0].float().log_softmax(-1)
            found += logprobs.gather(1, tokens[1:, None])[-len(reply) :, 0].tolist()
        return np.array(found)

    exact, rounded = transformers_logprobs(torch.float32), transformers_logprobs(torch.bfloat16)
    ours = np.array([output.scores.logprob for reply in replies for output in reply])
    print(f"Mean error: ours {abs(ours - exact).mean():.4f}, bf16 {abs(rounded - exact).mean():.4f}")
    assert abs(ours - exact).mean() < abs(rounded - exact).mean()


@on_both_models
def test_a_decode_step_makes_one_copy_in_and_one_out(gpu, folder):
    calls = count_calls(gpu, "upload", "download", "replay", "attend")
    engine = start_engine(gpu, folder, max_model_len=64, max_num_seqs=2)
    for index in range(2):
        engine.add(Request(index, [7, 8, 9], 20, Sampling(ignore_eos=True)))
    for _ in range(4):
        calls.clear()
        engine.step()
    assert calls == {"upload": 1, "replay": 1, "download": 1}


@pytest.mark.parametrize("drafts", [None, "ngram"])
def test_a_step_starts_before_it_is_scheduled_and_that_changes_no_reply(gpu, folder, drafts):
    """The replies cross blocks, and one ends by length, one by a stop token and one by its client."""

    def run(ahead, stops=()):
        engine = start_engine(gpu, folder, drafts, max_num_seqs=3, num_gpu_blocks_override=12)
        engine._runner.can_run_ahead, replies, early = ahead, [[], [], [], []], 0
        for index in range(4):
            sampling = Sampling(seed=index, ignore_eos=True, stop_token_ids=list(stops) * (index == 1))
            engine.add(Request(index, [7 + index] * (9 + index), 14 + 3 * index, sampling))
        for step in itertools.takewhile(lambda _: engine.busy, itertools.count()):
            early += engine._runner.is_ahead
            if step == 5:
                engine.abort(2)
            for output in engine.step():
                replies[output.request_id].append(output.token)
        assert engine.stats().free_blocks == engine.limits.blocks
        return replies, early

    stops = [run(False)[0][1][9]]
    (expected, _), calls = run(False, stops), count_calls(gpu, "replay")
    replies, early = run(True, stops)
    assert replies == expected and len(replies[1]) <= 10 and early >= 12
    # Only the abort costs a pass: any other that began early was the one that was then scheduled.
    assert calls["replay"] <= 5 + len(replies[3]) + 1


def test_a_step_that_starts_early_saves_the_snapshot_that_is_due(gpu, hybrid):
    """A newcomer discards the pass that saves the first, and a next turn starts from the second."""

    def run(ahead):
        engine = start_engine(gpu, hybrid, max_num_seqs=2, num_gpu_blocks_override=12)
        engine._runner.can_run_ahead, outputs, early = ahead, [], set()
        engine.add(first := Request(0, list(range(5, 16)), 24, Sampling(seed=0, ignore_eos=True), logprobs=0))
        while engine.busy:
            rows = len(first.prompt) + len(outputs)  # once this step is done
            early |= {rows} if engine._runner.is_ahead else set()
            if rows == 16:
                engine.add(Request(1, [7], 1, Sampling()))
            outputs += [output for output in engine.step() if output.request_id == 0]
        prompt = first.prompt + [output.token for output in outputs]
        (later,) = run_to_the_end(
            engine, [Request(2, prompt, 2, Sampling(seed=2, ignore_eos=True), logprobs=0)]
        )
        assert later[0].prompt.cached_tokens == 32
        return outputs + later, early

    (expected, _), (outputs, early) = run(False), run(True)
    assert outputs == expected and early >= {16, 32}


def test_a_step_with_a_bad_snapshot_never_reaches_the_device(gpu, hybrid):
    calls = count_calls(gpu, "delta_rule")
    engine = start_engine(gpu, hybrid, max_num_seqs=2, num_gpu_blocks_override=8, num_state_snapshots=3)
    engine.add(Request(0, [7, 8, 9], 20, Sampling(ignore_eos=True)))
    engine.step()
    engine.resource_manager.running[0].saves[4] = 3
    calls.clear()
    with pytest.raises(ValueError, match="a snapshot is out of range"):
        engine.step()
    assert not calls or gpu.target != "cuda"


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda sequence: sequence.tokens.__setitem__(-1, 10**6), "a token"),
        (lambda sequence: sequence.blocks.__setitem__(0, 8), "a block"),
        (lambda sequence: setattr(sequence, "slot", 2), "a slot"),
    ],
)
def test_a_step_with_a_bad_index_never_reaches_the_device(gpu, folder, spoil, complaint):
    calls = count_calls(gpu, "replay")
    engine = start_engine(gpu, folder, max_model_len=64, max_num_seqs=2, num_gpu_blocks_override=8)
    engine.add(Request(0, [7, 8, 9], 20, Sampling(ignore_eos=True)))
    for _ in range(4):
        engine.step()
    spoil(engine.resource_manager.running[0])
    calls.clear()
    with pytest.raises(ValueError, match=f"{complaint} is out of range"):
        engine.step()
    assert not calls or gpu.target != "cuda"


def test_the_start_up_check_passes(gpu, reference):
    check_kernels(gpu, reference)


@pytest.mark.parametrize(
    "op",
    [
        "embed",
        "rotation",
        "project_qkv",
        "attend",
        "delta_rule",
        "gate",
        "keep_hidden",
        "recall_hidden",
        "project",
        "layer_norm",
        "add_bias",
        "add_gated_mlp",
        "add_experts",
        "logits",
        "post_process_normal",
        "score",
    ],
)
def test_the_start_up_check_refuses_a_kernel_that_does_nothing(gpu, reference, op):
    setattr(gpu.kernels, op, lambda *values: 0)
    with pytest.raises(StartupError, match="does not match the reference"):
        check_kernels(gpu, reference)


def record_drafts(runner):
    guesses, draft = [], runner.draft
    runner.draft = lambda *values: (guesses.append(draft(*values)), guesses[-1])[1]
    return guesses


def take_in(source, target, hashes, places):
    """Names scattered blocks of the target pool. Returns the source's blocks, and those."""
    held = target.acquire((), 8)
    for place, digest in zip(places, hashes, strict=True):
        target.publish(held[place], digest)
    target.release(held)
    return source.cached_prefix(hashes), [held[place] for place in places]


def copy_between(copiers, blocks):
    host = np.empty(len(blocks[0]) * copiers[0].block_bytes, np.uint8)
    for copier, own, to_device in zip(copiers, blocks, (False, True), strict=True):
        copier.copy_blocks(own, host, to_device=to_device)


@pytest.mark.parametrize(("folder", "drafts"), [("dense", None), ("hybrid", "mtp")], indirect=["folder"])
def test_blocks_copied_between_runners_give_the_same_reply(gpu, folder, eager_drafts, drafts):
    """An MTP head adds a cache of another width, which shows only in its drafts."""
    request = Request(0, list(range(5, 75)), 4, Sampling(seed=1, ignore_eos=True), logprobs=0)
    source, target = (
        start_engine(gpu, folder, drafts, max_num_seqs=2, num_gpu_blocks_override=12) for _ in range(2)
    )
    run_to_the_end(source, [request])
    guesses = [record_drafts(engine._runner) for engine in (source, target)]
    (expected,) = run_to_the_end(source, [request])  # from the prefix cache, as the target's will be
    hashes = list(
        itertools.accumulate(
            [request.prompt[i : i + 16] for i in range(0, 64, 16)], chained_hash, initial=bytes(32)
        )
    )[1:]
    caches, managers = zip(
        *((each._runner.cache, each.resource_manager) for each in (source, target)), strict=True
    )
    blocks = take_in(*(manager.pool for manager in managers), hashes, places=(5, 6, 0, 3))
    copy_between([cache.blocks for cache in caches], blocks)
    if caches[0].snapshots:
        snapshots = take_in(*(manager.snapshots.pool for manager in managers), hashes[-1:], places=[5])
        layers = [list(caches[0].snapshots.blocks_of(b"", *each).values()) for each in snapshots]
        copy_between([cache.snapshots for cache in caches], layers)
    assert run_to_the_end(target, [request]) == [expected] and expected[0].prompt.cached_tokens == 64
    assert guesses[0] == guesses[1] and bool(guesses[0]) == bool(drafts)


@on_both_models
def test_a_largest_step_runs_before_the_cache_is_sized_and_changes_no_reply(gpu, folder):
    def start(**options):
        config = Config(max_model_len=24, max_num_seqs=3, max_num_batched_tokens=40, **options)
        return Engine(GPUModelRunner(gpu, config, folder, vocabulary_of(folder)))

    request = Request(0, [7, 8, 9], 5, Sampling(ignore_eos=True), logprobs=0)
    expected, events, attend = (
        run_to_the_end(start(num_gpu_blocks_override=6), [request]),
        [],
        gpu.kernels.attend,
    )
    gpu.kernels.attend = lambda rows, *rest: (events.append(rows), attend(rows, *rest))[1]
    gpu.kernels.device_memory = lambda total: (events.append("sized" if total else None), 2**40)[1]
    engine = start()
    assert run_to_the_end(engine, [request]) == expected
    if engine._runner.cache.snapshots:
        events.remove("sized")  # for the share of recurrent states, which the slots of the step depend on
    assert 40 in events[: events.index("sized")]
