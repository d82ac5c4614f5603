import openai
import pytest

from tests.support import dialects
from tests.support.cluster import assert_no_block_is_held
from tests.support.server import user

FIELDS = dialects.GREEDY | {"reasoning_max_tokens": 4}


def ask_anthropic(server, text, stream):
    ask = {"model": "default", "messages": user(text)}
    with dialects.anthropic_client(server) as client:
        count = client.messages.count_tokens(**ask).input_tokens
        if stream:
            with client.messages.stream(**ask, max_tokens=12, extra_body=FIELDS) as events:
                reply = events.get_final_message()
        else:
            reply = client.messages.create(**ask, max_tokens=12, extra_body=FIELDS)
    return count, reply.content[0].thinking, reply.content[1].text


def ask_responses(server, text, stream):
    reply = server.client.responses.create(
        model="default", input=text, max_output_tokens=12, stream=stream, extra_body=FIELDS
    )
    reply = list(reply)[-1].response if stream else reply
    return reply.usage.output_tokens, reply.output[0].content[0].text, reply.output_text


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("ask", [ask_anthropic, ask_responses])
def test_a_reply_is_handed_over_in_any_dialect(server, prefill, decode, router, ask, stream):
    text = f"{ask.__name__} {stream}. " + "The keeper counted the ships that passed the light. " * 8
    pulled = decode.metric("kv_pulled_blocks_total")
    assert ask(router, text, stream) == ask(server, text, stream)
    assert decode.metric("kv_pulled_blocks_total") > pulled
    assert_no_block_is_held(prefill, decode)


def test_a_stored_response_is_continued_on_the_decode_node(server, prefill, decode, router):
    def conversation(client, keeper):
        ask = {"model": "default", "max_output_tokens": 12, "extra_body": FIELDS}
        first = client.responses.create(input=dialects.QUESTION, **ask)
        second = client.responses.create(input="Why?", previous_response_id=first.id, **ask)
        assert keeper.responses.retrieve(second.id).output == second.output
        assert second.usage.input_tokens_details.cached_tokens is not None
        with pytest.raises(openai.BadRequestError, match="was not found"):
            client.responses.create(input="Why?", previous_response_id="resp_1", **ask)
        return second.usage.input_tokens, second.output_text

    assert conversation(router.client, decode.client) == conversation(server.client, server.client)
    assert_no_block_is_held(prefill, decode)
