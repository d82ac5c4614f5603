"""The request fields of FastDeploy, vLLM and llama.cpp that would change a reply. None is ignored.

The spellings of the thinking budget are in `protocol.py`, and those of a grammar in `constraints.py`.
"""

from collections.abc import Collection
from typing import Any

from fastdeploy_lite.errors import RequestError

Json = dict[str, Any]

# Each with this server's name for it.
ALIASES = {
    "n_predict": "max_tokens",
    "n_cmpl": "n",
    "repeat_penalty": "repetition_penalty",
    "reasoning_budget_message": "reasoning_wrap_up",
    "logits_processors_args.think_stop_sentence": "reasoning_wrap_up",
}
KNOWN_PROCESSOR_ARGS = {"thinking_budget", "think_stop_sentence"}
# Each with the values that ask for nothing, besides null, false, 0 and what is empty.
NOT_IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    # OpenAI
    **dict.fromkeys(["functions", "suffix", "audio", "web_search_options"], ()),
    "best_of": (1,),
    "modalities": (["text"],),
    # FastDeploy
    **dict.fromkeys(["temp_scaled_logprobs", "top_p_normalized_logprobs", "include_draft_logprobs"], ()),
    "completion_token_ids": (),
    # vLLM
    **dict.fromkeys(["allowed_token_ids", "prompt_logprobs", "logprob_token_ids", "use_beam_search"], ()),
    **dict.fromkeys(["prompt_embeds", "logits_processors", "repetition_detection", "vllm_xargs"], ()),
    **dict.fromkeys(
        ["documents", "mm_processor_kwargs", "media_io_kwargs", "echo", "add_special_tokens"], ()
    ),
    **dict.fromkeys(["guided_whitespace_pattern", "structured_outputs.whitespace_pattern"], ()),
    "structured_outputs.disable_any_whitespace": (),
    # llama.cpp
    **dict.fromkeys(["dynatemp_range", "dry_multiplier", "xtc_probability", "mirostat", "samplers"], ()),
    **dict.fromkeys(["n_probs", "post_sampling_probs", "n_indent", "lora", "generation_prompt"], ()),
    **dict.fromkeys(["top_n_sigma", "t_max_predict_ms", "adaptive_target"], (-1,)),
    **dict.fromkeys(["typical_p", "min_keep"], (1,)),
    "reasoning_format": ("auto", "deepseek"),
}
INSTEAD = {
    "functions": "Use tools",
    "allowed_token_ids": "Use guided_choice, guided_regex or logit_bias",
    "prompt_logprobs": "Use echo and logprobs on /v1/completions",
    "echo": "Use /v1/completions",
    "documents": "Put them in chat_template_kwargs.documents",
    "n_probs": "Use logprobs",
    "t_max_predict_ms": "Use reasoning_max_seconds or max_tokens",
}


def lookup(fields: Json, path: str) -> Any:
    name, _, inner = path.partition(".")
    value = fields.get(name)
    if inner:
        return value.get(inner) if isinstance(value, dict) else None
    return value


def in_our_terms(given: Json, own: Collection[str]) -> Json:
    """`own` are the names that the route declares."""
    fields = {name: value for name, value in given.items() if value is not None}
    if fields.get("chat_template"):
        raise RequestError("A request may not bring a template. Use --chat-template.", "chat_template")
    if isinstance(tags := fields.get("metadata"), dict):
        # FastDeploy takes further fields there. OpenAI's own tags are always text.
        fields = {name: value for name, value in tags.items() if not isinstance(value, str)} | fields
    if fields.get("n_predict") == -1:  # no limit
        del fields["n_predict"]
    for path, name in ALIASES.items():
        if (value := lookup(fields, path)) is not None and fields.setdefault(name, value) != value:
            raise RequestError(f"{path} and {name} disagree. Send only one.", path)
    if fields.get("prompt_token_ids"):  # it stands in for both
        fields |= {"prompt": fields["prompt_token_ids"], "messages": [{"role": "user"}]}
    for path in _not_implemented(fields):
        if path not in own:
            advice = INSTEAD.get(path, "Leave it out")
            raise RequestError(f"{path[:100]} is not implemented by this server. {advice}.", path[:100])
    return fields


def _not_implemented(fields: Json) -> list[str]:
    paths = [
        path
        for path, idle in NOT_IMPLEMENTED.items()
        if (value := lookup(fields, path)) and value not in idle
    ]
    if isinstance(arguments := fields.get("logits_processors_args"), dict):
        paths += [
            f"logits_processors_args.{name}" for name in sorted(arguments.keys() - KNOWN_PROCESSOR_ARGS)
        ]
    if fields.get("repeat_last_n", -1) != -1 and fields.get("repetition_penalty", 1) != 1:
        paths.append("repeat_last_n")
    return paths
