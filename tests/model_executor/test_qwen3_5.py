"""Qwen3.5 with its image encoder against transformers, to the tolerances that test_logits.py explains."""

import json
from functools import cache

import numpy as np
import pytest
import torch

from fastdeploy_lite.errors import StartupError
from fastdeploy_lite.model_executor.loader import Checkpoint
from fastdeploy_lite.model_executor.models.families import read_model_config
from fastdeploy_lite.model_executor.models.image_encoder import ImageEncoder
from fastdeploy_lite.model_executor.self_check import relative_error
from tests.support import qwen3_5
from tests.support.ernie_vl import noise
from tests.support.image_prompts import native, our_logits, prompt_with
from tests.support.models import copy_model, edit_json
from tests.support.qwen3_5 import ROPE, VARIANTS, YARN, random_qwen3_5, transformers_logits, write_qwen3_5

# The learned positions are stretched along one side and squeezed along the other.
IMAGES = [noise(56, 24), noise(8, 40, seed=1)]
TOKENS, TILES = prompt_with(IMAGES, qwen3_5, temporal_patch_size=1)
TEXT = [token for token in TOKENS if token != qwen3_5.IMAGE]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    @cache
    def write(variant, **text):
        model = random_qwen3_5(variant, **text)
        return model, write_qwen3_5(tmp_path_factory.mktemp("qwen"), model)

    return write


@pytest.fixture
def folder(written, tmp_path):
    return copy_model(written("dense")[1], tmp_path)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(
    ("tokens", "tiles", "images"), [(TOKENS, TILES, IMAGES), (TEXT, [], [])], ids=["images", "text"]
)
def test_on_the_reference_ops(reference, written, variant, tokens, tiles, images):
    model, folder = written(variant)
    logits = our_logits(lambda rows: reference, folder, tokens, tiles)
    exact = transformers_logits(model, tokens, images)
    assert relative_error(logits, exact) < 1e-4 and np.array_equal(logits.argmax(1), exact.argmax(1))


@pytest.mark.parametrize("variant", VARIANTS)
def test_on_the_kernels(device, written, variant):
    """Tokens take every expert, so that rounding cannot change the choice."""
    model, folder = written(variant, num_experts_per_tok=8)
    exact, rounded = (
        transformers_logits(each, TOKENS, IMAGES)
        for each in (model, random_qwen3_5(variant, torch.bfloat16, num_experts_per_tok=8))
    )
    logits = our_logits(native(device), folder, TOKENS, TILES)
    errors = [relative_error(each, exact) for each in (logits, rounded)]
    print("Relative error, ours and transformers in bf16:", errors)
    assert errors[0] < errors[1]


def edit_part(folder, part, **changes):
    path = folder / "config.json"
    edit_json(path, **{part: json.loads(path.read_text())[part] | changes} if part else changes)


def test_the_whole_model_says_whether_embeddings_are_tied_and_else_the_decoder(folder):
    for whole, decoder, tied in ((True, False, True), (False, True, False), (None, True, True)):
        edit_part(folder, None, tie_word_embeddings=whole)
        edit_part(folder, "text_config", tie_word_embeddings=decoder)
        assert read_model_config(folder).tie_word_embeddings == tied


def test_yarn_in_the_decoder_s_options_lengthens_the_context(folder):
    edit_part(folder, "text_config", rope_parameters=ROPE | YARN | {"original_max_position_embeddings": 512})
    assert read_model_config(folder).max_position_embeddings == 2048


@pytest.mark.parametrize(("options", "tokens"), [({}, 1024), ({"max_pixels": 2000 * 64}, 2000)])
def test_the_encoder_s_memory_follows_the_server_s_limit_not_the_checkpoint_s(
    reference, folder, options, tokens
):
    (folder / "preprocessor_config.json").unlink()  # which leaves the published limits
    config, asked = read_model_config(folder), []
    ImageEncoder(config, Checkpoint(folder), lambda rows: asked.append(rows) or reference, options)
    assert config.vision.max_pixels == 2**24 and max(asked) == 4 * tokens


@pytest.mark.parametrize(
    ("part", "change", "says"),
    [
        ("vision_config", {"deepstack_visual_indexes": [1]}, "deepstack_visual_indexes is not empty"),
        ("vision_config", {"hidden_act": "silu"}, "hidden_act"),
        ("vision_config", {"num_position_embeddings": 60}, "not a square"),
        ("vision_config", {"num_heads": 8}, "not a multiple of 4"),
        ("text_config", {"rope_parameters": ROPE | {"mrope_interleaved": False}}, "mrope_interleaved"),
        ("text_config", {"rope_parameters": ROPE | {"mrope_section": [8, 8, 8]}}, "half of the 64"),
        (None, {"quantization_config": {"quant_method": "fp8", "skip": ["a"] * 900}}, "fp8.{,200}$"),
    ],
)
def test_options_that_are_not_implemented_stop_the_start(folder, part, change, says):
    edit_part(folder, part, **change)
    with pytest.raises(StartupError, match=says):
        read_model_config(folder)
