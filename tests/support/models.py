"""The models that tests run on."""

import json
import shutil

from safetensors.torch import load_file, save_file

from fastdeploy_lite.model_executor.hub import locate_model

PLAIN_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE_MODEL = "HuggingFaceTB/SmolLM3-3B"

# In the thinking model. The markers take over tokens that SmolLM2 hardly writes, so logit_bias steers it.
TURN_START, EOS, OPEN, CLOSE, CALL, END_CALL, NEWLINE = 1, 2, 3, 4, 5, 6, 198
RENAMED = {
    "<repo_name>": "<think>",
    "<reponame>": "</think>",
    "<file_sep>": "<tool_call>",
    "<filename>": "</tool_call>",
}
CLOSER = [NEWLINE, CLOSE, NEWLINE]
NEVER_CLOSE = {CLOSE: -100, EOS: -100}

# Opens the block as ERNIE's does, unless `model_opens` leaves that to the model as SmolLM3's does.
TEMPLATE = """\
{%- if messages[0].role != 'system' %}{{ '<|im_start|>system\\nYou may <think>.<|im_end|>\\n' }}{% endif %}
{%- for message in messages %}
{{- '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}
{%- if enable_thinking is false %}{{ '<think>\\n\\n</think>\\n' }}
{%- elif not model_opens %}{{ '<think>\\n' }}{% endif %}
{%- endif %}"""


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def copy_model(source, folder):
    """Its own copy of each small file, and a link to the weights."""
    folder.mkdir(exist_ok=True)
    for file in source.iterdir():
        if file.suffix == ".safetensors":
            (folder / file.name).symlink_to(file.resolve())
        elif file.is_file():
            shutil.copyfile(file, folder / file.name)
    return folder


def write_thinking_model(folder):
    copy_model(locate_model(PLAIN_MODEL), folder)
    for name in ("vocab.json", "merges.txt"):
        (folder / name).unlink(missing_ok=True)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        text = (folder / name).read_text()
        for old, new in RENAMED.items():
            text = text.replace(f'"{old}"', f'"{new}"')
        data = json.loads(text)
        for token in data.get("added_tokens") or data["added_tokens_decoder"].values():
            token["special"] = token["content"] not in RENAMED.values()
        (folder / name).write_text(json.dumps(data))
    edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATE)

    # It reads a marker as a line break, so that it goes on writing after one.
    weights = load_file(folder / "model.safetensors")
    embedding = weights["model.embed_tokens.weight"]
    weights["lm_head.weight"] = embedding.clone()
    embedding[[OPEN, CLOSE, CALL, END_CALL]] = embedding[NEWLINE].clone()
    (folder / "model.safetensors").unlink()
    save_file(weights, folder / "model.safetensors")
    edit_json(folder / "config.json", tie_word_embeddings=False)
    return folder
