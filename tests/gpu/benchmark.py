"""The engine on random weights, beside the device's limits and transformers. scripts/test_gpu.sh runs it."""

import argparse
import gc
import statistics
import tempfile
import time
from itertools import islice
from pathlib import Path

import numpy as np
import torch
import transformers

from fastdeploy_lite.model_executor.ops import layout
from fastdeploy_lite.model_executor.ops.device import Records
from fastdeploy_lite.model_executor.ops.native import NativeOps
from fastdeploy_lite.model_executor.self_check import check_kernels
from fastdeploy_lite.request import Request, Sampling
from tests.gpu.c_device import CDevice
from tests.gpu.random_model import HYBRID, QWEN3_5_2B, SMOLLM3_3B, TINY, start_engine, write_random_model

# Each model's family, its shape, and a tiny one on which to try this script.
MODELS = {
    "SmolLM3-3B": ("SmolLM3", SMOLLM3_3B, TINY),
    "Qwen3.5-2B": ("Qwen3_5Text", QWEN3_5_2B, TINY | HYBRID),
}
ROWS = {"one stream": (1, 128), "64 streams": (64, 512), "prefill": (1, 2048)}
SIZES = {"max_model_len": 2304, "max_num_seqs": 64, "max_num_batched_tokens": 2048}


def seconds(work, repeats, warm_up=3):
    times = []
    for _ in range(warm_up + repeats):
        started = time.perf_counter()
        work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return statistics.median(times[warm_up:])


def limits(place, side):
    """Bytes a second of a copy, reads and writes both counted, and operations a second of a bf16 product."""
    source = torch.randn(8 * side, side, device=place)
    target, square = torch.empty_like(source), source[:side].bfloat16()
    copy, product = seconds(lambda: target.copy_(source), 10), seconds(lambda: square @ square, 10)
    return 2 * source.nbytes / copy, 2 * side**3 / product


def admit(engine, streams, context, tokens):
    engine.reset()
    for index, prompt in enumerate(np.random.default_rng().integers(5, 300, (streams, context)).tolist()):
        engine.add(
            Request(index, prompt, tokens, Sampling(seed=index, temperature=0.6, top_p=0.95, ignore_eos=True))
        )
    while engine.busy and len(engine.step()) < streams:
        pass


def report_drafts(engine, tokens):
    """The first reply teaches the speculator what its passes cost."""
    for length in (3 * tokens, tokens):
        admit(engine, 1, 128, 1 + length)
        started = time.perf_counter()
        while engine.busy:
            engine.step()
    rate, stats = tokens / (time.perf_counter() - started), engine.stats()
    print(f"one stream, draft model: {rate:,.0f} tokens/s", end=", ")
    print(f"{stats.accepted_drafts} of {stats.drafts} drafts accepted")


def sampling_seconds(engine, device):
    """Of the two ops alone, for further tokens from the last step's logits."""
    runner, running = engine._runner, engine.resource_manager.running.values()
    last = np.array([(row, each.slot, len(each.tokens)) for row, each in enumerate(running)], layout.INDEX)
    steps = iter(
        [Records.of(device, (last + np.int32([0, 0, step])).view(layout.PICK).ravel()) for step in range(60)]
    )

    def sample():
        for picks in islice(steps, 10):
            runner._sampler.sample(picks, runner._logits[runner.weights.decoder])
            runner._sampler.post_process(picks)

    return seconds(sample, 3, warm_up=3) / 10


@torch.no_grad()
def transformers_seconds(model, streams, context, steps, compiled):
    """Of a prefill and of a greedy decode step, with a static cache."""
    cache = transformers.StaticCache(config=model.config, max_cache_len=context + steps + 8)
    prompts = torch.randint(5, 300, (streams, context), device=model.device)

    def prefill():
        cache.reset()
        model(prompts, past_key_values=cache, logits_to_keep=1)

    def decode(tokens, position):
        return model(tokens, position_ids=position, past_key_values=cache).logits.argmax(-1)

    prefill_seconds = seconds(prefill, 3, warm_up=1)
    step = torch.compile(decode, mode="reduce-overhead", dynamic=False) if compiled else decode
    tokens, position = prompts[:, -1:].clone(), torch.full((1, 1), context - 1, device=model.device)
    return prefill_seconds, steps and seconds(lambda: tokens.copy_(step(tokens, position.add_(1))), steps)


def report_rows(engine, device, peer, steps, bandwidth, peak):
    """A step must move the weights, the cached keys and values, and each recurrent matrix in and out. The
    arithmetic of a prefill is that of the products and of attention."""
    config, weights, decoder = peer.config, peer.num_parameters(), engine._runner.weights.decoder
    cached_bytes = decoder.block_bytes / engine._runner.config.block_size
    queries = cached_bytes / 4 * config.num_attention_heads / config.num_key_value_heads  # in all layers
    for row, (streams, context) in ROWS.items():
        if row == "prefill":
            took = seconds(lambda: admit(engine, streams, context, 1), 5)  # noqa: B023
            work = 2 * (weights - config.vocab_size * config.hidden_size) + 2 * queries * context
            print(
                f"{row}: {context / took:,.0f} tokens/s, {work * context / took / peak:.0%} of the bf16 peak"
            )
        else:
            admit(engine, streams, context, 1000)
            took = seconds(engine.step, steps)
            # As in the middle of the timed steps.
            cached = sum(each.computed - steps // 2 for each in engine.resource_manager.running.values())
            moved = 2 * weights + cached * cached_bytes + 2 * streams * decoder.snapshot_bytes
            sampling = sampling_seconds(engine, device) / took
            print(
                f"{row}: {streams / took:,.0f} tokens/s, {moved / took / bandwidth:.0%} of the copy rate",
                end=", ",
            )
            print(f"{sampling:.1%} in sampling")


def report_model(name, device, device_limits, *, with_peer):
    (family, shape, tiny), real = MODELS[name], device.place == "cuda"
    steps = 50 if real else 5
    print(f"{name}'s shape" if real else f"a tiny {name}")
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_random_model(Path(scratch), family, device.place, **shape if real else tiny)
        for quantization in ("wint8", "wint4"):
            engine = start_engine(device, folder, "auto", quantization=quantization, **SIZES)
            admit(engine, 1, 128, 1000)
            print(f"one stream, {quantization}: {1 / seconds(engine.step, steps):,.0f} tokens/s")
            del engine
            release_memory()
        report_drafts(start_engine(device, folder, "model", **SIZES), 4 * steps)
        release_memory()
        engine = start_engine(device, folder, "auto", **SIZES)
        peer = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to(
            device.place
        )
    gc.freeze()  # as in the engine process
    report_rows(engine, device, peer, steps, *device_limits)
    gc.unfreeze()
    for row, (streams, context) in ROWS.items() if with_peer else ():
        prefill, decode = transformers_seconds(
            peer, streams, context, steps * (row != "prefill"), compiled=real
        )
        print(f"{row}, transformers: {streams / decode if decode else context / prefill:,.0f} tokens/s")


def release_memory():
    """An engine sizes its cache by what the driver has free."""
    gc.collect()
    torch.cuda.empty_cache()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", help='"cuda", or a CPU target to try this script on a tiny model')
    parser.add_argument(
        "--no-peer", action="store_true", help="skip transformers, which takes minutes to compile"
    )
    options = parser.parse_args()
    device = CDevice(options.device)
    real = device.place == "cuda"
    bandwidth, peak = limits(device.place, 8192 if real else 256)
    name = torch.cuda.get_device_name() if real else options.device
    print(f"{name}: copy {bandwidth / 1e9:,.0f} GB/s, bf16 product {peak / 1e12:,.2f} TFLOP/s", flush=True)

    reference = NativeOps(CDevice("portable"), 128, 128)
    print(f"start-up check: {seconds(lambda: check_kernels(device, reference), 1, warm_up=0):.2f} s")
    for model in MODELS:
        # Without further packages, transformers runs the delta rule in a slow loop, which is no fair peer.
        report_model(
            model, device, (bandwidth, peak), with_peer=not options.no_peer and model == "SmolLM3-3B"
        )
        release_memory()


if __name__ == "__main__":
    main()
