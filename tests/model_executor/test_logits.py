"""The decoder against transformers.

The reference ops must agree with transformers in fp32 to rounding noise. The kernels keep the cache, and on
AVX-512 the inputs of products, in bf16. Their tolerance is therefore what transformers itself loses when it
runs in bf16, the precision that these checkpoints are published in, measured on the same prompt.
"""

from functools import cache
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
import transformers
from scipy import special

from fastdeploy_lite.model_executor.hub import locate_model
from fastdeploy_lite.model_executor.loader import Checkpoint
from fastdeploy_lite.model_executor.models.decoder import Decoder
from fastdeploy_lite.model_executor.models.families import read_model_config
from fastdeploy_lite.model_executor.ops.native import NativeOps
from fastdeploy_lite.model_executor.ops.paddle_device import PaddleDevice, cpu_targets
from fastdeploy_lite.model_executor.self_check import make_batch, make_picks, relative_error
from tests.gpu.random_model import TINY, write_random_model
from tests.support.models import LARGE_MODEL

CHUNK, EVERY = 250, 10


def real_text(folder, length):
    text = " ".join(" ".join(topics[name] for name in ("execmodel", "types", "compound")).split())
    return tuple(transformers.AutoTokenizer.from_pretrained(folder).encode(text)[:length])


@cache
def transformers_logits(folder, tokens, dtype):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    with torch.no_grad():
        kept = torch.arange(0, len(tokens), EVERY)
        return model(torch.tensor([tokens]), logits_to_keep=kept, use_cache=False).logits[0].float().numpy()


def our_logits(ops, folder, tokens):
    device, decoder = ops.device, Decoder(read_model_config(folder), Checkpoint(folder), ops, 16)
    blocks = range(len(tokens) // 16 + 1)
    caches, pieces = decoder.new_caches(len(blocks)), []
    for start in range(0, len(tokens), CHUNK):
        chunk = tokens[start : start + CHUNK]
        picks = make_picks(device, [(row, 0, 0) for row in range(0, len(chunk), EVERY)])
        logits = decoder.logits(picks, decoder.forward(make_batch(device, (chunk, start, blocks)), caches))
        pieces.append(ops.read(logits, picks.count))
    return np.concatenate(pieces)


def divergences(logits, exact):
    exact, logits = (special.log_softmax(x.astype(np.float64), axis=1) for x in (exact, logits))
    return (np.exp(exact) * (exact - logits)).sum(axis=1)


def assert_closer_than_bf16_transformers(device, folder, tokens):
    exact, rounded = (transformers_logits(folder, tokens, dtype) for dtype in (torch.float32, torch.bfloat16))
    logits = our_logits(NativeOps(device, CHUNK, CHUNK), folder, tokens)
    ours, theirs = divergences(logits, exact), divergences(rounded, exact)
    print(f"KL from fp32: ours {ours.mean():.1e}, transformers in bf16 {theirs.mean():.1e}")
    assert ours.mean() < theirs.mean() and ours.max() < theirs.max()
    assert np.abs(logits - exact).max() < np.abs(rounded - exact).max()


def test_smollm2_on_a_long_prompt(cpu_device, plain_model):
    length = 300 if cpu_device.target == "portable" else 3000
    assert_closer_than_bf16_transformers(cpu_device, plain_model, real_text(plain_model, length))


def test_smollm2_on_the_reference_ops(reference, plain_model):
    tokens = real_text(plain_model, 300)
    logits = our_logits(reference, plain_model, tokens)
    assert relative_error(logits, transformers_logits(plain_model, tokens, torch.float32)) < 1e-4


@pytest.mark.slow
def test_smollm3_on_a_long_prompt():
    folder, device = locate_model(LARGE_MODEL), PaddleDevice(cpu_targets()[0])
    device.kernels.use_threads(2)
    assert_closer_than_bf16_transformers(device, folder, real_text(folder, 2500))


@pytest.fixture(scope="module", params=["Llama", "SmolLM3"])
def random_model(request, tmp_path_factory):
    """Odd sizes, sharded files, an untied head or layers without RoPE."""
    extra = {"head_dim": 48} if request.param == "Llama" else {}
    return write_random_model(
        tmp_path_factory.mktemp("random"), request.param, shard="300KB", **TINY, **extra
    )


def test_each_family_on_random_weights(device, reference, random_model):
    tokens = tuple(np.random.default_rng(0).integers(3, 301, 600).tolist())
    exact = transformers_logits(random_model, tokens, torch.float32)
    assert relative_error(our_logits(reference, random_model, tokens), exact) < 1e-4
    assert_closer_than_bf16_transformers(device, random_model, tokens)
