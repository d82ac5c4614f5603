"""The options that the server's flags and `LLM`'s arguments share. Each description is the flag's help."""

from typing import TYPE_CHECKING, Annotated, Any, Literal

import msgspec
from msgspec import Meta

from fastdeploy_lite.errors import startup_step
from fastdeploy_lite.reply_formats import BY_CALL_PARSER, BY_REASONING_PARSER

DEFAULT_MODEL = "HuggingFaceTB/SmolLM3-3B"
Positive = Annotated[int, Meta(ge=1, le=2**31 - 1)]
if TYPE_CHECKING:
    CallParser = str
    ReasoningParser = str
else:
    CallParser, ReasoningParser = Literal[tuple(BY_CALL_PARSER)], Literal[tuple(BY_REASONING_PARSER)]


def described(text: str) -> Meta:
    return Meta(description=text)


class MediaLimits(msgspec.Struct, frozen=True):
    image: Annotated[int, Meta(ge=0)] = 8


class Speculation(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    # mtp: the checkpoint's own head. model: its 4-bit copy. ngram: only the sources that are free.
    method: Literal["auto", "mtp", "model", "ngram"] | None = "auto"
    num_speculative_tokens: Annotated[int, Meta(ge=1, le=31)] = 7
    max_batch_size: Positive = 16


class Config(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    model: Annotated[str, described("a Hugging Face model name or a folder")] = DEFAULT_MODEL
    revision: Annotated[str | None, described("a branch, tag or commit of a Hugging Face model (main)")] = (
        None
    )
    device: Annotated[Literal["auto", "cpu", "gpu"], described("auto, cpu or gpu")] = "auto"
    max_model_len: Annotated[
        Positive | None, described("most tokens in a prompt and its reply (the model's limit, if it fits)")
    ] = None
    max_num_seqs: Annotated[
        int, Meta(ge=0, le=65535), described("most replies being generated at once (CPU 64, GPU 256)")
    ] = 0
    max_num_batched_tokens: Annotated[
        int, Meta(ge=0, le=65535), described("most tokens in one step (CPU 256, GPU 2048)")
    ] = 0
    block_size: Annotated[int, Meta(ge=16, le=1024, multiple_of=16), described("tokens in a cache block")] = (
        16
    )
    num_gpu_blocks_override: Annotated[
        Positive | None, described("cache blocks, on any device (sized from free memory)")
    ] = None
    num_state_snapshots: Annotated[
        Positive | None, described("saved states of a model with recurrent layers (sized from free memory)")
    ] = None
    gpu_memory_utilization: Annotated[
        Annotated[float, Meta(gt=0, le=1)] | None,
        described("share of the GPU to fill (0.9); on CPU, share of free memory for the cache (0.5)"),
    ] = None
    enable_prefix_caching: Annotated[bool, described("reuse the cache of prompts that start alike")] = True
    quantization: Annotated[
        Literal["wint8", "wint4"] | None, described("wint8 or wint4 (the checkpoint's own weights)")
    ] = None
    speculative_config: Annotated[
        Speculation, described('how to draft tokens, as JSON; {"method": null} turns it off')
    ] = Speculation()
    cpu_threads: Annotated[
        Annotated[int, Meta(ge=1, le=4096)] | None, described("kernel threads (one for each usable core)")
    ] = None
    cpu_target: Annotated[
        Literal["avx512_bf16", "avx2", "portable"] | None,
        described("kernel build (the fastest that can run)"),
    ] = None
    splitwise_role: Annotated[
        Literal["mixed", "prefill", "decode"], described("mixed, prefill or decode")
    ] = "mixed"
    transfer_port: Annotated[
        int, Meta(ge=0, le=65535), described("where a prefill node serves blocks (any free port)")
    ] = 0
    lease_seconds: Annotated[
        float, Meta(gt=0, le=3600), described("how long a prefill node keeps blocks unasked for")
    ] = 30
    decode_reserve_tokens: Annotated[
        int, Meta(ge=0), described("the most output that a decode node keeps room for when it admits")
    ] = 2048
    prefill_peers: Annotated[
        tuple[str, ...], described("addresses or ranges that a decode node may pull from (loopback)")
    ] = ()
    reasoning_parser: Annotated[
        ReasoningParser | None, described("the format of thinking and answers (found from the template)")
    ] = None
    reasoning_max_tokens: Annotated[
        Annotated[int, Meta(ge=0)] | None,
        described("the most thinking tokens for a request that names no budget"),
    ] = None
    reasoning_answer_reserve: Annotated[
        int, Meta(ge=0), described("tokens kept for the answer when a request says nothing of thinking")
    ] = 384
    reasoning_effort_base: Annotated[
        Positive, described("what reasoning_effort is a share of when a request has no max_tokens")
    ] = 8192
    reasoning_min_tokens: Annotated[
        int, Meta(ge=0), described("the default for the fewest thinking tokens")
    ] = 0
    reasoning_wait: Annotated[
        str, Meta(min_length=1), described("what is written in place of a closer that comes too soon")
    ] = "Wait"
    reasoning_max_seconds: Annotated[
        Annotated[float, Meta(ge=0)] | None, described("the default time from arrival to the end of thinking")
    ] = None
    reasoning_wrap_up: Annotated[
        str | None, described("the default sentence before a forced closer; '' for none (Time is up, ...)")
    ] = None
    reasoning_loop_guard: Annotated[bool, described("end thinking that only repeats itself")] = True
    response_max_tokens: Annotated[Positive | None, described("the default cap on the answer alone")] = None
    tool_call_parser: Annotated[
        CallParser | None, described("the format of tool calls (found from the template)")
    ] = None
    guided_decoding_backend: Annotated[Literal["auto", "xgrammar"], described("both mean the same")] = "auto"
    schema_in_prompt: Annotated[
        bool, described("show the model the JSON schema or the choices that bind a chat's answer")
    ] = True
    grammar_timeout: Annotated[
        float, Meta(gt=0, le=3600), described("seconds that a grammar may take to compile")
    ] = 20
    chat_template: Annotated[
        str | None, described("a Jinja file, or a template's text (the model's own)")
    ] = None
    limit_mm_per_prompt: Annotated[
        MediaLimits, described('most images in a prompt, as JSON ({"image": 8})')
    ] = MediaLimits()
    mm_processor_kwargs: Annotated[
        dict[str, Any], described('how images are scaled, as JSON, such as {"max_pixels": 500000}')
    ] = {}
    allowed_media_domains: Annotated[
        tuple[str, ...], described("hosts that images may be fetched from (none)")
    ] = ()
    default_stop: Annotated[
        tuple[Annotated[str, Meta(min_length=1)], ...], described("stop strings for requests that give none")
    ] = ()

    @property
    def speculates(self) -> bool:
        return self.speculative_config.method is not None and self.splitwise_role != "prefill"

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    @classmethod
    def checked(cls, **options: Any) -> "Config":
        with startup_step("Invalid option"):
            return msgspec.convert(options, cls)
