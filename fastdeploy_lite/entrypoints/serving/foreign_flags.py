"""FastDeploy's and vLLM's flags that need no work here, because the server already does what they ask."""

from typing import NamedTuple

from fastdeploy_lite.errors import StartupError


class Met(NamedTuple):
    why: str
    values: tuple[str, ...] = ()  # those that are met; none: all are. A switch's are "true" and "false"
    is_switch: bool = False


def _switch(why: str, *values: str) -> Met:
    return Met(why, values, is_switch=True)


_ONE_DEVICE = Met("a model runs on one device", ("1",))
_NO_QUEUE = Met("the engine is reached without a port")

FOREIGN_FLAGS = {
    "tensor_parallel_size": _ONE_DEVICE,
    "pipeline_parallel_size": _ONE_DEVICE,
    "data_parallel_size": Met("replicas are servers behind a router; see docs/deployment.md", ("1",)),
    "engine_worker_queue_port": _NO_QUEUE,
    "cache_queue_port": _NO_QUEUE,
    "workers": Met("one process serves HTTP", ("1",)),
    "dtype": Met("weights are bfloat16, unless --quantization is given", ("auto", "bfloat16")),
    "kv_cache_dtype": Met("the cache is not quantized", ("auto", "bfloat16")),
    "load_choices": Met("there is one loader", ("default", "default_v1")),
    "load_format": Met("only safetensors are read", ("auto", "safetensors")),
    "generation_config": Met("sampling defaults come from the model's folder", ("auto",)),
    "kv_cache_ratio": Met("prompts and replies draw on one cache"),
    "enable_reasoning": _switch("reasoning needs no flag"),
    "enable_mm": _switch("a model that reads images is always given them", "true"),
    "enable_logprob": _switch("any request may ask for log-probabilities", "true"),
    "enable_auto_tool_choice": _switch("any request may give tools", "true"),
    "enable_chunked_prefill": _switch("a step has at most --max-num-batched-tokens", "true"),
    "enable_prompt_tokens_details": _switch("usage always has cached_tokens", "true"),
    "use_cudagraph": _switch("a GPU always runs graphs", "true"),
    "disable_custom_all_reduce": _switch("one device reduces nothing"),
    "trust_remote_code": _switch("no model that can be served needs its repository's code, so none is run"),
}
SHORT_FLAGS = {"tensor_parallel_size": "-tp", "pipeline_parallel_size": "-pp", "data_parallel_size": "-dp"}


def check_met(name: str, value: str | bool) -> None:
    met, flag = FOREIGN_FLAGS[name], name.replace("_", "-")
    if met.values and str(value).lower() not in met.values:
        given = f"--no-{flag}" if met.is_switch else f"--{flag} {value}"
        instead = "" if met.is_switch else f" Use {' or '.join(met.values)}."
        raise StartupError(f"{given} is not implemented: {met.why}.{instead}")
