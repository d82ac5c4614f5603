"""Stands between a real client and the server, to steer the small model and to record what passes."""

import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from tests.support.models import CALL, CLOSE

ANSWER = "Sleet is falling."
HOP_HEADERS = {"host", "content-length", "connection", "transfer-encoding", "accept-encoding"}


class Exchange(NamedTuple):
    path: str
    body: dict
    status: int


def _find_tool(tools, name):
    for tool in tools:
        if (found := tool.get("function", tool)).get("name") == name and "tools" not in tool:
            return found
        if found := _find_tool(tool.get("tools", ()), name):
            return found
    return None


class Relay(ThreadingHTTPServer):
    """Every reply thinks a little and gives ANSWER, except where a call has been planned.

    It is also the client's proxy for other hosts, and refuses them all.
    """

    def __init__(self, server):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream = server
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.exchanges = []
        self.other_hosts = []
        self._planned = None

    def __enter__(self):
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def plan_call(self, name, arguments):
        """For the next request that offers the tool. A custom tool's arguments are a regex of its text."""
        self._planned = name, arguments

    def steered(self, path, body):
        body = json.loads(json.dumps(body)) | {"temperature": 0}
        if not (body.get("thinking") or {}).get("budget_tokens"):
            body["reasoning_max_tokens"] = 3
        tool = self._planned and _find_tool(body.get("tools") or (), self._planned[0])
        if not tool:
            return body | {"logit_bias": {CALL: -100}, "guided_choice": [ANSWER], "schema_in_prompt": False}
        # The client really runs the call, so the model is left no choice of arguments.
        (name, arguments), self._planned = self._planned, None
        if isinstance(arguments, str):
            tool["format"] = {"type": "grammar", "syntax": "regex", "definition": arguments}
        else:
            properties = {key: {"const": value} for key, value in arguments.items()}
            schema = {"type": "object", "properties": properties, "required": list(arguments)}
            tool["input_schema" if "input_schema" in tool else "parameters"] = schema
        choices = {
            "/v1/messages": {"type": "tool", "name": name},
            "/v1/responses": {"type": tool.get("type"), "name": name},
            "/v1/chat/completions": {"type": "function", "function": {"name": name}},
        }
        return body | {"logit_bias": {CLOSE: -100}, "tool_choice": choices[path]}


class _Handler(BaseHTTPRequestHandler):
    def do_CONNECT(self):
        self.server.other_hosts.append(self.path)
        self.send_error(403)

    def do_POST(self):
        if not self.path.startswith("/"):
            return self.do_CONNECT()
        relay, path = self.server, self.path.partition("?")[0]
        body = json.loads(self.rfile.read(int(self.headers.get("content-length", 0))) or "{}")
        headers = {name: value for name, value in self.headers.items() if name.lower() not in HOP_HEADERS}
        sent = relay.steered(path, body) if body else None
        with relay.upstream.http.stream(self.command, self.path, json=sent, headers=headers) as reply:
            relay.exchanges.append(Exchange(path, body, reply.status_code))
            self.send_response(reply.status_code)
            self.send_header("content-type", reply.headers["content-type"])
            self.end_headers()
            with suppress(ConnectionError):
                for chunk in reply.iter_bytes():
                    self.wfile.write(chunk)
        return None

    do_GET = do_DELETE = do_POST

    def log_message(self, *_):
        pass
