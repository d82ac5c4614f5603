"""Checkpoints of random weights with an MTP head, under the names that Qwen and Baidu publish."""

import json
import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpLayer

from tests.gpu.random_model import HYBRID, TINY, write_random_model

QWEN_NAMES = {
    "enorm": "mtp.pre_fc_norm_embedding",
    "hnorm": "mtp.pre_fc_norm_hidden",
    "eh_proj": "mtp.fc",
    "mtp_block": "mtp.layers.0",
    "post_norm": "mtp.norm",
}
ERNIE_NAMES = {
    "enorm": "model.mtp_emb_norm.0",
    "hnorm": "model.mtp_hidden_norm.0",
    "eh_proj": "model.mtp_linear_proj.0",
    "mtp_block": "model.mtp_block.0",
    "post_norm": "model.norm",
}


def add_mtp_head(folder):
    """Returns transformers' model and head, in fp32."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    is_qwen, decoder = "qwen" in model.config.model_type, model.model
    like = model.config.layer_types.index("full_attention") if is_qwen else 0
    head = MtpLayer(model.config, type(decoder.layers[0]), type(decoder.norm), like)
    for name, parameter in head.named_parameters():
        values = torch.randn_like(parameter) * 0.15 + ("norm" in name and not is_qwen)
        parameter.data = values.bfloat16().float()
    if not is_qwen:
        head.post_norm = decoder.norm
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in head.state_dict().items():
        part, _, rest = name.partition(".")
        tensors[f"{(QWEN_NAMES if is_qwen else ERNIE_NAMES)[part]}.{rest}"] = tensor.bfloat16()
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model.safetensors")
    return model, head


def write_hybrid_model(folder, thinking_model):
    """It has the thinking model's tokens. Its head guesses right when the sampler's noise decides."""
    vocabulary = json.loads((thinking_model / "config.json").read_text())["vocab_size"]
    shape = TINY | HYBRID | {"vocab_size": vocabulary, "head_dim": 32, "initializer_range": 0.08}
    add_mtp_head(write_random_model(folder, "Qwen3_5Text", **shape, tie_word_embeddings=True))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(thinking_model / name, folder / name)
    return folder
