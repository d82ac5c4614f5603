"""One caller's stored responses: what its requests refer to, and what they leave behind."""

from collections.abc import Iterator
from hashlib import sha256

from pydantic import TypeAdapter
from pydantic_core import to_json

from fastdeploy_lite.entrypoints.dialects.responses.format import response_id_of
from fastdeploy_lite.entrypoints.dialects.responses.items import Item, ItemReference
from fastdeploy_lite.entrypoints.dialects.responses.request import ResponsesRequest
from fastdeploy_lite.entrypoints.dialects.responses.store import ResponseStore, Stored
from fastdeploy_lite.entrypoints.serving.encoding import Json
from fastdeploy_lite.entrypoints.serving.guard import MAX_BODY_BYTES
from fastdeploy_lite.errors import RequestError
from fastdeploy_lite.json_text import parse_json

_ITEMS = TypeAdapter(list[Item])


class NotStoredError(RequestError):
    """It reads the same whether or not another caller has the id."""

    def __init__(self, id: str, param: str, code: str, status: int = 400) -> None:
        message = (
            f"{id[:200]!r} was not found. It has expired, was not stored, or belongs to another node, "
            "API key or cache_salt. With store: false, send the whole conversation in input."
        )
        super().__init__(message, param, status=status, code=code)


class History:
    def __init__(self, store: ResponseStore, api_key: bytes | None, cache_salt: str | None) -> None:
        self._store = store
        self._owner = api_key, sha256((cache_salt or "").encode()).digest()

    def fetch(self, id: str) -> bytes:
        if stored := self._get(id):
            return stored.response
        raise NotStoredError(id, "id", "response_not_found", 404)

    def delete(self, id: str) -> None:
        if not self._store.delete((self._owner, id)):
            raise NotStoredError(id, "id", "response_not_found", 404)

    def resolved(self, asked: ResponsesRequest) -> ResponsesRequest:
        """With the whole conversation in `input`, and with `store` off if the server keeps nothing."""
        asked = asked.model_copy(update={"store": asked.store and self._store.most_bytes > 0})
        if not (asked.previous_response_id or any(isinstance(item, ItemReference) for item in asked.input)):
            return asked
        texts, size = [], 0
        for text in self._conversation(asked):
            texts.append(text)
            # As they come, because a short list of references can stand for gigabytes.
            if (size := size + len(text)) > MAX_BODY_BYTES:
                limit = f"{MAX_BODY_BYTES >> 20} MiB"
                raise RequestError(f"With what it refers to, input is over {limit}. Send less.", "input")
        items = parse_json(b"[%b]" % b",".join(texts), "With what it refers to, input")
        return asked.model_copy(update={"input": _ITEMS.validate_python(items)})

    def keep(self, input_text: bytes, response: Json) -> bool:
        output = {item["id"]: to_json(item) for item in response["output"]}
        return self._store.put((self._owner, response["id"]), Stored(to_json(response), input_text, output))

    def _get(self, id: str) -> Stored | None:
        return self._store.get((self._owner, id))

    def _conversation(self, asked: ResponsesRequest) -> Iterator[bytes]:
        if id := asked.previous_response_id:
            if not (previous := self._get(id)):
                raise NotStoredError(id, "previous_response_id", "previous_response_not_found")
            yield from (previous.input, *previous.output.values())
        for item in asked.input:
            if not isinstance(item, ItemReference):
                yield to_json(item)
            elif (source := self._get(response_id_of(item.id))) and item.id in source.output:
                yield source.output[item.id]
            else:
                raise NotStoredError(item.id, "input", "item_not_found")


def input_text(asked: ResponsesRequest) -> bytes:
    """As `keep` takes it."""
    return b",".join(map(to_json, asked.input))
