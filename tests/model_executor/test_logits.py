"""The decoder against transformers.

The reference ops must agree with transformers in fp32 to rounding noise. The kernels keep the cache, and on
AVX-512 the inputs of products, in bf16. Their tolerance is therefore what transformers itself loses when it
runs in bf16, the precision that these checkpoints are published in, measured on the same prompt.
"""

import shutil
from functools import cache
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from scipy import special

from fastdeploy_lite.model_executor.hub import locate_model
from fastdeploy_lite.model_executor.loader import Checkpoint
from fastdeploy_lite.model_executor.models.decoder import Decoder
from fastdeploy_lite.model_executor.models.families import read_model_config
from fastdeploy_lite.model_executor.models.layers import CacheSize
from fastdeploy_lite.model_executor.ops.interface import make_batch
from fastdeploy_lite.model_executor.ops.native import NativeOps
from fastdeploy_lite.model_executor.ops.paddle_device import PaddleDevice, cpu_targets
from fastdeploy_lite.model_executor.self_check import make_picks, relative_error
from tests.gpu.random_model import HYBRID, HYBRID_EXPERTS, TINY, write_random_model
from tests.support.bf16_products import QuickBf16Products
from tests.support.ernie_vl import in_ernie_s_paddle_layout
from tests.support.models import LARGE_MODEL

CHUNK, EVERY = 250, 10


def real_text(folder, length):
    text = " ".join(" ".join(topics[name] for name in ("execmodel", "types", "compound")).split())
    return tuple(transformers.AutoTokenizer.from_pretrained(folder).encode(text)[:length])


@cache
def transformers_logits(folder, tokens, dtype):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    with torch.no_grad(), QuickBf16Products():
        kept = torch.arange(0, len(tokens), EVERY)
        return model(torch.tensor([tokens]), logits_to_keep=kept, use_cache=False).logits[0].float().numpy()


def our_logits(ops, folder, tokens):
    device, decoder = ops.device, Decoder(read_model_config(folder), Checkpoint(folder), ops, 16)
    blocks = range(len(tokens) // 16 + 1)
    caches, pieces = decoder.new_caches(CacheSize(len(blocks))), []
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


LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0}
STRETCHED = {"rope_theta": 1e4, "original_max_position_embeddings": 128}
ERNIE_EXPERTS = {"moe_num_experts": 8, "moe_k": 3, "moe_intermediate_size": 40}
QWEN_EXPERTS = {
    "num_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 40,
    "mlp_only_layers": [2],
}
VARIANTS = {
    "Llama": ("Llama", {"head_dim": 48}),
    "Llama 3": ("Llama", {"rope_parameters": LLAMA3 | STRETCHED}),
    "SmolLM3": ("SmolLM3", {}),
    "Qwen2": ("Qwen2", {}),
    "Qwen3 with YaRN": (
        "Qwen3",
        {"head_dim": 32, "rope_parameters": YARN | STRETCHED, "max_position_embeddings": 512},
    ),
    "Qwen3-MoE": ("Qwen3Moe", QWEN_EXPERTS | {"norm_topk_prob": True}),
    "Qwen3.5": ("Qwen3_5Text", HYBRID),
    "Qwen3.5 with YaRN and narrow heads": (
        "Qwen3_5Text",
        HYBRID
        | {
            "head_dim": 64,
            "linear_key_head_dim": 64,
            "linear_num_value_heads": 2,
            "linear_conv_kernel_dim": 2,
        }
        | {
            "rope_parameters": YARN | STRETCHED | {"partial_rotary_factor": 0.5},
            "max_position_embeddings": 512,
        },
    ),
    "Qwen3.5-MoE": ("Qwen3_5MoeText", HYBRID | HYBRID_EXPERTS | {"linear_value_head_dim": 96}),
    "ERNIE": ("Ernie4_5", {"head_dim": 32}),
    "ERNIE-MoE": ("Ernie4_5_Moe", ERNIE_EXPERTS),
}
TOKENS = tuple(np.random.default_rng(0).integers(3, 301, 500).tolist())


@pytest.fixture(scope="module")
def random_model(tmp_path_factory):
    """With odd sizes and sharded files."""

    @cache
    def write(variant, every_expert=False):
        family, options = VARIANTS[variant]
        if every_expert:
            options = options | {name: 8 for name in ("moe_k", "num_experts_per_tok") if name in options}
        return write_random_model(tmp_path_factory.mktemp("random"), family, shard="300KB", **TINY, **options)

    return write


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_family_on_the_reference_ops(reference, random_model, variant):
    exact = transformers_logits(random_model(variant), TOKENS, torch.float32)
    logits = our_logits(reference, random_model(variant), TOKENS)
    assert relative_error(logits, exact) < 1e-4 and np.array_equal(logits.argmax(1), exact.argmax(1))


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_family_on_the_kernels(device, random_model, variant):
    """Any rounding can swap two experts that nearly tie, and then the error is chance. So here tokens take
    them all. The choice is tested exactly above, and on the kernels in test_ops.py."""
    tokens = TOKENS[:130] if device.target == "cuda" else TOKENS
    assert_closer_than_bf16_transformers(device, random_model(variant, every_expert=True), tokens)


def rewrite(source, folder, change):
    tensors = {
        name: tensor for file in source.glob("*.safetensors") for name, tensor in load_file(file).items()
    }
    save_file(
        {name: tensor.contiguous() for name, tensor in change(tensors).items()}, folder / "model.safetensors"
    )
    shutil.copy(source / "config.json", folder)
    return folder


@pytest.mark.parametrize("variant", ["ERNIE", "ERNIE-MoE"])
def test_ernie_s_paddle_layout_is_the_same_model(cpu_device, random_model, tmp_path, variant):
    ops, folder = NativeOps(cpu_device, CHUNK, CHUNK), random_model(variant)
    paddle_layout = rewrite(folder, tmp_path, in_ernie_s_paddle_layout)
    assert np.array_equal(our_logits(ops, paddle_layout, TOKENS), our_logits(ops, folder, TOKENS))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_other_precisions_are_rounded_to_bf16(reference, random_model, tmp_path, dtype):
    def blurred(tensors):
        return {
            name: (tensor.float() * (1 + 1e-3 * (tensor.dim() == 2))).to(dtype)
            for name, tensor in tensors.items()
        }

    folder = random_model("Qwen2")
    assert (
        relative_error(
            our_logits(reference, rewrite(folder, tmp_path, blurred), TOKENS),
            our_logits(reference, folder, TOKENS),
        )
        < 1e-4
    )
