"""Run in PaddleNLP's environment: saves small random models in several ways, with their logits."""

import sys
from pathlib import Path

import numpy as np
import paddle
from paddlenlp import peft, transformers

SHAPE = {
    "vocab_size": 301,
    "hidden_size": 96,
    "intermediate_size": 176,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
}
FUSED = {"fuse_attention_qkv": True, "fuse_attention_ffn": True}


def randomize(model):
    """Small whole numbers over a power of two, so that even a merged weight is exact in bf16."""
    for name, parameter in model.named_parameters():
        steps = np.random.randint(-2, 3, parameter.shape) / 8
        parameter.set_value((steps + ("norm" in name)).astype(np.float32))


def save_logits(model, folder):
    model.eval()
    np.save(folder / "logits.npy", model(paddle.arange(3, 103)[None])[0].numpy().reshape(100, -1))


root = Path(sys.argv[1])
np.random.seed(0)
for family in ("Llama", "Qwen2"):
    for style, options in (("plain", {}), ("fused", FUSED)):
        config = getattr(transformers, f"{family}Config")(**SHAPE, **options, dtype="float32")
        model, folder = getattr(transformers, f"{family}ForCausalLM")(config), root / f"{family}-{style}"
        randomize(model)
        model.save_pretrained(str(folder), safe_serialization=True)
        save_logits(model, folder)

tuned = peft.LoRAModel(
    model,
    peft.LoRAConfig(target_modules=[".*qkv_proj.*", ".*down_proj.*"], r=2, lora_alpha=4, dtype="float32"),
)
base = root / "pdparams"
for name, parameter in tuned.named_parameters():
    if "lora" in name:
        parameter.set_value((np.random.randint(-1, 2, parameter.shape) / 4).astype(np.float32))
model.save_pretrained(
    str(base), state_dict={name: value for name, value in model.state_dict().items() if "lora" not in name}
)
tuned.save_pretrained(str(root / "lora"))
save_logits(tuned, root / "lora")
