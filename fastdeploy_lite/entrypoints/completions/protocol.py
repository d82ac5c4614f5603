"""The request bodies of the OpenAI-compatible API."""

from codecs import BOM_UTF8
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError

from fastdeploy_lite.entrypoints.completions.constraints import guided_fields
from fastdeploy_lite.entrypoints.completions.foreign_fields import in_our_terms, lookup
from fastdeploy_lite.errors import RequestError
from fastdeploy_lite.input.conversation import Conversation, ThinkingSwitch
from fastdeploy_lite.json_text import parse_json
from fastdeploy_lite.sampling_params import (
    Budget,
    Count,
    Effort,
    Fields,
    GenerationFields,
    GuidedDecodingParams,
    SamplingParams,
    TokenId,
    TopCount,
)

MAX_REPLIES = 1024
MAX_TOKENIZED = 2**20

# Other servers' names for the thinking budget.
BUDGET_SPELLINGS = (
    "reasoning_max_tokens",
    "thinking_token_budget",
    "thinking_budget",
    "thinking.budget_tokens",
    "reasoning.max_tokens",
    "chat_template_kwargs.thinking_budget",
    "custom_params.thinking_budget",
    "logits_processors_args.thinking_budget",
    "thinking_budget_tokens",
    "reasoning_budget_tokens",
)
EFFORT_SPELLINGS = ("reasoning_effort", "reasoning.effort")

_BUDGET: TypeAdapter[int] = TypeAdapter(Budget)
_EFFORT: TypeAdapter[str] = TypeAdapter(Effort)


class ModelRequest(Fields):
    model_config = ConfigDict(extra="allow")

    model: str = "default"


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationRequest(ModelRequest, GenerationFields):
    DEFAULT_MAX_TOKENS: ClassVar[int | None] = None

    max_completion_tokens: Count | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    include_reasoning: bool = True
    kv_transfer_params: dict[str, Any] = Field(default_factory=dict)

    def sampling_params(self, **scoring: int | None) -> SamplingParams:
        fields = {name: getattr(self, name) for name in GenerationFields.model_fields}
        limits = (self.max_completion_tokens, self.max_tokens, self.DEFAULT_MAX_TOKENS)
        fields["max_tokens"] = next((limit for limit in limits if limit is not None), None)
        fields["reasoning_max_tokens"] = self._one_of(BUDGET_SPELLINGS, _BUDGET)
        fields["reasoning_effort"] = self._one_of(EFFORT_SPELLINGS, _EFFORT)
        if self._lookup("thinking.type") == "disabled" or self._lookup("reasoning.enabled") is False:
            fields["reasoning_max_tokens"] = 0
        if guided := guided_fields(self.model_extra or {}):
            try:
                fields["guided_decoding"] = GuidedDecodingParams.model_validate(guided)
            except ValidationError as error:
                raise _as_request_error(error, guided["param"]) from None
        return SamplingParams(**fields, **scoring)

    def _lookup(self, path: str) -> Any:
        name = path.partition(".")[0]
        return lookup({name: getattr(self, name, None)}, path)

    def _one_of(self, spellings: tuple[str, ...], kind: TypeAdapter[Any]) -> Any:
        found = {}
        for path in spellings:
            if (value := self._lookup(path)) is not None:
                try:
                    found[kind.validate_python(value)] = path
                except ValidationError as error:
                    raise _as_request_error(error, path) from None
        if len(found) > 1:
            raise RequestError(f"{' and '.join(found.values())} disagree. Send only one.", spellings[0])
        return next(iter(found), None)


class SwitchedRequest(GenerationRequest, ThinkingSwitch):
    def wants_thinking(self) -> bool | None:
        asked = super().wants_thinking()
        # As other servers spell it.
        is_on = (
            self._lookup("thinking.type") in ("enabled", "adaptive")
            or self._lookup("reasoning.enabled") is True
        )
        return True if asked is None and is_on else asked


class ChatRequest(SwitchedRequest, Conversation):
    logprobs: bool = False
    top_logprobs: TopCount = 0
    # Two ways to give the prompt itself, as in FastDeploy.
    prompt_token_ids: list[TokenId] = Field(default=[], fail_fast=True)
    disable_chat_template: bool = False

    @property
    def raw_prompt(self) -> str | list[int] | None:
        return self.prompt_token_ids or (self.messages[0].content if self.disable_chat_template else None)


def _as_prompt_list(prompt: Any) -> Any:
    one = isinstance(prompt, str) or (isinstance(prompt, list) and prompt and isinstance(prompt[0], int))
    return [prompt] if one else prompt


class CompletionRequest(SwitchedRequest):
    DEFAULT_MAX_TOKENS = 16

    prompt: Annotated[
        list[str | Annotated[list[TokenId], Field(fail_fast=True)]],
        Field(min_length=1, max_length=MAX_REPLIES, fail_fast=True),
        BeforeValidator(_as_prompt_list, str | list[TokenId] | list[str | list[TokenId]]),
    ]
    echo: bool = False
    add_special_tokens: bool = True
    logprobs: TopCount | None = None


class TokenizeRequest(ModelRequest):
    """Has either a `prompt`, or the fields of a chat request."""

    prompt: str | None = None
    add_special_tokens: bool = True


class DetokenizeRequest(ModelRequest):
    tokens: list[TokenId] = Field(fail_fast=True)


Body = TypeVar("Body", bound=ModelRequest)


def parse(kind: type[Body], body: bytes) -> Body:
    fields = parse_json(body.removeprefix(BOM_UTF8), "The body")
    if not isinstance(fields, dict):
        raise RequestError("The body must be a JSON object.")
    if kind in (ChatRequest, CompletionRequest):
        fields = in_our_terms(fields, kind.model_fields)
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise _as_request_error(error) from None


def _as_request_error(error: ValidationError, path: str = "") -> RequestError:
    # Of the branches of a union, the one that got furthest is the one that the client meant.
    errors = error.errors(include_input=False, include_url=False)
    worst = max(
        (each for each in errors if each["loc"][:2] == errors[0]["loc"][:2]), key=lambda e: len(e["loc"])
    )
    param = path or ".".join(str(part)[:64] for part in worst["loc"] if "[" not in str(part))
    return RequestError(f"{param}: {worst['msg'].removeprefix('Value error, ').removesuffix('.')}.", param)
