"""Which pages and host names reach the server."""

import pytest

from tests.support.server import Server, user

BODY = {"messages": user("Hi"), "max_tokens": 1}
CHAT = "/v1/chat/completions"


def call(server, **headers):
    return server.http.post(CHAT, json=BODY, headers=headers)


def preflight(server, origin):
    asks = {"access-control-request-method": "POST", "access-control-request-headers": "authorization, x-a"}
    return server.http.options(CHAT, headers={"origin": origin, **asks})


@pytest.mark.parametrize(
    "origin", ["http://localhost:5173", "https://app.localhost", "http://127.0.0.1:3000", "http://[::1]:80"]
)
def test_a_local_page_may_call_and_read(server, origin):
    refused = server.http.post(CHAT, json={}, headers={"origin": origin})
    for response, status in (
        (preflight(server, origin), 200),
        (call(server, origin=origin), 200),
        (refused, 400),
    ):
        assert (response.status_code, response.headers["access-control-allow-origin"]) == (status, origin)


@pytest.mark.parametrize(
    "origin",
    [
        "https://example.com",
        "null",
        "http://localhost.example.com",
        "http://127.0.0.1.example.com",
        "http://[",
    ],
)
def test_any_other_page_makes_it_generate_nothing(server, origin):
    before = server.metric("prompt_tokens_total")
    simple = server.http.post(CHAT, json=BODY, headers={"origin": origin, "content-type": "text/plain"})
    for response in (simple, preflight(server, origin)):
        assert response.status_code == 403 and "--allowed-origins" in response.json()["error"]["message"]
        assert "access-control-allow-origin" not in response.headers
    assert server.metric("prompt_tokens_total") == before


def test_a_public_name_that_leads_here_is_refused_but_for_health(server):
    assert "--allowed-hosts" in call(server, host="example.com:8000").json()["error"]["message"]
    assert server.http.get("/v1/models", headers={"host": "example.com"}).status_code == 403
    assert server.http.get("/health", headers={"host": "example.com"}).status_code == 200
    for host in ("localhost:1", "[::1]:1", "10.0.0.5", "host.docker.internal", "workstation"):
        assert call(server, host=host).status_code == 200


def test_flags_name_others(plain_model):
    flags = ["--allowed-origins", "https://App.example.com/", "--allowed-hosts", "llm.example.com"]
    with Server(plain_model, *flags) as server:
        assert call(server, origin="https://app.example.com", host="llm.example.com:443").status_code == 200
        assert call(server, origin="https://llm.example.com", host="llm.example.com").status_code == 200
        assert call(server, origin="http://app.example.com").status_code == 403
        assert call(server, host="other.example.com").status_code == 403


def test_with_a_key_a_proxy_needs_no_flag_and_a_preflight_no_key(plain_model):
    with Server(plain_model, "--api-key", "k") as server:
        proxied = call(server, authorization="Bearer k", host="llm.example.com", origin="https://example.com")
        assert proxied.status_code == 200 and "access-control-allow-origin" not in proxied.headers
        statuses = [
            preflight(server, origin).status_code for origin in ("http://localhost", "https://example.com")
        ]
        assert statuses == [200, 403]
        keyless = call(server, origin="http://localhost")
        assert (keyless.status_code, keyless.headers["access-control-allow-origin"]) == (
            401,
            "http://localhost",
        )
