"""A checkpoint of random weights, and the engine on it. Neither needs Paddle, a tokenizer or a network."""

import torch
import transformers

from fastdeploy_lite.config import Config, Speculation
from fastdeploy_lite.engine.engine import Engine
from fastdeploy_lite.request import Markers, Vocabulary
from fastdeploy_lite.worker.cpu_model_runner import CPUModelRunner
from fastdeploy_lite.worker.gpu_model_runner import GPUModelRunner

EOS, OPEN, CLOSE = 2, 3, 4
SMOLLM3_3B = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 11008,
    "num_hidden_layers": 36,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
}
QWEN3_5_2B = {
    "vocab_size": 248320,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
}
TINY = {
    "vocab_size": 301,
    "hidden_size": 96,
    "intermediate_size": 177,
    "num_hidden_layers": 5,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "initializer_range": 0.15,
}
HYBRID = {
    "head_dim": 256,
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
HYBRID_EXPERTS = {
    "num_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 40,
    "shared_expert_intermediate_size": 80,
}


def write_random_model(folder, family="SmolLM3", place="cpu", shard="5GB", **shape):
    config = getattr(transformers, f"{family}Config")(
        pad_token_id=0, bos_token_id=1, eos_token_id=EOS, **shape
    )
    torch.manual_seed(0)
    with torch.device(place):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.data.uniform_(0.5, 1.5).sub_(int("Qwen3_5" in family and "linear_attn" not in name))
        elif "A_log" in name:  # some heads remember for hundreds of tokens, as trained ones do
            parameter.data.copy_(torch.linspace(-6, 1, len(parameter)))
        elif "bias" in name:
            parameter.data.normal_(0, 0.2)
        elif name.endswith("mlp.gate.weight"):
            parameter.data.normal_(0, 0.1)
    model.save_pretrained(folder, max_shard_size=shard)
    return folder


def vocabulary_of(folder):
    size = transformers.AutoConfig.from_pretrained(folder).get_text_config().vocab_size
    return Vocabulary([b"a"] * size, (EOS,), Markers(OPEN, CLOSE, (CLOSE,)))


def start_engine(device, folder, drafts=None, **options):
    """`drafts` is the method of speculation."""
    runner = GPUModelRunner if device.target == "cuda" else CPUModelRunner
    return Engine(
        runner(
            device, Config(speculative_config=Speculation(drafts), **options), folder, vocabulary_of(folder)
        )
    )


def run_to_the_end(engine, requests):
    outputs = {request.id: [] for request in requests}
    for request in requests:
        engine.add(request)
    while engine.busy:
        for output in engine.step():
            outputs[output.request_id].append(output)
    return list(outputs.values())
