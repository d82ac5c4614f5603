"""Qwen3.5 with images, in the published layout, with random weights and a vocabulary of bytes."""

import json

import openai
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from fastdeploy_lite import LLM, SamplingParams
from fastdeploy_lite.config import Config
from fastdeploy_lite.errors import RequestError, StartupError
from fastdeploy_lite.input.served_model import ServedModel
from tests.input.test_media import ask
from tests.support.ernie_vl import noise
from tests.support.models import copy_model, edit_json
from tests.support.qwen3_5 import (
    END,
    IMAGE,
    START,
    TEXT,
    process,
    random_qwen3_5,
    transformers_logits,
    write_qwen3_5,
)
from tests.support.server import Server, user

CONTROLS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CONTROLS += ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>"]
END_OF_TEXT, TURN_END = START - 3, START - 1
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if 'image_url' in part or part.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>"
    "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# One is shrunk to 4 x 9 tokens, and the other enlarged to 3 x 2.
IMAGES = [noise(201, 95), noise(3, 5, seed=1)]
FIELDS = {"temperature": 0, "max_tokens": 10, "ignore_eos": True}


def write_vocabulary(folder):
    """As published, it has fewer tokens than there are logits."""
    pieces = sorted(transformers.convert_slow_tokenizer.bytes_to_unicode().values())
    pieces += [f"word{index}" for index in range(END_OF_TEXT - len(pieces))]
    vocabulary = {piece: index for index, piece in enumerate(pieces + CONTROLS)}
    tokenizer = transformers.Qwen3_5Tokenizer(vocabulary, [], eos_token="<|im_end|>", chat_template=TEMPLATE)
    tokenizer.add_tokens(CONTROLS, special_tokens=True)
    tokenizer.save_pretrained(folder)


def with_an_mtp_head(tensors):
    last, width = f"model.language_model.layers.{TEXT['num_hidden_layers'] - 1}", TEXT["hidden_size"]
    head = {
        name.replace(last, "mtp.layers.0"): each.clone() for name, each in tensors.items() if last in name
    }
    for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        head[f"mtp.{norm}.weight"] = torch.zeros(width)
    return tensors | head | {"mtp.fc.weight": torch.eye(width).repeat(1, 2)}


@pytest.fixture(scope="module")
def model():
    return random_qwen3_5(eos_token_id=END_OF_TEXT)


@pytest.fixture(scope="module")
def folder(tmp_path_factory, model):
    """The small checkpoints have no generation_config.json."""
    folder = write_qwen3_5(tmp_path_factory.mktemp("qwen"), model)
    (folder / "generation_config.json").unlink()
    save_file(with_an_mtp_head(load_file(folder / "model.safetensors")), folder / "model.safetensors")
    write_vocabulary(folder)
    return folder


@pytest.fixture(scope="module")
def plain(folder):
    """On kernels with fp32 inputs, without chunks, caches or drafts."""
    options = {"enable_prefix_caching": False, "speculative_config": {"method": None}}
    return LLM(folder, cpu_target="portable", max_num_seqs=1, **options)


def test_the_prompt_and_the_reply_are_transformers_s(plain, model):
    chat = ask("Compare ", IMAGES[0], " with <|image_pad|>", IMAGES[1], "?")
    (result,) = plain.chat(chat, SamplingParams(**FIELDS, logprobs=0))
    prompt, tokens = result.prompt_token_ids, result.outputs.token_ids
    markers = [token for token in prompt if token >= START]
    assert markers == [START, *[IMAGE] * 36, END, START, *[IMAGE] * 6, END]
    exact, rounded = (
        torch.tensor(transformers_logits(each, prompt + tokens[:-1], IMAGES)[-10:]).log_softmax(1)
        for each in (model, random_qwen3_5(dtype=torch.bfloat16))
    )
    allowed = torch.tensor([*range(END_OF_TEXT + 1), TURN_END])  # an answer has no other hidden token
    assert tokens == allowed[exact[:, allowed].argmax(1)].tolist()
    ours = torch.tensor([scores.logprob for scores in result.outputs.logprobs])
    exact, rounded = exact[range(10), tokens], rounded[range(10), tokens]
    assert (ours - exact).abs().max() < (rounded - exact).abs().max()


def test_chunks_caches_and_drafts_change_no_bit_and_confuse_no_images(plain, folder):
    """The first two images have as many tokens and the same shape, and the last two the same bytes."""
    wide, tall = (noise(1, 1).resize(size) for size in ((64, 32), (32, 64)))
    chats = [ask(image, "What is this? " * 20) for image in (noise(64, 32), wide, tall)]
    alone = [each.outputs for each in plain.chat(chats, SamplingParams(**FIELDS, logprobs=0))]
    expected = [[scores.logprob for scores in output.logprobs] for output in alone]
    assert len(set(map(tuple, expected))) == len(chats)
    drafts = json.dumps({"method": "mtp"})
    flags = ["--cpu-target", "portable", "--max-num-batched-tokens", 11, "--speculative-config", drafts]
    with Server(folder, *flags) as server:
        first, again = ([server.chat(chat, **FIELDS, logprobs=True) for chat in chats] for _ in range(2))
        with pytest.raises(openai.BadRequestError, match="video is not implemented"):
            server.chat(user([{"type": "video_url", "video_url": {"url": "data:video/mp4;base64,"}}]))
    for replies in (first, again):
        assert [[each.logprob for each in reply.choices[0].logprobs.content] for reply in replies] == expected
    assert [reply.usage.prompt_tokens_details.cached_tokens for reply in first] == [0, 0, 0]
    assert all(reply.usage.prompt_tokens_details.cached_tokens > 32 for reply in again)


def test_a_large_image_is_shrunk_further_than_the_checkpoint_asks_unless_the_user_says(folder, tmp_path):
    size = {"shortest_edge": 2**12, "longest_edge": 2**20}
    edit_json(copy_model(folder, tmp_path) / "preprocessor_config.json", size=size)
    image = noise(700, 333)
    url = ask(image)[0]["content"][0]["image_url"]["url"]
    for options, most in (({}, 1024 * 8 * 8), ({"max_pixels": 2**20}, 2**20)):
        tiler = ServedModel(Config(model=str(tmp_path), mm_processor_kwargs=options)).tiler
        (tile,) = tiler.expand("<|image_pad|>", [url])[1]
        theirs = process([image], size=size | {"longest_edge": most}, do_rescale=False, do_normalize=False)
        one_frame = theirs["pixel_values"].reshape(-1, 3, 2, 16)[:, :, 0]
        assert tile.pixels == one_frame.byte().numpy().tobytes()
        assert list(tile.size) == (4 * theirs["image_grid_thw"][0, 1:]).tolist()


def test_the_decoder_s_config_adds_its_end_of_text_id_to_the_tokenizer_s(folder):
    assert ServedModel(Config(model=str(folder))).vocabulary.eos_ids == (END_OF_TEXT, TURN_END)


def test_a_vocabulary_that_transformers_leaves_empty_stops_the_start(folder, tmp_path):
    whole = copy_model(folder, tmp_path) / "tokenizer.json"
    (tmp_path / "vocab.json").write_text(json.dumps(json.loads(whole.read_text())["model"]["vocab"]))
    (tmp_path / "merges.txt").touch()
    whole.unlink()
    with pytest.raises(StartupError, match="read no vocabulary"):
        ServedModel(Config(model=str(tmp_path)))


@pytest.mark.parametrize("indexed", [False, True])
def test_a_checkpoint_without_its_encoder_serves_text(plain, folder, tmp_path, indexed):
    weights = copy_model(folder, tmp_path) / "model.safetensors"
    kept = {name: tensor for name, tensor in load_file(weights).items() if "visual" not in name}
    weights.unlink()
    if indexed:
        weights = tmp_path / "model.safetensors-00001-of-00001.safetensors"
        index = {"weight_map": dict.fromkeys(kept, weights.name)}
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    save_file(kept, weights)
    stripped, params = LLM(tmp_path, cpu_target="portable"), SamplingParams(**FIELDS, logprobs=0)
    assert stripped.chat(user("Hello."), params)[0].choices == plain.chat(user("Hello."), params)[0].choices
    with pytest.raises(RequestError, match="image"):
        stripped.chat(ask(IMAGES[1]), params)
