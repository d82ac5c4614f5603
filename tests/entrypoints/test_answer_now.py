import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.answer_now import ENDLESS_THOUGHT, answer_now
from tests.support.models import NEVER_CLOSE
from tests.support.server import joined, user, wait_until


def test_it_ends_every_choice_of_one_stream_and_the_grammar_holds(server):
    before = server.metric("reasoning_ends_total", reason="client")
    fields = {
        "n": 2,
        "guided_choice": ["yes", "no"],
        "reasoning_wrap_up": " So.",
        "reasoning_min_tokens": 1900,
    }
    with server.chat(stream=True, **ENDLESS_THOUGHT) as bystander:
        bystander_id = next(bystander).id
        stream = server.chat(stream=True, **ENDLESS_THOUGHT | fields)
        first = next(stream)
        assert answer_now(server, first.id).json() == {"id": first.id, "running": True}
        chunks = [first, *stream]
        assert server.metric("reasoning_ends_total", reason="client") == before + 2
        assert answer_now(server, bystander_id).status_code == 200
    for index in range(2):
        assert joined(chunks, "reasoning_content", index).endswith(" So.")
        assert joined(chunks, "content", index) in ("yes", "no")
    ends = [getattr(chunk.choices[0], "reasoning_end_reason", None) for chunk in chunks]
    assert list(filter(None, ends)) == ["client"] * 2
    assert answer_now(server, first.id).status_code == 404


def test_a_whole_reply_is_found_by_the_caller_s_id(server):
    given = "team/job 7"
    with ThreadPoolExecutor() as threads:
        reply = threads.submit(
            server.http.post,
            "/v1/completions",
            json={"prompt": "Why?\n<think>\n", **ENDLESS_THOUGHT},
            headers={"X-Request-Id": given},
        )
        wait_until(lambda: answer_now(server, given).status_code == 200)
    body = reply.result().json()
    assert body["choices"][0]["reasoning_end_reason"] == "client" and body["choices"][0]["text"].strip()
    wait_until(lambda: f"{body['id']} ('{given}')" in server.log)


@pytest.mark.parametrize(
    ("path", "body"), [("/v1/messages", {"messages": user("Hi")}), ("/v1/responses", {"input": "Hi"})]
)
def test_it_finds_a_reply_in_another_dialect_by_its_id(server, path, body):
    before = server.metric("reasoning_ends_total", reason="client")
    with server.http.stream("POST", path, json={**body, **ENDLESS_THOUGHT, "stream": True}) as stream:
        lines = stream.iter_lines()
        reply_id = next(found[1] for line in lines if (found := re.search('"id":"(.*?)"', line)))
        assert answer_now(server, reply_id).status_code == 200
        assert list(lines)
    assert server.metric("reasoning_ends_total", reason="client") == before + 1


def test_it_leaves_an_answer_that_has_begun_alone(server):
    fields = {"reasoning_max_tokens": 1, "max_tokens": 120, "logit_bias": NEVER_CLOSE}
    stream = server.chat("Hi", stream=True, **fields)
    chunks = [next(stream) for _ in range(3)]
    answer_now(server, chunks[0].id)
    assert joined([*chunks, *stream], "content") == server.chat("Hi", **fields).choices[0].message.content


def test_an_unknown_id_is_a_404_that_names_it(server):
    response = answer_now(server, "chatcmpl-nobody")
    assert response.status_code == 404 and "'chatcmpl-nobody'" in response.json()["error"]["message"]
