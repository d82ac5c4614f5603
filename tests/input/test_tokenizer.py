import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st

from fastdeploy_lite.input.tokenizer import Tokenizer
from tests.support.models import copy_model, edit_json

FRAGMENTS = [
    "<",
    "|",
    ">",
    "im_end",
    "<|im_end|>",
    "</think>",
    "<think>",
    "<tool_call>",
    " ",
    "\n",
    "é",
    "🦩",
    "the",
]


@pytest.fixture(scope="module")
def tokenizer(thinking_model):
    return Tokenizer(thinking_model, 49152)


@given(st.lists(st.sampled_from(FRAGMENTS)).map("".join))
def test_protected_text_is_tokenized_as_if_there_were_no_control_tokens(tokenizer, text):
    backend = tokenizer.pretrained.backend_tokenizer
    pieces = backend.pre_tokenizer.pre_tokenize_str(f"user\n{text}")
    plain = [token.id for piece, _ in pieces for token in backend.model.tokenize(piece)]
    assert tokenizer.encode(f"<|im_start|>user\n{tokenizer.protect(text)}<|im_end|>") == [1, *plain, 2]
    assert b"".join(tokenizer.token_bytes[token] for token in plain).decode() == f"user\n{text}"


def test_a_long_prompt_of_long_tokens_is_not_refused(tokenizer):
    text = " responsibilities" * 9000  # several pieces
    assert len(tokenizer.encode(text)) == 9000
    assert not tokenizer.is_plainly_over(text, 9000) and tokenizer.is_plainly_over(text, 6000)


@pytest.mark.parametrize("named", ["LlamaTokenizer", "LlamaTokenizerFast", "BertTokenizer"])
def test_tokenizer_json_is_used_as_it_is_whatever_class_the_folder_names(
    tokenizer, thinking_model, tmp_path, named
):
    """DeepSeek-R1-Distill-Llama names a SentencePiece class for a byte-level vocabulary."""
    edit_json(copy_model(thinking_model, tmp_path) / "tokenizer_config.json", tokenizer_class=named)
    misnamed, text = Tokenizer(tmp_path, 49152), "Why is the sky blue?\n"
    assert misnamed.encode(text) == tokenizer.encode(text) and misnamed.decode(misnamed.encode(text)) == text


def test_sentencepiece_style_tokens_and_a_padded_vocabulary(tmp_path):
    vocabulary = {"<unk>": 0, "\u2581a": 1, "<0xC3>": 2, "<0xA9>": 3}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    backend.decoder = tokenizers.decoders.ByteFallback()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>").save_pretrained(
        tmp_path
    )
    assert Tokenizer(tmp_path, 5).shown_bytes == [b"", b" a", b"\xc3", b"\xa9", b""]
