"""Text to token ids, and each token's bytes."""

import re
import secrets
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, normalizers, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from fastdeploy_lite.errors import RequestError, StartupError, startup_step
from fastdeploy_lite.input.sentencepiece import from_sentencepiece

VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
# Control tokens that tokenizers often do not mark as special.
REPLY_MARKER = re.compile(r"</?(think|tool_call|tool_response|tool_output|response|image)>")
MARKER = re.compile(rf"{REPLY_MARKER.pattern}|<\W?[|\uff5c].*>")
SWITCH = re.compile(r"/(?=think|no_?think|system_override)")
BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
BYTES_PER_TOKEN = 8  # generous for real text
MOST_UNCOUNTED_BYTES = 2**20
PIECE_CHARACTERS = 2**15


class Tokenizer:
    def __init__(self, folder: Path, vocab_size: int) -> None:
        with startup_step(f"Cannot load the tokenizer in {folder}"):
            found = next((name for name in VOCABULARY_FILES if (folder / name).exists()), None)
            if found is None:  # transformers would make up an empty vocabulary
                raise ValueError(f"it has none of {', '.join(VOCABULARY_FILES)}")
            if found == "tokenizer.model":
                self.pretrained = from_sentencepiece(folder)
            else:
                # A model's own class rebuilds parts of tokenizer.json, wrongly if the folder misnames it.
                reader = PreTrainedTokenizerFast if found == "tokenizer.json" else AutoTokenizer
                self.pretrained = reader.from_pretrained(folder, trust_remote_code=False)
            self._backend: tokenizers.Tokenizer = self.pretrained.backend_tokenizer
            if self.pretrained.vocab_size <= 1:  # as Qwen3.5's class makes of a vocab.json
                raise ValueError(
                    f"transformers read no vocabulary from {found}. Add the model's tokenizer.json"
                )
        self._backend.no_truncation()
        self._backend.no_padding()
        self._byte_level = "ByteLevel" in repr(self._backend.decoder)
        self._added: dict[int, AddedToken] = self._backend.get_added_tokens_decoder()
        self.special_ids = frozenset(index for index, token in self._added.items() if token.special)
        self._control = {
            token.content
            for token in self._added.values()
            if token.special or MARKER.fullmatch(token.content)
        }
        # One for each first character: a pattern that starts with a literal is searched for much faster.
        self._control_starts = {
            first: re.compile(f"{re.escape(first)}(?={'|'.join(re.escape(text[1:]) for text in texts)})")
            for first, texts in groupby(sorted(self._control), itemgetter(0))
        }
        # Letters and digits survive a template's tojson and string filters; no client can guess these.
        self._wedge = secrets.token_hex(16)
        self.token_bytes = self._read_token_bytes(vocab_size)
        self.shown_bytes = [b"" if i in self.special_ids else text for i, text in enumerate(self.token_bytes)]

    def token_id(self, text: str) -> int | None:
        index: int | None = self._backend.token_to_id(text)
        return index

    def first_control_id(self, text: str) -> int | None:
        """Of those that frame turns, not of the markers within one."""
        added = (token for token in self.encode(text) if token in self._added)
        contents = ((token, self._added[token].content) for token in added)
        return next(
            (token for token, each in contents if each in self._control and not REPLY_MARKER.fullmatch(each)),
            None,
        )

    def line_breaks(self, text: str) -> tuple[int, ...]:
        """The line breaks of this whitespace, as they are tokenized between two words."""
        return tuple(
            token for token in self.encode(f"A{text}A") if set(self.token_bytes[token]) == {ord("\n")}
        )

    def protect_switches(self, text: str) -> str:
        """For text that joins a system message, where a template may obey and delete words like /no_think."""
        return SWITCH.sub(f"/{self._wedge}", text)

    def protect(self, value: Any) -> Any:
        """Drives a wedge into each control token in the strings of `value`, so `encode` reads it as text."""
        if isinstance(value, str):
            for first, pattern in self._control_starts.items():
                value = pattern.sub(first.replace("\\", r"\\") + self._wedge, value)
            return value
        if isinstance(value, dict):
            return {self.protect(name): self.protect(item) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.protect(item) for item in value]
        return value

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        backend = self._unwedging_backend if self._wedge in text else self._backend
        # The batch form lets other threads run.
        ids: list[int] = backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return ids

    def is_plainly_over(self, text: str, limit: int) -> bool:
        """Tokenizing takes hundreds of bytes a token, so a suspect text is first counted piece by piece."""
        if len(text.encode()) <= min(BYTES_PER_TOKEN * limit, MOST_UNCOUNTED_BYTES):
            return False
        pieces = (text[start : start + PIECE_CHARACTERS] for start in range(0, len(text), PIECE_CHARACTERS))
        # Each cut may split a word or a wedge into more tokens.
        totals = accumulate(len(self.encode(piece)) - len(self._wedge) for piece in pieces)
        return any(total > 1.25 * limit for total in totals)

    def decode(self, ids: Sequence[int]) -> str:
        text: str = self._backend.decode(ids, skip_special_tokens=False)
        return text

    def check_ids(self, ids: Sequence[int], param: str) -> None:
        if ids and not 0 <= min(ids) <= max(ids) < len(self.token_bytes):
            raise RequestError(f"{param} has a token id outside 0 to {len(self.token_bytes) - 1}.", param)

    @cached_property
    def _unwedging_backend(self) -> tokenizers.Tokenizer:
        """Finds control tokens first and then drops the wedges, so the text around them splits as usual."""
        source = self._backend
        backend = tokenizers.Tokenizer(source.model)
        backend.normalizer = normalizers.Sequence(
            [normalizers.Replace(self._wedge, ""), *filter(None, [source.normalizer])]
        )
        # A SentencePiece model has its control tokens among its pieces, and would put them together again.
        spellable = [
            text for text in self._control if [piece.value for piece in source.model.tokenize(text)] == [text]
        ]
        cuts = (
            [pre_tokenizers.Split(Regex(f"(?={'|'.join(map(re.escape, spellable))})."), "isolated")]
            if spellable and not self._byte_level
            else []
        )
        backend.pre_tokenizer = pre_tokenizers.Sequence([*filter(None, [source.pre_tokenizer]), *cuts])
        for _, token in sorted(self._added.items()):
            flags = {name: getattr(token, name) for name in ("single_word", "lstrip", "rstrip", "special")}
            normalized = token.normalized and token.content not in self._control
            backend.add_tokens([AddedToken(token.content, normalized=normalized, **flags)])
        return backend

    def _read_token_bytes(self, vocab_size: int) -> list[bytes]:
        """As many as there are logits, which may be more than there are tokens."""
        if (tokens := self._backend.get_vocab_size()) > vocab_size:
            raise StartupError(f"The tokenizer has {tokens:,} tokens, but the model has only {vocab_size:,}.")
        to_latin1 = {ord(character): byte for byte, character in bytes_to_unicode().items()}

        def read(index: int) -> bytes:
            piece: str = self._backend.id_to_token(index) or ""
            if index in self._added:
                return piece.encode()
            if self._byte_level:
                return piece.translate(to_latin1).encode("latin-1", "ignore")
            byte = BYTE_TOKEN.fullmatch(piece)
            return bytes.fromhex(byte[1]) if byte else piece.replace("\u2581", " ").encode()

        return [read(index) for index in range(vocab_size)]
