"""Model families as data: what differs between them, and the shape that a config.json describes."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from fastdeploy_lite.config import Positive
from fastdeploy_lite.errors import StartupError, startup_step


@dataclass(frozen=True, slots=True)
class Family:
    """A family's defaults for what config.json may leave out."""

    rope_theta: float
    tie_word_embeddings: bool
    no_rope_layer_interval: int | None = None


FAMILIES = {
    "LlamaForCausalLM": Family(rope_theta=10_000, tie_word_embeddings=False),
    "SmolLM3ForCausalLM": Family(rope_theta=2_000_000, tie_word_embeddings=True, no_rope_layer_interval=4),
}

# Options that change the arithmetic, each with the one value that is implemented.
IMPLEMENTED = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "use_sliding_window": False,
    "rope_interleaved": False,
    "rope_type": "default",
    "partial_rotary_factor": 1,
    "quantization_config": None,
}


class ModelConfig(msgspec.Struct, frozen=True):
    vocab_size: Positive
    hidden_size: Positive
    intermediate_size: Positive
    num_hidden_layers: Positive
    num_attention_heads: Positive
    num_key_value_heads: Positive
    head_dim: Positive
    max_position_embeddings: Positive
    rope_theta: float
    tie_word_embeddings: bool
    rope_layers: list[bool]
    rms_norm_eps: float = 1e-6


def read_json(path: Path) -> dict[str, Any]:
    """The entries of a checkpoint's JSON file that are not null."""
    with startup_step(f"Cannot read {path}"):
        return {name: value for name, value in json.loads(path.read_bytes()).items() if value is not None}


def read_model_config(folder: Path) -> ModelConfig:
    path = folder / "config.json"
    given = read_json(path)
    with startup_step(f"{path} is not a usable model config"):
        architecture = (given.get("architectures") or ["(none named)"])[0]
        if architecture not in FAMILIES:
            raise StartupError(f"The architecture {architecture} is unknown. Known: {', '.join(FAMILIES)}.")
        family = FAMILIES[architecture]
        rope = given.get("rope_parameters") or given.get("rope_scaling") or {}
        given |= {"rope_type": rope.get("type", "default"), **rope}
        for option, value in IMPLEMENTED.items():
            if given.get(option, value) != value:
                raise StartupError(
                    f"config.json sets {option} to {given[option]!r}, which is not implemented."
                )

        heads, layers = given["num_attention_heads"], given["num_hidden_layers"]
        rope_layers = [True] * layers
        if family.no_rope_layer_interval:
            interval = given.get("no_rope_layer_interval", family.no_rope_layer_interval)
            flags = given.get("no_rope_layers") or [(layer + 1) % interval for layer in range(layers)]
            rope_layers = [bool(flags[layer]) for layer in range(layers)]  # despite its name, 1 means RoPE
        defaults = {
            "num_key_value_heads": heads,
            "head_dim": given["hidden_size"] // heads,
            "rope_theta": family.rope_theta,
            "tie_word_embeddings": family.tie_word_embeddings,
        }
        config = msgspec.convert(defaults | given | {"rope_layers": rope_layers}, ModelConfig)
    if config.head_dim % 16 or config.head_dim > 256:
        raise StartupError(f"head_dim {config.head_dim} is not implemented: only multiples of 16 up to 256.")
    return config
