"""Random texts that a grammar allows, written a byte at a time through the real readers."""

import numpy as np

from fastdeploy_lite.model_executor.guided_decoding.grammar import Grammar
from fastdeploy_lite.model_executor.guided_decoding.translation.grammars import to_tables
from fastdeploy_lite.request import Constraint

END = 256
# Punctuation and escapes are where grammars go wrong, and closing brackets keep the texts short.
WEIGHTS = np.ones(END + 1)
WEIGHTS[128:END], WEIGHTS[END], WEIGHTS[list(b" \t\r\n")] = 0.1, 5, 0.3
WEIGHTS[list(b'"')], WEIGHTS[list(b"\\}],019ab")] = 25, 4


class Language:
    def __init__(self, kind, source):
        self.grammar = Grammar(to_tables(Constraint.of(kind, source, "test")))

    def after(self, text, piece=1):
        position, data = self.grammar.start(), text.encode()
        for at in range(0, len(data), piece):
            if position and piece == 1 and (onward := position.after(data[at : at + 1])):
                assert position.next_bytes() >> data[at] & 1, f"no hint of byte {at} of {data}"
                position = onward
            else:
                position = position and position.after(data[at : at + piece])
        return position

    def as_json(self, text, piece=1):
        """With its arguments in tags turned into JSON."""
        position, data, turned = self.grammar.start(), text.encode(), b""
        for at in range(0, len(data), piece):
            position = position.after(data[at : at + piece])
            turned += data[at : at + piece] if position.as_json() is None else position.as_json()
        return turned.decode()

    def __contains__(self, text):
        """However it is cut into tokens."""
        (verdict,) = {bool((end := self.after(text, piece)) and end.can_end()) for piece in (1, 3, 7)}
        return verdict

    def samples(self, count, longest=3000):
        """Every other one is written in a hurry, as after an early end."""
        rng = np.random.default_rng(0)
        for index in range(count):
            position, text = self.grammar.start(), b""
            while position and len(text) < longest:
                hinted = position.next_bytes() | position.can_end() << END
                weights = WEIGHTS.copy()
                weights[list(position.certain()[:1])] = 100
                for byte in np.argsort(rng.exponential(size=END + 1) / weights).tolist():
                    onward = hinted >> byte & 1 and (byte == END or position.after(bytes([byte])))
                    if onward and (byte == END or not (index % 2 and onward.wanders())):
                        break
                else:
                    raise AssertionError(f"a dead end after {text}")
                if byte == END:
                    yield text.decode()
                    break
                position, text = onward, text + bytes([byte])
