"""Model families as data: what differs between them, and the shape that a config.json describes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from fastdeploy_lite.config import Positive
from fastdeploy_lite.errors import StartupError, startup_step
from fastdeploy_lite.model_executor.checkpoint_json import Json, read_json, without_nulls
from fastdeploy_lite.model_executor.models.rope import Rope
from fastdeploy_lite.model_executor.models.vision_config import (
    ErnieVision,
    Idefics3Vision,
    flatten_ernie,
    flatten_idefics3,
)


class Experts(msgspec.Struct, frozen=True):
    layers: list[bool]
    count: Positive
    chosen: Positive
    inner_size: Positive
    shared: int = 0  # further ones, which every token takes
    normalize: bool = True  # the chosen ones' weights sum to 1
    selection_bias: bool = False
    vision_inner_size: Positive | None = None  # with it, images choose among as many experts of their own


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
    vision: Idefics3Vision | ErnieVision | None = None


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


def _ernie_vl_experts(given: Json) -> Json:
    """An option may be a pair: its value for text, and then for images."""
    text, vision = (
        _ernie_experts(
            given
            | {
                name: value[modality]
                for name, value in given.items()
                if name.startswith("moe_") and isinstance(value, list)
            }
        )
        for modality in range(2)
    )
    if any(text[name] != vision[name] for name in ("layers", "count", "chosen")):
        raise ValueError("text and vision experts that differ in more than their size are not implemented")
    if "mlp_layer_types" in given:
        text["layers"] = [given["mlp_layer_types"][i] == "sparse" for i in range(given["num_hidden_layers"])]
    return text | {"vision_inner_size": vision["inner_size"]}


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
    vision: Callable[[Json, Json], Json] | None = None  # from config.json and the image processor's options


DEFAULTS = {"rope_theta": 10_000, "tie_word_embeddings": False, "rms_norm_eps": 1e-6}
_ERNIE = {"rope_theta": 500_000, "tie_word_embeddings": True, "rms_norm_eps": 1e-5}
FAMILIES = {
    "LlamaForCausalLM": Family(),
    "SmolLM3ForCausalLM": Family(
        {"rope_theta": 2_000_000, "tie_word_embeddings": True, "no_rope_layer_interval": 4}
    ),
    "Idefics3ForConditionalGeneration": Family({"num_attention_heads": 32}, vision=flatten_idefics3),
    "Qwen2ForCausalLM": Family(qkv_bias=True),
    "Qwen3ForCausalLM": Family({"head_dim": 128}, qk_norm=True),
    "Qwen3MoeForCausalLM": Family(qk_norm=True, experts=_qwen_experts),
    "Ernie4_5ForCausalLM": Family(_ERNIE | {"head_dim": 128}, adjacent_rope=True),
    "Ernie4_5_ForCausalLM": Family(_ERNIE, adjacent_rope=True),
    "Ernie4_5_MoeForCausalLM": Family(_ERNIE, adjacent_rope=True, experts=_ernie_experts),
    **dict.fromkeys(
        ["Ernie4_5_VLMoeForConditionalGeneration", "Ernie4_5_VL_MoeForConditionalGeneration"],
        Family(_ERNIE, adjacent_rope=True, experts=_ernie_vl_experts, vision=flatten_ernie),
    ),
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


def _read_image_processor(folder: Path) -> Json:
    """transformers 5 moved these options into the file of the whole processor."""
    own, whole = folder / "preprocessor_config.json", folder / "processor_config.json"
    if own.exists() or not whole.exists():
        return read_json(own)
    return without_nulls(read_json(whole)["image_processor"])


def read_model_config(folder: Path) -> ModelConfig:
    path = folder / "config.json"
    given = read_json(path)
    with startup_step(f"{path} is not a usable model config"):
        architecture = (given.get("architectures") or ["(none named)"])[0]
        if architecture not in FAMILIES:
            raise StartupError(f"The architecture {architecture} is unknown. Known: {', '.join(FAMILIES)}.")
        family = FAMILIES[architecture]
        if family.vision:
            given = family.vision(given, _read_image_processor(folder))
        rope = given.get("rope_parameters") or given.get("rope_scaling") or {}
        given = DEFAULTS | family.defaults | given | {"rope_type": rope.get("type", "default")}
        given |= without_nulls(rope)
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
    for size in (config.head_dim, *([vision.head_dim] if vision else [])):
        if size % 16 or size > 256:
            raise StartupError(f"A head size of {size} is not implemented: only multiples of 16 up to 256.")
    if isinstance(vision, ErnieVision):
        y, x, time = vision.mrope_section
        if y != x or 2 * (y + x + time) != config.head_dim:
            raise StartupError(
                f"mrope_section is {[y, x, time]}, but its first two parts must be equal, and all three must "
                f"add up to half the head size of {config.head_dim}."
            )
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
