"""SmolVLM-256M on real photographs. It cuts them in up to 2 x 2 tiles here, not 4 x 4, to save time."""

import json

import numpy as np
import openai
import pytest
import skimage.data
import torch
import transformers
from PIL import Image

from fastdeploy_lite import LLM, SamplingParams
from fastdeploy_lite.config import Config
from fastdeploy_lite.input.served_model import ServedModel
from fastdeploy_lite.model_executor.hub import locate_model
from fastdeploy_lite.model_executor.ops.paddle_device import cpu_targets
from tests.input.test_media import ask
from tests.support.bf16_products import QuickBf16Products
from tests.support.cluster import node, router_for
from tests.support.models import copy_model, edit_json
from tests.support.server import Server, thought, user

CAT = Image.fromarray(skimage.data.chelsea())
TALL_ASTRONAUT = Image.fromarray(skimage.data.astronaut()[:, 100:356])
WIDE_COFFEE = Image.fromarray(skimage.data.coffee()[:300])
QUESTION = "What is in this picture?"
THINK_END = 49192


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Two spare tokens become the thinking markers, which changes nothing unless the block is opened."""
    folder = copy_model(locate_model("HuggingFaceTB/SmolVLM-256M-Instruct"), tmp_path_factory.mktemp("vlm"))
    edit_json(folder / "preprocessor_config.json", size={"longest_edge": 1024})
    for file in folder.glob("*token*.json"):
        text = file.read_text().replace("<|reserved_special_token_0|>", "<think>")
        file.write_text(text.replace("<|reserved_special_token_1|>", "</think>"))
    return folder


@pytest.fixture(scope="module")
def vision(folder):
    with Server(folder, "--limit-mm-per-prompt", '{"image": 2}') as server:
        yield server


def precise_scores(vision, folder, chat, tokens):
    """From kernels with fp32 inputs, which the server's may be. It scores end-of-text only if ignored."""
    target = next(name for name in cpu_targets() if name != "avx512_bf16")
    if target == cpu_targets()[0]:
        return (
            vision.chat(chat, max_tokens=tokens, ignore_eos=True, logprobs=True).choices[0].logprobs.content
        )
    params = SamplingParams(temperature=0, max_tokens=tokens, logprobs=0)
    return LLM(folder, cpu_target=target).chat(chat, params)[0].outputs.logprobs


@pytest.mark.parametrize(
    ("parts", "word"),
    [
        ((CAT, QUESTION), "cat"),
        (("First ", TALL_ASTRONAUT, " and then ", WIDE_COFFEE, "What is the woman wearing?"), "orange"),
    ],
    ids=["one image", "two images"],
)
def test_the_prompt_and_the_answer_are_transformers_s(vision, folder, parts, word):
    choice, second = vision.chat(ask(*parts), return_token_ids=True, max_tokens=12, n=2).choices
    assert second.message == choice.message
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    processor = transformers.Idefics3Processor(
        transformers.Idefics3ImageProcessorPil.from_pretrained(folder), tokenizer, 64
    )
    content = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts
    ]
    template = json.loads((folder / "chat_template.json").read_text())["chat_template"]
    text = tokenizer.apply_chat_template(
        user(content), chat_template=template, tokenize=False, add_generation_prompt=True
    )
    inputs = processor(
        text=text, images=[[part for part in parts if not isinstance(part, str)]], return_tensors="pt"
    )
    assert choice.message.prompt_token_ids == inputs["input_ids"][0].tolist()

    def generate(dtype):
        model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype)
        with QuickBf16Products():
            result = model.generate(
                **inputs, max_new_tokens=12, do_sample=False, output_logits=True, return_dict_in_generate=True
            )
        return torch.cat(result.logits).float().log_softmax(-1).max(-1)

    exact, rounded = generate(torch.float32), generate(torch.bfloat16)
    assert choice.message.completion_token_ids == exact.indices.tolist() and word in choice.message.content
    # The encoder magnifies bf16's rounding, which would hide a small mistake.
    ours = np.array(
        [scores.logprob for scores in precise_scores(vision, folder, ask(*parts), len(exact.values))]
    )
    steps = min(len(ours), len(rounded.values))
    assert (
        np.abs(ours - exact.values.numpy())[:steps].max()
        < (rounded.values[:steps] - exact.values[:steps]).abs().max()
    )


def test_chunks_and_caches_change_no_reply_and_confuse_no_images(folder, tmp_path):
    """Each layer of the encoder is like the first, and twelve would only take longer."""
    tower = json.loads((folder / "config.json").read_text())["vision_config"]
    folder = copy_model(folder, tmp_path)
    edit_json(folder / "config.json", vision_config=tower | {"num_hidden_layers": 1})
    fields = {"temperature": 0, "max_tokens": 6, "logprobs": 0}
    chats = [ask(image, QUESTION) for image in (CAT, CAT.transpose(Image.Transpose.FLIP_LEFT_RIGHT))]
    whole = LLM(folder, enable_prefix_caching=False, max_num_batched_tokens=1024).chat(
        chats, SamplingParams(**fields)
    )
    llm = LLM(folder, max_num_batched_tokens=37)
    first, again = (llm.chat(chats, SamplingParams(**fields)) for _ in range(2))
    assert (
        [each.choices for each in first]
        == [each.choices for each in again]
        == [each.choices for each in whole]
    )
    assert (
        whole[0].choices != whole[1].choices
        and first[1].usage.cached_tokens == 0 < 300 < again[1].usage.cached_tokens
    )


def test_a_budget_a_schema_and_a_hand_over_hold_with_an_image(vision, folder):
    schema = {"properties": {"animal": {"enum": ["cat", "dog"]}}, "required": ["animal"]}
    fields = {
        "reasoning_max_tokens": 5,
        "max_tokens": 60,
        "logit_bias": {THINK_END - 1: 100, THINK_END: -100, 49279: -50},
        "guided_json": schema,
    }
    reply = vision.chat(ask(CAT, "Which animal is this?"), **fields)
    assert thought(reply) == 5 and json.loads(reply.choices[0].message.content) == {"animal": "cat"}
    with (
        node(folder, "prefill") as prefill,
        node(folder, "decode") as decode,
        router_for(prefill, decode) as router,
    ):
        assert router.chat(ask(CAT, "Which animal is this?"), **fields).choices == reply.choices
        assert decode.metric("kv_pulled_blocks_total") > 20 and decode.metric("kv_missed_blocks_total") == 0


def test_text_alone_works_and_a_user_s_image_marker_stays_text(vision):
    message = vision.chat("Say <image> please.", return_token_ids=True).choices[0].message
    assert message.content and 49190 not in message.prompt_token_ids


@pytest.mark.parametrize(
    ("messages", "says"),
    [
        (ask(CAT, CAT, CAT), "allows 2"),
        ([{"role": "system", "content": "<image>"}, *ask(CAT)], "<image> 2 times"),
        ([ask(CAT)[0] | {"role": "assistant"}], "only a user message"),
    ],
    ids=["too many", "stray marker", "wrong role"],
)
def test_bad_images_are_a_400(vision, messages, says):
    with pytest.raises(openai.BadRequestError, match=says):
        vision.chat(messages)


def test_the_model_sees_an_image_in_a_tool_s_result(vision):
    called = {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "look"}}]}
    shown = ask(CAT)[0] | {"role": "tool", "tool_call_id": "c"}
    reply = vision.chat([*user("Look."), called, shown, *user("What animal is that?")], max_tokens=12)
    assert "cat" in reply.choices[0].message.content.lower()


@pytest.mark.parametrize("options", [{"do_image_splitting": False}, {"size": {"longest_edge": 512}}])
def test_mm_processor_kwargs_choose_the_tiles(folder, options):
    def tiles(**config):
        tiler = ServedModel(Config(model=str(folder), **config)).tiler
        return len(tiler.expand("<image>", [ask(CAT)[0]["content"][0]["image_url"]["url"]])[1])

    assert (tiles(), tiles(mm_processor_kwargs=options)) == (5, 1)
