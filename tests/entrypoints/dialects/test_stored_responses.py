import openai
import pytest

from fastdeploy_lite.entrypoints.dialects.responses.history import History, input_text
from fastdeploy_lite.entrypoints.dialects.responses.request import ResponsesRequest
from fastdeploy_lite.entrypoints.dialects.responses.store import ResponseStore, Stored
from fastdeploy_lite.errors import RequestError
from tests.support.dialects import CITY, EAGER, GREEDY, QUESTION, WEATHER
from tests.support.server import Server, user, wait_until

TOOLS = [{"type": "function", "parameters": CITY, **WEATHER}]


def create(client, input=QUESTION, *, bias=GREEDY, stream=False, **fields):
    fields = {"max_output_tokens": 12, "reasoning_max_tokens": 3} | bias | fields
    return client.responses.create(model="default", input=input, stream=stream, extra_body=fields)


def essence(reply):
    return reply.usage.input_tokens, reply.output_text


def test_a_chain_of_ids_and_a_list_of_references_stand_for_the_conversation(server):
    client, call = server.client, {"tools": TOOLS, "parallel_tool_calls": False, "max_output_tokens": 60}
    first = create(client, bias=EAGER, instructions="These do not carry over.", **call)
    result = [{"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "Sleet"}]
    *_, last = create(client, result, previous_response_id=first.id, tools=TOOLS, stream=True)
    second = last.response
    assert (second.previous_response_id, second.store) == (first.id, True)

    def conversation(shown):
        return [*user(QUESTION), *map(shown, first.output), *result, *map(shown, second.output), *user("So?")]

    expected = essence(create(client, conversation(lambda item: item), store=False))
    assert (
        essence(create(client, conversation(lambda item: {"type": "item_reference", "id": item.id})))
        == expected
    )
    assert essence(create(client, conversation(lambda item: {"id": item.id}))) == expected
    client.responses.delete(first.id)
    assert essence(create(client, "So?", previous_response_id=second.id)) == expected
    count = client.responses.input_tokens.count(input="So?", previous_response_id=second.id)
    assert count.input_tokens == expected[0]


def assert_hidden(client, reply, **salt):
    def refusal(ask, *given, **fields):
        with pytest.raises(openai.APIStatusError) as caught:
            ask(*given, **fields)
        return caught.value.status_code, caught.value.code

    for ask in (client.responses.retrieve, client.responses.delete):
        assert refusal(ask, reply.id, extra_query=salt) == (404, "response_not_found")
    assert refusal(create, client, previous_response_id=reply.id, **salt) == (
        400,
        "previous_response_not_found",
    )
    assert refusal(create, client, [{"id": reply.output[0].id}], **salt) == (400, "item_not_found")


def test_a_response_can_be_fetched_until_it_is_deleted(server):
    reply = create(server.client)
    assert server.client.responses.retrieve(reply.id) == reply
    with pytest.raises(openai.BadRequestError, match="without stream"):
        server.client.responses.retrieve(reply.id, stream=True)
    assert server.http.delete(f"/v1/responses/{reply.id}").json()["deleted"]
    assert_hidden(server.client, reply)


def test_store_false_keeps_nothing(server):
    reply = create(server.client, store=False)
    assert reply.store is False
    assert_hidden(server.client, reply)


def test_what_a_client_saw_before_it_stopped_reading_is_kept(server):
    with create(server.client, stream=True, max_output_tokens=2000) as stream:
        id = next(stream).response.id
        seen = next(event for event in stream if event.type == "response.output_text.delta")
    wait_until(lambda: server.http.get(f"/v1/responses/{id}").is_success)
    kept = server.client.responses.retrieve(id)
    assert kept.status == "cancelled" and kept.output_text.startswith(seen.delta)
    assert create(server.client, [*user(QUESTION), {"id": seen.item_id}, *user("Go on.")]).output_text


def test_a_response_belongs_to_its_key_and_salt_and_the_flags_bound_the_store(thinking_model):
    flags = "--api-key", "ann", "bob", "--responses-store-mib", 1, "--max-model-len", 256
    with Server(thinking_model, *flags) as server:
        ann, bob = (server.client.with_options(api_key=key) for key in ("ann", "bob"))
        reply = create(ann, cache_salt="pepper")
        assert_hidden(bob, reply, cache_salt="pepper")
        assert_hidden(ann, reply, cache_salt="other")
        assert_hidden(ann, reply)
        path = f"/v1/responses/{reply.id}?cache_salt=pepper"
        assert server.http.get(path, headers={"x-api-key": "ann"}).json()["id"] == reply.id
        assert create(ann, previous_response_id=reply.id, cache_salt="pepper").output_text
        assert server.http.get("/v1/responses", headers={"x-api-key": "ann"}).status_code == 405

        stored = [create(ann, metadata={"notes": "x" * size}).store for size in (2**20, 2**19, 2**19)]
        assert stored == [False, True, True]
        assert_hidden(ann, reply, cache_salt="pepper")


def test_the_store_drops_what_has_gone_unused_for_longest_or_for_too_long():
    now, entry = 0, Stored(b"response", b"input", {"id": b"item"})
    store = ResponseStore(2 * entry.size, 10, lambda: now)
    store.put("a", entry), store.put("b", entry), store.get("a"), store.put("c", entry)
    assert [store.get(key) for key in "abc"] == [entry, None, entry]
    now = 9
    store.get("a")
    now = 10
    assert [store.get(key) for key in "ac"] == [entry, None]


def test_a_server_that_keeps_nothing_says_so_from_the_first_event():
    assert not History(ResponseStore(0, 10), None, None).resolved(ResponsesRequest(input="Hi")).store


def test_references_cannot_add_up_to_more_than_a_body():
    history, item = History(ResponseStore(2**23, 10), None, None), {"id": f"msg_{'0' * 33}", "role": "user"}
    response = {"id": f"resp_{'0' * 32}", "output": [item | {"content": "x" * 2**20}]}
    history.keep(input_text(ResponsesRequest(input="Hi")), response)
    assert len(history.resolved(ResponsesRequest(input=[{"id": item["id"]}] * 15)).input) == 15
    with pytest.raises(RequestError, match="input is over 16 MiB"):
        history.resolved(ResponsesRequest(input=[{"id": item["id"]}] * 16))
