"""How to generate, as users say it. The HTTP API and `LLM` share these fields and their limits."""

from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictBool,
    model_validator,
)

from fastdeploy_lite.json_text import parse_json
from fastdeploy_lite.request import MAX_BIASES, MAX_STOP_TOKENS, MAX_TOP_LOGPROBS, Constraint, ConstraintKind

MAX_CHOICES = 128


def _refuse_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number, not a boolean")
    return value


def _refuse_zero(value: int) -> int:
    if not value:
        raise ValueError("should be at least 1, or -1")
    return value


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Integer = Annotated[int, BeforeValidator(_refuse_boolean)]
TokenId = Annotated[int, Field(ge=0, strict=True)]
Budget = Annotated[int, Field(ge=-1), BeforeValidator(_refuse_boolean)]
Count = Annotated[int, Field(ge=0), BeforeValidator(_refuse_boolean)]
TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Phrase = Annotated[str, Field(max_length=1024)]


class Fields(BaseModel):
    """Fields for which an explicit null means the default."""

    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value is not None}


class GenerationFields(Fields):
    """Where the default is None, the model's generation_config.json or the server decides."""

    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    max_tokens: Count | None = None
    min_tokens: Count = 0
    reasoning_max_tokens: Budget | None = None
    reasoning_effort: Effort | None = None
    reasoning_min_tokens: Count | None = None
    reasoning_wait: Annotated[Phrase, Field(min_length=1)] | None = None
    reasoning_max_seconds: Annotated[float, Field(ge=0), BeforeValidator(_refuse_boolean)] | None = None
    reasoning_wrap_up: Phrase | None = None
    response_max_tokens: Annotated[int, Field(ge=1), BeforeValidator(_refuse_boolean)] | None = None

    seed: Integer | None = None
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] = 0
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] = 0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    logit_bias: dict[Annotated[int, Field(ge=0)], Annotated[float, Field(ge=-100, le=100)]] = Field(
        default={}, max_length=MAX_BIASES, fail_fast=True
    )
    bad_words: list[Phrase] = Field(default=[], max_length=512)
    bad_words_token_ids: list[TokenId] = Field(default=[], max_length=512)

    stop: Annotated[list[Phrase], Field(max_length=64), BeforeValidator(_listed, Phrase | list[Phrase])] = []
    stop_token_ids: list[TokenId] = Field(default=[], max_length=MAX_STOP_TOKENS)
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False

    # -1: as many as leave room for the reply.
    truncate_prompt_tokens: Annotated[Budget, AfterValidator(_refuse_zero)] | None = None
    truncation_side: Literal["left", "right"] = "left"
    priority: Annotated[int, Field(ge=-(2**63), lt=2**63), BeforeValidator(_refuse_boolean)] = 0
    cache_salt: Annotated[Phrase, Field(min_length=1)] | None = None


def _as_json(value: Any) -> Any:
    if isinstance(value, type) and issubclass(value, BaseModel):
        return value.model_json_schema()
    return parse_json(value.encode(), "the text") if isinstance(value, str) else value


class GuidedDecodingParams(Fields):
    """The shape of the answer. Exactly one kind is set."""

    model_config = ConfigDict(extra="forbid", frozen=True, populate_by_name=True)

    # A schema, its text, or a Pydantic model. BaseModel has a method called json.
    json_schema: Annotated[dict[str, Any] | StrictBool | None, BeforeValidator(_as_json)] = Field(
        None, alias="json"
    )
    json_object: bool = False
    regex: str | None = None
    choice: Annotated[list[str], Field(min_length=1, fail_fast=True)] | None = None
    grammar: str | None = None
    structural_tag: Annotated[dict[str, Any] | None, BeforeValidator(_as_json)] = None
    description: str = ""  # of what the answer is for; the model is shown it beside a schema or choices
    param: str = Field("guided_decoding", repr=False)  # the field that errors name

    @model_validator(mode="after")
    def _has_one_kind(self) -> "GuidedDecodingParams":
        if len(self._kinds()) != 1:
            raise ValueError(
                "set exactly one of json, json_object, regex, choice, grammar and structural_tag"
            )
        return self

    def constraint(self) -> Constraint:
        return Constraint.of(*self._kinds()[0], self.param)

    def _kinds(self) -> list[tuple[ConstraintKind, Any]]:
        kinds = [
            (ConstraintKind.JSON, self.json_schema),
            (ConstraintKind.JSON, {"type": "object"} if self.json_object else None),
            (ConstraintKind.REGEX, self.regex),
            (ConstraintKind.CHOICE, self.choice),
            (ConstraintKind.GRAMMAR, self.grammar),
            (ConstraintKind.STRUCTURAL_TAG, self.structural_tag),
        ]
        return [(kind, source) for kind, source in kinds if source is not None]


class SamplingParams(GenerationFields):
    model_config = ConfigDict(extra="forbid", frozen=True)

    logprobs: TopCount | None = None
    prompt_logprobs: TopCount | None = None
    guided_decoding: GuidedDecodingParams | None = None
