"""A small ERNIE-4.5-VL of random weights in each of its layouts, and transformers' view of a prompt."""

import json
import re

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file

from tests.support.image_prompts import randomized

IMAGE, START, END = 900, 901, 902
EXPERTS, PATCH, SECTION = 6, 4, [6, 6, 4]
PIXELS = {"shortest_edge": 4 * 8 * 8, "longest_edge": 40 * 8 * 8}
TEXT = {
    "vocab_size": 909,
    "hidden_size": 96,
    "intermediate_size": 77,
    "num_hidden_layers": 3,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "max_position_embeddings": 512,
    "moe_intermediate_size": [72, 24],
    "moe_num_shared_experts": 2,
}
TOWER = {"depth": 2, "hidden_size": 32, "num_heads": 2, "patch_size": PATCH}
MARKERS = {"image_start_token_id": START, "image_end_token_id": END}
# Slow frequencies must turn visibly within a short prompt, or a wrong time would pass.
THETA = 100.0


def random_ernie_vl(dtype=torch.float32, chosen=2):
    """The same bf16 weights, whatever the precision of the arithmetic."""
    rope = {"rope_type": "default", "rope_theta": THETA, "mrope_section": SECTION}
    config = transformers.Ernie4_5_VLMoeConfig(
        text_config=TEXT | {"moe_num_experts": EXPERTS, "moe_k": chosen, "rope_parameters": rope},
        vision_config=TOWER | {"intermediate_size": 128},
        image_token_id=IMAGE,
        architectures=["Ernie4_5_VLMoeForConditionalGeneration"],
        **MARKERS,
    )
    return randomized(transformers.AutoModelForImageTextToText.from_config(config, dtype=dtype))


def _baidu_s_tensors(model):
    """The names of the -PT checkpoints."""
    tensors = {}
    for name, tensor in model.state_dict().items():
        name = name.replace("language_model.", "").replace("model.vision_tower", "vision_model")
        name = re.sub(r"(?<=_linear\.)\w+", lambda part: {"fc1": "0", "fc2": "2", "ln": "3"}[part[0]], name)
        if not (found := re.fullmatch(r"(.*)\.(text|vision)_moe\.(.*)", name)):
            tensors[name] = tensor
            continue
        mlp, vision, part = found[1], found[2] == "vision", found[3]
        if part == "gate.weight":
            tensors[f"{mlp}.gate.weight{'_1' * vision}"] = tensor.T
        elif "bias" in part:
            both = tensors.setdefault(f"{mlp}.moe_statics.e_score_correction_bias", torch.zeros(2, EXPERTS))
            both[int(vision)] = tensor[0]
        else:
            kinds = ["gate", "up"] if "gate_up" in part else ["down"]
            for index, expert in enumerate(tensor, EXPERTS * vision):
                for kind, matrix in zip(kinds, expert.chunk(len(kinds)), strict=True):
                    tensors[f"{mlp}.experts.{index}.{kind}_proj.weight"] = matrix
    del tensors["lm_head.weight"]
    return tensors


def in_ernie_s_paddle_layout(tensors):
    for name in [name for name in tensors if name.endswith(("q_proj.weight", "gate_proj.weight"))]:
        first, fused, parts = (
            ("q_proj", "qkv_proj", "qkv")
            if "q_proj" in name
            else ("gate_proj", "up_gate_proj", ["gate", "up"])
        )
        tensors[name.replace(first, fused)] = torch.cat(
            [tensors.pop(name.replace(first, f"{part}_proj")) for part in parts]
        )
    as_they_are = r"embed_tokens|moe_statics" + (
        "|gate.weight" if "vision_model.ln.weight" in tensors else ""
    )
    return {
        re.sub(r"^model\.", "ernie.", name): tensor.T
        if tensor.dim() == 2 and not re.search(as_they_are, name)
        else tensor
        for name, tensor in tensors.items()
    }


def write_ernie_vl(folder, model, layout="PT"):
    """`layout` is "PT" or "Paddle" as Baidu publishes them, or "saved" or "in memory" by transformers."""
    if layout in ("saved", "in memory"):
        model.save_pretrained(folder, save_original_format=layout == "saved")
        (folder / "processor_config.json").write_text(json.dumps({"image_processor": {"size": PIXELS}}))
        return folder
    tensors = _baidu_s_tensors(model)
    tensors = in_ernie_s_paddle_layout(tensors) if layout == "Paddle" else tensors
    save_file(
        {name: tensor.bfloat16().contiguous().clone() for name, tensor in tensors.items()},
        folder / "model.safetensors",
    )
    flat = {
        "architectures": model.config.architectures,
        "model_type": "ernie4_5_moe_vl",
        "eos_token_id": 2,
        "im_patch_id": IMAGE,
        "moe_k": model.config.text_config.moe_k,
        "moe_num_experts": [EXPERTS, EXPERTS],
        "moe_layer_start_index": [1, 1],
        "moe_layer_end_index": [4, 3],
        "rope_3d": True,
        "rope_theta": THETA,
        "rope_scaling": {"type": "default", "mrope_section": SECTION},
        "spatial_conv_size": 2,
        "temporal_conv_size": 2,
        "vision_config": TOWER | {"mlp_ratio": 4, "hidden_act": "quick_gelu", "spatial_merge_size": 2},
    }
    (folder / "config.json").write_text(json.dumps(TEXT | MARKERS | flat))
    limits = dict(zip(["min_pixels", "max_pixels"], PIXELS.values(), strict=True))
    (folder / "preprocessor_config.json").write_text(json.dumps(limits))
    return folder


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def process(images, **options):
    processor = transformers.Ernie4_5_VLMoeImageProcessorPil(size=PIXELS, patch_size=PATCH, **options)
    return processor(images, return_tensors="pt")


@torch.no_grad()
def transformers_logits(model, tokens, images):
    ids = torch.tensor([tokens])
    return (
        model(
            ids,
            mm_token_type_ids=(ids == IMAGE).int(),
            moe_mm_token_type_ids=torch.isin(ids, torch.tensor([IMAGE, START, END])).int(),
            use_cache=False,
            **process(images),
        )
        .logits[0]
        .float()
        .numpy()
    )
