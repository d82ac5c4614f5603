"""Model families as data: what differs between them, and the shape that a config.json describes."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from textwrap import shorten
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta

from fastdeploy_lite.config import Positive
from fastdeploy_lite.errors import StartupError, startup_step
from fastdeploy_lite.layout_header import CONSTANTS
from fastdeploy_lite.model_executor.checkpoint_json import Json, read_json, without_nulls
from fastdeploy_lite.model_executor.models.rope import Rope
from fastdeploy_lite.model_executor.models.vision_config import (
    HEAD_UNIT,
    AnyVision,
    Placed,
    flatten_ernie,
    flatten_idefics3,
    flatten_qwen,
)

StateSide = Annotated[int, Meta(ge=1, le=CONSTANTS["kMostStateDim"], multiple_of=CONSTANTS["kStateColumns"])]


class LayerSpec(msgspec.Struct, frozen=True):
    mixer: Literal["full_attention", "linear_attention"]  # the second is a gated delta rule
    rotates: bool = True
    has_experts: bool = False


class DeltaRule(msgspec.Struct, frozen=True):
    """The fields have config.json's names."""

    linear_num_key_heads: Positive = 16
    linear_num_value_heads: Positive = 32
    linear_key_head_dim: StateSide = 128
    linear_value_head_dim: StateSide = 128
    linear_conv_kernel_dim: Annotated[int, Meta(ge=2, le=8)] = 4

    def __post_init__(self) -> None:
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("linear_num_value_heads is not a multiple of linear_num_key_heads")


class Experts(msgspec.Struct, frozen=True):
    count: Positive
    chosen: Positive
    inner_size: Positive
    shared: int = 0  # further ones, which every token takes
    gates_shared: bool = False  # the router also weighs those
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
    rotary_dim: Annotated[int, Meta(ge=2, multiple_of=2)]  # the first dimensions of a head, which RoPE turns
    layers: list[LayerSpec]
    experts: Experts | None
    delta_rule: DeltaRule | None
    family: str
    vision: AnyVision | None = None

    @property
    def placed(self) -> Placed | None:
        """Its vision, if that gives each row a place for RoPE in several dimensions."""
        return self.vision if isinstance(self.vision, Placed) else None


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


def _qwen3_5_experts(given: Json) -> Json:
    shared, rest = divmod(given["shared_expert_intermediate_size"], given["moe_intermediate_size"])
    if rest:
        raise ValueError("a shared expert whose size is no multiple of the others' is not implemented")
    return _qwen_experts(given) | {"shared": shared, "gates_shared": bool(shared), "normalize": True}


class MtpNames(NamedTuple):
    """Where a checkpoint keeps its head for multi-token prediction."""

    prefix: str | None  # None for the decoder's
    embedding_norm: str
    hidden_norm: str
    fusion: str
    layer: str


@dataclass(frozen=True, slots=True)
class Family:
    defaults: Json = field(default_factory=dict)  # for what config.json leaves out
    qkv_bias: bool = False
    qk_norm: bool = False
    adjacent_rope: bool = False  # RoPE turns dimensions 2i and 2i + 1 together, not i and i + half
    centered_norms: bool = False  # a norm's scale is stored less 1
    gated_attention: bool = False  # each query head is followed by a gate for its output
    hybrid: bool = False  # has delta-rule layers, and may turn only part of a head
    mtp: MtpNames | None = None
    experts: Callable[[Json], Json] | None = None
    vision: Callable[[Json, Path], Json] | None = None  # flattens the config.json of this folder


DEFAULTS = {"rope_theta": 10_000, "tie_word_embeddings": False, "rms_norm_eps": 1e-6}
_ERNIE = {"rope_theta": 500_000, "tie_word_embeddings": True, "rms_norm_eps": 1e-5}
_ERNIE_MTP = MtpNames(None, "mtp_emb_norm.0", "mtp_hidden_norm.0", "mtp_linear_proj.0", "mtp_block.0")
_QWEN3_5 = Family(
    {"head_dim": 256, "partial_rotary_factor": 0.25, "full_attention_interval": 4},
    qk_norm=True,
    centered_norms=True,
    gated_attention=True,
    hybrid=True,
    mtp=MtpNames("mtp", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "layers.0"),
)
_QWEN3_5_MOE = replace(_QWEN3_5, experts=_qwen3_5_experts)
FAMILIES = {
    "LlamaForCausalLM": Family(),
    "SmolLM3ForCausalLM": Family(
        {"rope_theta": 2_000_000, "tie_word_embeddings": True, "no_rope_layer_interval": 4}
    ),
    "Idefics3ForConditionalGeneration": Family({"num_attention_heads": 32}, vision=flatten_idefics3),
    "Qwen2ForCausalLM": Family(qkv_bias=True),
    "Qwen3ForCausalLM": Family({"head_dim": 128}, qk_norm=True),
    "Qwen3MoeForCausalLM": Family(qk_norm=True, experts=_qwen_experts),
    "Qwen3_5ForCausalLM": _QWEN3_5,
    "Qwen3_5MoeForCausalLM": _QWEN3_5_MOE,
    "Qwen3_5ForConditionalGeneration": replace(_QWEN3_5, vision=flatten_qwen),
    "Qwen3_5MoeForConditionalGeneration": replace(_QWEN3_5_MOE, vision=flatten_qwen),
    "Ernie4_5ForCausalLM": Family(_ERNIE | {"head_dim": 128}, adjacent_rope=True),
    "Ernie4_5_ForCausalLM": Family(_ERNIE, adjacent_rope=True),
    "Ernie4_5_MoeForCausalLM": Family(_ERNIE, adjacent_rope=True, experts=_ernie_experts, mtp=_ERNIE_MTP),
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
    "mrope_interleaved": (True,),
    "attn_output_gate": (True,),
    "output_gate_type": ("swish", "silu"),
    "mtp_use_dedicated_embeddings": (False,),
}


def read_model_config(folder: Path) -> ModelConfig:
    path = folder / "config.json"
    given = read_json(path)
    with startup_step(f"{path} is not a usable model config"):
        architecture = (given.get("architectures") or ["(none named)"])[0]
        if architecture not in FAMILIES:
            raise StartupError(f"The architecture {architecture} is unknown. Known: {', '.join(FAMILIES)}.")
        family = FAMILIES[architecture]
        if family.vision:
            quantization = {"quantization_config": given.get("quantization_config", {})}
            given = quantization | family.vision(given, folder)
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
            is_free = family.hybrid and option == "partial_rotary_factor"
            if option in given and given[option] not in values and not is_free:
                value = shorten(repr(given[option]), 120)  # a quantization may list hundreds of layers
                raise StartupError(f"config.json sets {option} to {value}, which is not implemented.")
        config = msgspec.convert(_derived(given, family) | {"family": architecture}, ModelConfig)
        if config.placed:
            config.placed.check_section(config.rotary_dim)
    vision = config.vision
    for size in (config.head_dim, *([vision.padded_head_dim] if vision else [])):
        if size % HEAD_UNIT or size > 256:
            raise StartupError(f"A head size of {size} is not implemented: only multiples of 16 up to 256.")
    return config


def _layers(given: Json, family: Family, experts: Json | None) -> list[Json]:
    count = given["num_hidden_layers"]

    def each(listed: str, interval: int | None, usual: object, last: object) -> list[Any]:
        """An option lists every layer, or else the last layer of each interval stands out."""
        if not interval:
            return [usual] * count
        values = given.get(listed) or [usual if (layer + 1) % interval else last for layer in range(count)]
        if len(values) < count:
            raise ValueError(f"{listed} has {len(values)} entries for {count} layers")
        return values[:count]

    mixers = ["full_attention"] * count
    if family.hybrid:
        mixers = each("layer_types", given["full_attention_interval"], "linear_attention", "full_attention")
        if "full_attention" not in mixers:
            raise ValueError("a model without any layer of full attention is not implemented")
    rotates = each("no_rope_layers", given.get("no_rope_layer_interval"), 1, 0)  # despite its name, 1 is RoPE
    sparse = experts["layers"] if experts else [False] * count
    return [{"mixer": mixers[i], "rotates": bool(rotates[i]), "has_experts": sparse[i]} for i in range(count)]


def _derived(given: Json, family: Family) -> Json:
    heads, length = given["num_attention_heads"], given["max_position_embeddings"]
    given = {
        "original_max_position_embeddings": length,
        "num_key_value_heads": heads,
        "head_dim": given["hidden_size"] // heads,
    } | given
    if given["rope_type"] == "yarn":
        # Qwen's instructions for long contexts add the scaling and leave the length as it was.
        length = max(length, int(given["factor"] * given["original_max_position_embeddings"]))
    experts = family.experts(given) if family.experts else None
    if experts and all(experts["layers"]):
        given.setdefault("intermediate_size", experts["inner_size"])
    return given | {
        "max_position_embeddings": length,
        "rope": given,
        "rotary_dim": int(given["head_dim"] * min(given.get("partial_rotary_factor", 1), 1)),
        "layers": _layers(given, family, experts),
        "experts": experts,
        "delta_rule": given if family.hybrid else None,
    }
