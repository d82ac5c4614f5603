"""Random texts that a grammar allows, written a byte at a time through the real matcher."""

import json
from functools import cache

import numpy as np

from fastdeploy_lite.model_executor.guided_decoding.backend import load_xgrammar
from fastdeploy_lite.model_executor.guided_decoding.grammars import to_format
from fastdeploy_lite.request import Constraint

END = 256
# Punctuation and escapes are where grammars go wrong, and closing brackets keep the texts short.
WEIGHTS = np.ones(END + 1)
WEIGHTS[128:END], WEIGHTS[END] = 0.1, 5
WEIGHTS[list(b'"')], WEIGHTS[list(b"\\}],019")] = 25, 4


@cache
def compiler():
    xgrammar = load_xgrammar()
    info = xgrammar.TokenizerInfo([*(bytes([byte]) for byte in range(END)), b""], stop_token_ids=[END])
    return xgrammar.GrammarCompiler(info, max_threads=1)


class Language:
    def __init__(self, kind, source):
        tag = {"type": "structural_tag", "format": to_format(Constraint.of(kind, source, "test"))}
        self._grammar = compiler().compile_structural_tag(json.dumps(tag))

    def __contains__(self, text):
        matcher = load_xgrammar().GrammarMatcher(self._grammar)
        return matcher.accept_string(text) and matcher.accept_token(END)

    def samples(self, count, longest=3000):
        rng, mask = np.random.default_rng(0), np.empty((1, 9), np.int32)
        for _ in range(count):
            matcher, text = load_xgrammar().GrammarMatcher(self._grammar), bytearray()
            while len(text) < longest:
                matcher.fill_next_token_bitmask(mask)
                weights = (
                    np.unpackbits(mask.view(np.uint8), bitorder="little")[: END + 1] * WEIGHTS
                ).cumsum()
                assert weights[-1] > 0, f"a dead end after {bytes(text)}"
                byte = int(weights.searchsorted(rng.random() * weights[-1], "right"))
                if byte == END:
                    yield text.decode()
                    break
                assert matcher.accept_token(byte)
                text.append(byte)
