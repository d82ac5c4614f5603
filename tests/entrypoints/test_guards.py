"""Keys, limits, and clients that are slow or odd."""

import asyncio
import json
import re
import subprocess

import httpx
import openai
import psutil
import pytest
from starlette.responses import Response

from fastdeploy_lite.entrypoints.serving.flags import ServerOptions
from fastdeploy_lite.entrypoints.serving.guard import Guard
from fastdeploy_lite.json_text import MAX_OBJECTS, MAX_VALUES
from tests.support.server import ENDLESS, ROOT, Server, user, wait_until

HI = {"messages": user("Hi")}


def test_it_listens_on_loopback_alone_and_the_front_has_neither_paddle_nor_torch(server):
    front = psutil.Process(server.process.pid)
    links = front.net_connections() + server.engine.net_connections()
    assert {link.laddr.ip for link in links if link.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    assert not [each.path for each in front.memory_maps() if re.search("libpaddle|libtorch", each.path)]


def test_keys_ports_load_and_default_stops(plain_model, tmp_path):
    template = tmp_path / "saved on Windows.jinja"
    template.write_bytes(b"\xef\xbb\xbf{% for m in messages %}\r\n{{ m.content }}{% endfor %}\r\n")
    flags = [
        "--max-concurrency",
        1,
        "--metrics-port",
        0,
        "--default-stop",
        "7",
        "9",
        "--chat-template",
        template,
    ]
    with Server(plain_model, *flags, env={"FD_API_KEY": "sesame\r\n"}) as server:
        routes = server.http.get("/openapi.json", headers={"x-api-key": "sesame"}).json()["paths"].keys()
        for path in routes - {"/health", "/ping"} | {
            "/openapi.json",
            "/nowhere",
            "/health/",
            "/ping/%2e%2e/metrics",
        }:
            assert server.http.get(path).status_code == 401
            assert (
                server.http.post(path, headers={"Authorization": "Bearer s\xe9same".encode()}).status_code
                == 401
            )
        assert server.http.get("/health").status_code == server.http.get("/ping").status_code == 200
        server.client.api_key = "sesame"
        assert "sesame" not in server.log

        stops = [{}, {"stop": "8"}, {"stop": None}, {"stop": []}]
        texts = [server.chat("1, 2, 3, 4, 5,", **stop).choices[0].message.content for stop in stops]
        assert texts == [" 6, ", " 6, 7, ", " 6, ", " 6, "]

        ports = {link.laddr.port for link in psutil.Process(server.process.pid).net_connections()}
        (port,) = ports - {httpx.URL(server.url).port}
        with httpx.Client(
            base_url=f"http://127.0.0.1:{port}", headers={"Authorization": "Bearer sesame"}
        ) as side:
            assert "fastdeploy:num_requests_waiting" in side.get("/metrics").text
            assert side.get("/v1/models").status_code == 404

        with server.chat(stream=True, stop="never", **ENDLESS), pytest.raises(openai.RateLimitError) as full:
            server.chat()
        assert full.value.response.headers["retry-after"] == "1"


def test_a_client_that_stops_sending_or_reading_loses_its_place(plain_model):
    with Server(plain_model, "--client-timeout", 1, "--max-concurrency", 1) as server:
        with server.send(HI, missing=1) as link:
            assert link.recv(12) == b"HTTP/1.1 408"
        with server.send(HI | ENDLESS | {"stream": True, "n": 8, "logprobs": True, "top_logprobs": 20}):
            wait_until(lambda: "unfinished after" in server.log)
            wait_until(
                lambda: server.metric("num_requests_running") == server.metric("gpu_cache_usage_perc") == 0
            )
        assert server.metric("request_success_total") == 0

        # The limit is on the client. A reply may take longer, as this one does while its engine is paused.
        with server.send(HI | {"max_tokens": 200, "ignore_eos": True}) as patient:
            with server.paused(), server.send({}, missing=1) as idle:
                assert idle.makefile("rb").read().startswith(b"HTTP/1.1 429")  # until the server hangs up
            assert patient.recv(12) == b"HTTP/1.1 200"

        head = b"GET /health HTTP/1.1\r\nHost: a\r\n"
        with server.connect() as silent, server.connect() as halfway, server.connect() as second:
            halfway.sendall(head)
            second.sendall(head + b"\r\n")
            assert second.recv(12) == b"HTTP/1.1 200"
            second.sendall(head)
            assert silent.recv(1) == halfway.recv(1) == b""
            assert b"HTTP/1.1" not in second.makefile("rb").read()  # until the server hangs up


def test_an_offer_of_http_2_and_a_byte_order_mark_change_nothing(server):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAMAAABk"}
    body = json.dumps(HI, indent=2).replace("\n", "\r\n").encode("utf-8-sig")
    odd = server.http.post("/tokenize", content=body, headers=offer)
    assert odd.json() == server.http.post("/tokenize", json=HI).json() and odd.status_code == 200


def test_endless_headers_are_cut_off(server):
    with server.connect() as link:
        link.sendall(b"GET /health HTTP/1.1\r\nHost: a\r\nLong: " + b"a" * 2**16)
        assert link.recv(12) == b"HTTP/1.1 400"


def _call(arguments):
    return {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}


@pytest.mark.parametrize(
    ("fields", "says"),
    [
        ({"messages": user("a") * MAX_OBJECTS}, "The body has over 32,768 JSON objects"),
        ({"unknown": [0] * MAX_VALUES}, "The body has over 1,048,576 JSON values"),
        ({"guided_json": json.dumps({"anyOf": [{}] * MAX_OBJECTS})}, "guided_json: the text has over 32,768"),
        ({"messages": [_call(json.dumps([{}] * (MAX_OBJECTS // 2 + 1)))] * 2}, "tool calls has over 32,768"),
        ({"prompt": "1" * 2**21}, "over 1,048,576 tokens"),
    ],
)
def test_too_much_is_refused_by_name(server, fields, says):
    response = server.http.post("/tokenize", json=HI | fields)
    assert response.status_code == 400 and says in response.json()["error"]["message"]


def test_oversize_input_is_refused_under_a_memory_cap_and_a_crowd_is_answered(plain_model):
    command = [ROOT / ".venv/serve/bin/python", ROOT / "scripts/stress.py", "--model", plain_model]
    flags = ["--checks", "refusals", "connections", "--max-concurrency", "64"]
    report = subprocess.run([*command, *flags], capture_output=True, text=True)
    assert report.returncode == 0, report.stdout + report.stderr[-2000:]
    assert re.search(r"2,000 connections: \{200: \d+, 429: \d+\}", report.stdout)


def test_a_place_is_free_as_soon_as_its_reply_is_written():
    scope = {"type": "http", "method": "POST", "path": "/tokenize", "headers": [], "server": ("", 1)}
    statuses = []

    async def send(message):
        statuses.append(message.get("status"))

    async def app(scope, receive, send):
        await Response()(scope, receive, send)
        if len(statuses) == 2:
            await guard(dict(scope), receive, send)

    guard = Guard(app, ServerOptions(max_concurrency=1), None)
    asyncio.run(guard(scope, None, send))
    assert statuses == [200, None, 200, None]
