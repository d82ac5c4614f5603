"""A place in a constrained text. Positions never change, so trying a token or a draft needs no undoing."""

from collections.abc import Iterable

from msgspec import Struct

from fastdeploy_lite.model_executor.guided_decoding.tables import NO_LIMIT

ByteSet = int  # a bit for each byte
ALL_BYTES = 2**256 - 1


def byte_set(members: Iterable[int]) -> ByteSet:
    return sum(1 << byte for byte in set(members))


class Position(Struct, eq=False):
    def after(self, data: bytes) -> "Position | None":
        """None if no valid text goes on like that. `data` is not empty."""
        raise NotImplementedError

    def next_bytes(self) -> ByteSet:
        """Every byte that may come next, and perhaps some that may not."""
        raise NotImplementedError

    def can_end(self) -> bool:
        return False

    def is_enclosed(self) -> bool:
        """If so, the text can end neither here nor at any earlier byte."""
        return False

    def preferred(self, refused: int) -> ByteSet:
        """The bytes to offer in place of a refused one: not those that would send a model astray."""
        return ALL_BYTES

    def wanders(self) -> bool:
        """Whether it is in a key that the schema does not name, while a required one is still to come."""
        return False

    def room(self) -> int:
        """The most characters before a quote or an escape."""
        return NO_LIMIT

    def certain(self) -> bytes:
        """What must come next, in its usual spelling."""
        return b""

    def as_json(self) -> bytes | None:
        """The data that led here, with any arguments in tags turned into JSON. None: it had none."""
        return None


def joined_as_json(steps: Iterable[tuple[bytes, bytes | None]]) -> bytes | None:
    """Takes pieces of data, each with what `as_json` gave after it."""
    texts = [(text is not None, piece if text is None else text) for piece, text in steps]
    return b"".join(text for _, text in texts) if any(is_changed for is_changed, _ in texts) else None
