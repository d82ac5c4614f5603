"""Model families as data: what differs between them, and the shape that a config.json describes."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import msgspec

from fastdeploy_lite.config import Positive
from fastdeploy_lite.errors import StartupError, startup_step
from fastdeploy_lite.model_executor.models.rope import Rope

Json = dict[str, Any]


class Experts(msgspec.Struct, frozen=True):
    layers: list[bool]
    count: Positive
    chosen: Positive
    inner_size: Positive
    shared: int = 0  # further ones, which every token takes
    normalize: bool = True  # the chosen ones' weights sum to 1
    selection_bias: bool = False


class Vision(msgspec.Struct, frozen=True):
    image_token_id: int
    scale_factor: Positive  # a square of this many patches a side becomes one token
    image_mean: list[float]
    image_std: list[float]
    hidden_size: Positive = 1152
    intermediate_size: Positive = 3072
    num_hidden_layers: Positive = 12
    num_attention_heads: Positive = 16
    image_size: Positive = 224
    patch_size: Positive = 32
    layer_norm_eps: float = 1e-6
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"

    @property
    def patches(self) -> int:
        return (self.image_size // self.patch_size) ** 2

    @property
    def tile_tokens(self) -> int:
        return self.patches // self.scale_factor**2


class ModelConfig(msgspec.Struct, frozen=True):
    vocab_size: Positive
    hidden_size: Positive
    intermediate_size: Positive
    num_hidden_layers: Positive
    num_attention_heads: Positive
    num_key_value_heads: Positive
    head_dim: Positive
    max_position_embeddings: Positive
    rms_norm_eps: float
    tie_word_embeddings: bool
    rope: Rope
    rope_layers: list[bool]
    experts: Experts | None
    family: str
    vision: Vision | None = None


def _ernie_experts(given: Json) -> Json:
    layers = given["num_hidden_layers"]
    first, last = given.get("moe_layer_start_index", 1), given.get("moe_layer_end_index", -1)
    last, interval = layers if last == -1 else last, given.get("moe_layer_interval", 1)
    return {
        "layers": [first <= layer <= last and (layer + 1) % interval == 0 for layer in range(layers)],
        "count": given["moe_num_experts"],
        "chosen": given["moe_k"],
        "inner_size": given["moe_intermediate_size"],
        "shared": given.get("moe_num_shared_experts", 2),
        "selection_bias": True,
    }


def _qwen_experts(given: Json) -> Json:
    dense, interval = given.get("mlp_only_layers", []), given.get("decoder_sparse_step", 1)
    return {
        "layers": [i not in dense and (i + 1) % interval == 0 for i in range(given["num_hidden_layers"])],
        "count": given.get("num_experts") or given["num_local_experts"],
        "chosen": given["num_experts_per_tok"],
        "inner_size": given["moe_intermediate_size"],
        "normalize": given.get("norm_topk_prob", False),
    }


@dataclass(frozen=True, slots=True)
class Family:
    defaults: Json = field(default_factory=dict)  # for what config.json leaves out
    qkv_bias: bool = False
    qk_norm: bool = False
    adjacent_rope: bool = False  # RoPE turns dimensions 2i and 2i + 1 together, not i and i + half
    experts: Callable[[Json], Json] | None = None


DEFAULTS = {"rope_theta": 10_000, "tie_word_embeddings": False, "rms_norm_eps": 1e-6}
_ERNIE = {"rope_theta": 500_000, "tie_word_embeddings": True, "rms_norm_eps": 1e-5}
FAMILIES = {
    "LlamaForCausalLM": Family(),
    "SmolLM3ForCausalLM": Family(
        {"rope_theta": 2_000_000, "tie_word_embeddings": True, "no_rope_layer_interval": 4}
    ),
    "Idefics3ForConditionalGeneration": Family({"num_attention_heads": 32, "scale_factor": 2}),
    "Qwen2ForCausalLM": Family(qkv_bias=True),
    "Qwen3ForCausalLM": Family({"head_dim": 128}, qk_norm=True),
    "Qwen3MoeForCausalLM": Family(qk_norm=True, experts=_qwen_experts),
    "Ernie4_5ForCausalLM": Family(_ERNIE | {"head_dim": 128}, adjacent_rope=True),
    "Ernie4_5_ForCausalLM": Family(_ERNIE, adjacent_rope=True),
    "Ernie4_5_MoeForCausalLM": Family(_ERNIE, adjacent_rope=True, experts=_ernie_experts),
}

# Options that change the arithmetic, each with the values that are implemented.
IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(
        ["attention_bias", "mlp_bias", "use_bias", "use_sliding_window", "rope_interleaved", "alibi"],
        (False,),
    ),
    **dict.fromkeys(["quantization_config", "rope_scaling_type"], ()),
    "hidden_act": ("silu",),
    "rope_type": ("default", "llama3", "yarn"),
    "partial_rotary_factor": (1,),
    "moe_gate_act": ("softmax",),
}


def read_json(path: Path) -> Json:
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
        if "vision_config" in given:
            outer = family.defaults | given | read_json(folder / "preprocessor_config.json")
            text = {name: value for name, value in given["text_config"].items() if value is not None}
            given = text | {"vision": outer | given["vision_config"]}
        rope = given.get("rope_parameters") or given.get("rope_scaling") or {}
        given = DEFAULTS | family.defaults | given | {"rope_type": rope.get("type", "default")}
        given |= {name: value for name, value in rope.items() if value is not None}
        # PaddleNLP writes the options of a quantization that is turned off.
        if not any(
            map(
                given.get("quantization_config", {}).get,
                (
                    "quant_method",
                    "weight_quantize_algo",
                    "quantization",
                    "dense_quant_type",
                    "moe_quant_type",
                ),
            )
        ):
            given.pop("quantization_config", None)
        for option, values in IMPLEMENTED.items():
            if option in given and given[option] not in values:
                raise StartupError(
                    f"config.json sets {option} to {given[option]!r}, which is not implemented."
                )
        config = msgspec.convert(_derived(given, family) | {"family": architecture}, ModelConfig)
    vision = config.vision
    for size in (config.head_dim, *([vision.hidden_size // vision.num_attention_heads] if vision else [])):
        if size % 16 or size > 256:
            raise StartupError(f"A head size of {size} is not implemented: only multiples of 16 up to 256.")
    return config


def _derived(given: Json, family: Family) -> Json:
    heads, layers, length = (
        given["num_attention_heads"],
        given["num_hidden_layers"],
        given["max_position_embeddings"],
    )
    rope_layers = [True] * layers
    if interval := given.get("no_rope_layer_interval"):
        flags = given.get("no_rope_layers") or [(layer + 1) % interval for layer in range(layers)]
        rope_layers = [bool(flags[layer]) for layer in range(layers)]  # despite its name, 1 means RoPE
    given = {"original_max_position_embeddings": length} | given
    if given["rope_type"] == "yarn":
        # Qwen's instructions for long contexts add the scaling and leave the length as it was.
        length = max(length, int(given["factor"] * given["original_max_position_embeddings"]))
    derived = {
        "max_position_embeddings": length,
        "rope": given,
        "rope_layers": rope_layers,
        "experts": family.experts and family.experts(given),
    }
    return {"num_key_value_heads": heads, "head_dim": given["hidden_size"] // heads} | given | derived
