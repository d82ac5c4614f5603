"""A small Qwen3.5 of random weights with its image encoder, and transformers' view of a prompt."""

import json

import torch
import transformers

from tests.gpu.random_model import HYBRID, HYBRID_EXPERTS, TINY
from tests.support.image_prompts import randomized

START, END, IMAGE = 297, 298, 299
PATCH = 4
PROCESSOR = {
    "size": {"shortest_edge": 4 * 8 * 8, "longest_edge": 40 * 8 * 8},
    "patch_size": PATCH,
    "image_mean": [0.5, 0.4, 0.6],
    "image_std": [0.5, 0.3, 0.4],
}
# Slow frequencies must turn visibly within a short prompt, or a wrong axis would pass.
ROPE = {
    "rope_type": "default",
    "rope_theta": 30.0,
    "partial_rotary_factor": 0.25,
    "mrope_section": [11, 11, 10],
    "mrope_interleaved": True,
}
TEXT = TINY | HYBRID | {"num_hidden_layers": 2, "max_position_embeddings": 512, "rope_parameters": ROPE}
TOWER = {
    "depth": 2,
    "hidden_size": 144,  # heads of 72, as in the large checkpoints
    "num_heads": 2,
    "intermediate_size": 77,
    "patch_size": PATCH,
    "num_position_embeddings": 64,
    "out_hidden_size": TEXT["hidden_size"],
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
# Each has its class, and what it changes in the whole model, in the decoder and in the encoder.
VARIANTS = {
    "dense": ("Qwen3_5", {"tie_word_embeddings": True}, {}, {}),
    "MoE": ("Qwen3_5Moe", {}, HYBRID_EXPERTS, {"hidden_size": 64, "num_position_embeddings": 900}),
    "YaRN": (
        "Qwen3_5",
        {},
        {"head_dim": 128, "rope_parameters": ROPE | YARN | {"mrope_section": [8, 5, 3]}},
        {"hidden_size": 60, "num_heads": 3, "temporal_patch_size": 3},
    ),
}


def random_qwen3_5(variant="dense", dtype=torch.float32, **text):
    """The same bf16 weights, whatever the precision of the arithmetic."""
    family, whole, decoder, tower = VARIANTS[variant]
    config = getattr(transformers, f"{family}Config")(
        text_config=TEXT | decoder | text, vision_config=TOWER | tower, image_token_id=IMAGE, **whole
    )
    return randomized(transformers.AutoModelForImageTextToText.from_config(config, dtype=dtype))


def write_qwen3_5(folder, model, **options):
    model.save_pretrained(folder, **options)
    (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
    return folder


def process(images, **options):
    return transformers.Qwen2VLImageProcessorPil(**PROCESSOR | options)(images, return_tensors="pt")


@torch.no_grad()
def transformers_logits(model, tokens, images):
    ids = torch.tensor([tokens])
    frames = model.config.vision_config.temporal_patch_size
    inputs = process(images, temporal_patch_size=frames) if images else {}
    output = model(ids, mm_token_type_ids=(ids == IMAGE).int(), use_cache=False, **inputs)
    return output.logits[0].float().numpy()
