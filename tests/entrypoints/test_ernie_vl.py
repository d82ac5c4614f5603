"""ERNIE-4.5-VL as Baidu publishes it, with a real SentencePiece vocabulary and random weights."""

import json

import openai
import pytest
import torch
from sentencepiece import SentencePieceProcessor

from fastdeploy_lite import LLM, GuidedDecodingParams, SamplingParams
from fastdeploy_lite.errors import RequestError, StartupError
from tests.entrypoints.test_ernie import SCHEMA, write_vocabulary
from tests.input.test_media import ask
from tests.support.cluster import node, router_for
from tests.support.ernie_vl import (
    END,
    IMAGE,
    START,
    noise,
    random_ernie_vl,
    transformers_logits,
    write_ernie_vl,
)
from tests.support.models import copy_model, edit_json
from tests.support.server import thought, user

PICTURE = "<|IMAGE_START|><|image@placeholder|><|IMAGE_END|>"
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% for part in m.content %}"
    "{% if part.type == 'image_url' %}" + PICTURE + "{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}\n{% endfor %}{% if add_generation_prompt %}Assistant: <think>\n{% endif %}"
)
# One is shrunk to 4 x 9 tokens, and the other enlarged to 3 x 2.
IMAGES = [noise(201, 95), noise(3, 5, seed=1)]
CHAT = ask("Compare ", IMAGES[0], " with ", IMAGES[1], "?")
GREEDY = SamplingParams(temperature=0, max_tokens=10, logprobs=0, reasoning_max_tokens=-1, ignore_eos=True)


@pytest.fixture(scope="module")
def model():
    return random_ernie_vl()


@pytest.fixture(scope="module")
def folder(tmp_path_factory, model):
    folder = write_ernie_vl(tmp_path_factory.mktemp("vl"), model)
    write_vocabulary(folder, template=TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def llm(folder):
    return LLM(folder)


def test_the_prompt_and_the_reply_are_transformers_s(folder, model):
    """On kernels with fp32 inputs, and with the router choosing."""
    (result,) = LLM(folder, cpu_target="portable", max_num_batched_tokens=11).chat(CHAT, GREEDY)
    prompt, tokens = result.prompt_token_ids, result.outputs.token_ids
    assert [token for token in prompt if token >= IMAGE] == [
        START,
        *[IMAGE] * 36,
        END,
        START,
        *[IMAGE] * 6,
        END,
    ]
    exact, rounded = (
        torch.tensor(transformers_logits(each, prompt + tokens[:-1], IMAGES)[-10:]).log_softmax(1)
        for each in (model, random_ernie_vl(torch.bfloat16))
    )
    assert tokens == exact.argmax(1).tolist()
    ours = torch.tensor([scores.logprob for scores in result.outputs.logprobs])
    exact, rounded = exact[range(10), tokens], rounded[range(10), tokens]
    assert (ours - exact).abs().max() < (rounded - exact).abs().max()


def test_batches_chunks_and_caches_change_no_bit_and_confuse_no_images(llm, folder):
    """The two plain images have the same bytes and as many tokens, in different shapes."""
    wide, tall = (noise(1, 1).resize(size) for size in ((64, 32), (32, 64)))
    chats = [CHAT, ask(wide, "?"), user("No image."), ask(tall, "?")]
    alone = LLM(folder, enable_prefix_caching=False, max_num_seqs=1).chat(chats, GREEDY)
    small = LLM(folder, max_num_batched_tokens=7).chat(chats, GREEDY)
    first, again = (llm.chat(chats, GREEDY) for _ in range(2))
    for results in (small, first, again):
        assert [each.choices for each in results] == [each.choices for each in alone]
    assert alone[1].choices != alone[3].choices
    assert first[3].usage.cached_tokens == 0 and again[3].usage.cached_tokens >= 32


def test_the_budget_is_exact_and_a_schema_holds_online_handed_over_and_offline(llm, folder):
    closer = SentencePieceProcessor(str(folder / "tokenizer.model")).piece_to_id("</think>")
    fields = {
        "reasoning_max_tokens": 7,
        "max_tokens": 120,
        "temperature": 0,
        "logit_bias": {closer: -100, 2: -100},
    }
    (offline,) = llm.chat(CHAT, SamplingParams(guided_decoding=GuidedDecodingParams(json=SCHEMA), **fields))
    assert json.loads(offline.outputs.text)["n"] in (1, 2)
    with (
        node(folder, "prefill") as prefill,
        node(folder, "decode") as decode,
        router_for(prefill, decode) as router,
    ):
        assert f"think_end_id={closer}" in decode.log
        replies = [each.chat(CHAT, guided_json=SCHEMA, **fields) for each in (router, decode)]
        assert decode.metric("kv_pulled_blocks_total") >= 3 and decode.metric("kv_missed_blocks_total") == 0
        with pytest.raises(openai.BadRequestError, match="video is not implemented"):
            decode.chat(user([{"type": "video_url", "video_url": {"url": "data:video/mp4;base64,"}}]))
    for reply in replies:
        message = reply.choices[0].message
        assert thought(reply) == 7
        assert (message.reasoning_content, message.content) == (
            offline.outputs.reasoning_content,
            offline.outputs.text,
        )


def test_a_user_s_image_markers_stay_text(llm):
    (result,) = llm.chat(ask(f"{PICTURE}<|IMAGE_PLACEHOLDER|>", IMAGES[1]), GREEDY)
    assert [token for token in result.prompt_token_ids if token >= IMAGE] == [START, *[IMAGE] * 6, END]


@pytest.mark.parametrize(
    ("messages", "says"),
    [
        (ask(noise(402, 2)), "402 x 2 is too long and thin"),
        (ask(noise(8, 800)), "8 x 800 is too long and thin"),
        ([{"role": "system", "content": PICTURE}, *ask(IMAGES[1])], "2 times"),
    ],
    ids=["thin", "too many tokens", "stray marker"],
)
def test_bad_images_are_refused(llm, messages, says):
    with pytest.raises(RequestError, match=says):
        llm.chat(messages, GREEDY)


def test_a_tokenizer_that_disagrees_on_the_image_token_stops_the_start(folder, tmp_path):
    edit_json(copy_model(folder, tmp_path) / "config.json", im_patch_id=7)
    with pytest.raises(StartupError, match=f"the id 7, but the tokenizer gives it {IMAGE}"):
        LLM(tmp_path)


def test_mm_processor_kwargs_shrink_an_image_or_are_refused(folder):
    token = 8 * 8
    llm = LLM(folder, mm_processor_kwargs={"image_max_pixels": 8 * token, "video_max_frames": 30})
    (result,) = llm.chat(ask(IMAGES[0]), GREEDY)
    assert 4 <= result.prompt_token_ids.count(IMAGE) <= 8
    for options, says in (({"max_pixels": 10**9}, "must be from"), ({"size": 3}, "unknown field `size`")):
        with pytest.raises(StartupError, match=says):
            LLM(folder, mm_processor_kwargs=options)
