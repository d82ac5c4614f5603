"""ERNIE-4.5-VL against transformers, to the tolerances that test_logits.py explains."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from msgspec.structs import replace

from fastdeploy_lite.errors import StartupError
from fastdeploy_lite.model_executor.loader import Checkpoint
from fastdeploy_lite.model_executor.models import image_encoder
from fastdeploy_lite.model_executor.models.families import read_model_config
from fastdeploy_lite.model_executor.self_check import relative_error
from fastdeploy_lite.request import Request, Sampling
from tests.gpu.random_model import run_to_the_end, start_engine
from tests.support import ernie_vl, image_prompts
from tests.support.ernie_vl import noise, random_ernie_vl, transformers_logits
from tests.support.image_prompts import CHUNK, native, prompt_with

IMAGES = [noise(56, 24), noise(16, 40, seed=1)]


TOKENS, TILES = prompt_with(IMAGES, ernie_vl)


@pytest.fixture(scope="module")
def model():
    return random_ernie_vl()


@pytest.fixture(scope="module")
def write(tmp_path_factory):
    return lambda *given: ernie_vl.write_ernie_vl(tmp_path_factory.mktemp("vl"), *given)


@pytest.fixture(scope="module")
def folder(write, model):
    return write(model)


def our_logits(ops_for, folder):
    return image_prompts.our_logits(ops_for, folder, TOKENS, TILES)


def test_on_the_reference_ops(reference, model, folder):
    logits, exact = our_logits(lambda rows: reference, folder), transformers_logits(model, TOKENS, IMAGES)
    assert relative_error(logits, exact) < 1e-4 and np.array_equal(logits.argmax(1), exact.argmax(1))


def test_on_the_kernels(device, write):
    """Tokens take every expert of their modality, so that rounding cannot change the choice."""
    models = [random_ernie_vl(dtype, chosen=ernie_vl.EXPERTS) for dtype in (torch.float32, torch.bfloat16)]
    exact, rounded = (transformers_logits(model, TOKENS, IMAGES) for model in models)
    errors = [relative_error(each, exact) for each in (our_logits(native(device), write(models[0])), rounded)]
    print("Relative error, ours and transformers in bf16:", errors)
    assert errors[0] < errors[1]


@pytest.mark.parametrize("layout", ["Paddle", "saved", "in memory"])
def test_every_layout_is_the_same_model(cpu_device, write, model, folder, layout):
    logits, expected = (our_logits(native(cpu_device), each) for each in (write(model, layout), folder))
    assert np.array_equal(logits, expected)


def test_the_tests_pt_names_are_those_that_transformers_reads(model, folder):
    loaded = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, config=model.config, dtype=torch.float32
    ).state_dict()
    assert all(torch.equal(loaded[name], tensor) for name, tensor in model.state_dict().items())


def test_the_engine_s_greedy_tokens_are_transformers_s(device, write):
    """To within rounding: in a batch, in chunks, preempted and from the prefix cache."""
    models = [random_ernie_vl(dtype, chosen=ernie_vl.EXPERTS) for dtype in (torch.float32, torch.bfloat16)]
    albums = [IMAGES, [IMAGES[0], noise(40, 16, seed=2)]]
    requests = [
        Request(index, tokens, 12, Sampling(temperature=0, ignore_eos=True), logprobs=0, tiles=tiles)
        for index, (tokens, tiles) in enumerate(prompt_with(images, ernie_vl) for images in albums)
    ]
    folder = write(models[0], "saved")
    engine = start_engine(
        device, folder, num_gpu_blocks_override=7, max_num_batched_tokens=CHUNK, max_num_seqs=2
    )
    replies = run_to_the_end(engine, requests)
    assert engine.resource_manager.stats().preemptions and replies[1][0].prompt.cached_tokens == 32
    for request, images, reply in zip(requests, albums, replies, strict=True):
        tokens = [output.token for output in reply]
        exact, rounded = (
            torch.tensor(transformers_logits(model, request.prompt + tokens[:-1], images)[-12:]).log_softmax(
                1
            )
            for model in models
        )
        tolerance, chosen = (rounded - exact).abs().max(), exact[range(12), tokens]
        assert (chosen - torch.tensor([output.scores.logprob for output in reply])).abs().max() < tolerance
        assert (exact.max(1).values - chosen).max() < tolerance
        if device.target in ("avx2", "portable"):  # their products take fp32 inputs
            assert tokens == exact.argmax(1).tolist()


def test_the_encoder_s_cache_drops_the_oldest_but_keeps_one_of_any_size(cpu_device, folder, monkeypatch):
    encoder = image_encoder.ImageEncoder(read_model_config(folder), Checkpoint(folder), native(cpu_device))
    large, small = TILES
    first = encoder.embeddings(large)
    monkeypatch.setattr(image_encoder, "CACHE_BYTES", first.nbytes - 1)
    assert encoder.embeddings(large) is first
    kept = encoder.embeddings(small)
    encoder.embeddings(replace(small, digest=b"another"))
    assert encoder.embeddings(small) is kept
    again = encoder.embeddings(large)
    assert again is not first and np.array_equal(again, first)


@pytest.mark.parametrize(
    ("change", "says"),
    [
        ({"rope_scaling": {}}, r"mrope_section is \[22, 22, 20\]"),
        ({"rope_3d": False}, "without rope_3d"),
        ({"moe_num_experts": [6, 4]}, "differ in more than their size"),
        ({"temporal_conv_size": 1}, "temporal_merge_size"),
    ],
)
def test_options_that_are_not_implemented_stop_the_start(folder, tmp_path, change, says):
    shutil.copy(folder / "preprocessor_config.json", tmp_path)
    (tmp_path / "config.json").write_text(
        json.dumps(json.loads((folder / "config.json").read_text()) | change)
    )
    with pytest.raises(StartupError, match=says):
        read_model_config(tmp_path)
