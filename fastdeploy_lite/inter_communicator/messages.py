"""The typed messages between the HTTP process and the engine process."""

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from fastdeploy_lite.config import Config
from fastdeploy_lite.request import EngineLimits, EngineStats, Request, Tile, TokenOutput, Vocabulary


class Message(Struct, tag=True, array_like=True):
    pass


class Start(Message):
    config: Config
    folder: bytes
    vocabulary: Vocabulary
    host: str


class Add(Message):
    """The requests of one API call. They have the same grammars, and get one verdict."""

    requests: list[Request]
    tiles: list[Tile] = []  # only a chat has images, and all its choices have the same, so they travel once

    @classmethod
    def of(cls, requests: list[Request]) -> "Add":
        return cls([replace(request, tiles=[]) for request in requests], requests[0].tiles)

    def whole_requests(self) -> list[Request]:
        return [replace(request, tiles=self.tiles) for request in self.requests]


class Abort(Message):
    request_ids: list[int]


class AnswerNow(Message):
    request_ids: list[int]


class Ready(Message):
    limits: EngineLimits


class Failed(Message):
    reason: str


class Verdict(Message):
    first_request_id: int
    refusal: str | None = None
    param: str | None = None
    status: int = 200


class Stepped(Message):
    """One for each step that has news, and one a second regardless."""

    outputs: list[TokenOutput]
    stats: EngineStats


ToEngine = Start | Add | Abort | AnswerNow
FromEngine = Ready | Failed | Verdict | Stepped

encode = msgspec.msgpack.Encoder().encode
to_engine: msgspec.msgpack.Decoder[ToEngine] = msgspec.msgpack.Decoder(ToEngine)
from_engine: msgspec.msgpack.Decoder[FromEngine] = msgspec.msgpack.Decoder(FromEngine)
