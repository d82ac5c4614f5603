import json
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.models import NEVER_CLOSE
from tests.support.server import ENDLESS, SERVE, Client, Server, user, wait_until

CHAT = "/v1/chat/completions"
BRIEF = {"messages": user("Hi"), "max_tokens": 2}


@pytest.fixture(scope="module")
def collector():
    spans = []

    class Collect(BaseHTTPRequestHandler):
        def do_POST(self):
            sent = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["content-length"])))
            spans.extend(s for r in sent.resource_spans for scope in r.scope_spans for s in scope.spans)
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Collect) as http:
        threading.Thread(target=http.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{http.server_port}/v1/traces", spans
        http.shutdown()


@pytest.fixture(scope="module")
def watched(thinking_model, collector):
    flags = ["--max-num-seqs", 1, "--max-concurrency", 2, "--num-gpu-blocks-override", 160]
    env = {"OTEL_BSP_SCHEDULE_DELAY": "50"}
    with Server(thinking_model, *flags, "--otlp-traces-endpoint", collector[0], env=env) as server:
        yield server


def test_the_stages_add_up_and_the_second_choice_queues_for_the_first(watched):
    names = ["queue", "prefill", "decode", "inference"]

    def sums():
        stages = [watched.metric(f"request_{name}_time_seconds_sum") for name in names]
        return [*stages, watched.metric("e2e_request_latency_seconds_sum")]

    before, cut = sums(), watched.metric("request_finishes_total", reason="length")
    watched.chat(n=2, max_tokens=40, ignore_eos=True)
    queue, prefill, decode, inference, whole = (now - then for now, then in zip(sums(), before, strict=True))
    assert queue + prefill + decode == pytest.approx(whole) and prefill + decode == pytest.approx(inference)
    assert min(queue, prefill, decode) > 0
    assert watched.metric("request_finishes_total", reason="length") == cut + 2
    assert 0 < watched.metric("hit_token_rate") < watched.metric("hit_req_rate") < 1
    wait_until(lambda: watched.metric("available_gpu_block_num") == 160)
    assert watched.metric("free_gpu_block_num") < watched.metric("max_gpu_block_num") == 160
    assert watched.metric("available_batch_size") == watched.metric("max_batch_size") == 1


def test_refusals_and_departures_are_counted_and_logged_without_their_text(watched):
    bad = watched.http.post(CHAT, json=BRIEF | {"temperature": "xyzzy"}, headers={"x-request-id": "job-7"})
    assert (bad.status_code, bad.headers["x-request-id"]) == (400, "job-7")
    calls = watched.metric("requests_number_total")
    with watched.paused():
        links = [watched.send(BRIEF | ENDLESS) for _ in range(2)]
        wait_until(lambda: watched.metric("requests_number_total") == calls + 2)
        assert watched.http.post("/tokenize", json={"prompt": "a"}).status_code == 429
        for link in links:
            link.close()
    wait_until(lambda: watched.metric("request_finishes_total", reason="abort") == 2)
    assert [watched.metric("request_errors_total", status=each) for each in ("400", "500")] == [1, 0]
    assert watched.metric("request_errors_total", status="429") == 1
    wait_until(lambda: "got 429 on POST '/tokenize': rate_limit_exceeded" in watched.log)
    assert f"'job-7' got 400 on POST '{CHAT}', in the field 'temperature'" in watched.log
    assert "xyzzy" not in watched.log


def test_every_response_has_an_id_and_a_405_names_the_methods(watched):
    reply = watched.http.post(CHAT, json=BRIEF)
    assert reply.headers["x-request-id"] == reply.json()["id"]
    assert len({watched.http.get("/health").headers["x-request-id"] for _ in range(2)}) == 2
    assert watched.http.get(CHAT).headers["allow"] == "POST"
    assert watched.http.delete("/ping").headers["allow"] == "GET, POST"


def test_a_trace_has_the_four_stages_within_the_caller_s_span(watched, collector):
    trace, parent = "ab" * 16, "cd" * 8
    body = BRIEF | {
        "max_tokens": 24,
        "reasoning_max_tokens": 8,
        "ignore_eos": True,
        "logit_bias": NEVER_CLOSE,
    }
    reply = watched.http.post(CHAT, json=body, headers={"traceparent": f"00-{trace}-{parent}-01"}).json()
    *stages, call = wait_until(
        lambda: len(own := [span for span in collector[1] if span.trace_id.hex() == trace]) == 5 and own
    )
    assert [span.name for span in stages] == ["queue", "prefill", "thinking", "answer"]
    assert call.parent_span_id.hex() == parent and {span.parent_span_id for span in stages} == {call.span_id}
    assert all(
        a.start_time_unix_nano < a.end_time_unix_nano == b.start_time_unix_nano for a, b in pairwise(stages)
    )
    facts = {each.key: each.value for each in call.attributes}
    assert facts["gen_ai.response.id"].string_value == reply["id"]
    assert facts["gen_ai.usage.reasoning.output_tokens"].int_value == 8


def test_a_log_that_nobody_reads_stops_nothing(plain_model):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "pipesize": 4096}
    with subprocess.Popen([*SERVE, "--model", plain_model, "--port", "0"], text=True, **pipes) as process:
        try:
            with Client(process.stdout.readline().split()[-1]) as client:
                for _ in range(40):
                    assert client.http.post(CHAT, json=BRIEF, headers={"x-request-id": "a" * 200}).is_success
            process.terminate()
            assert process.wait(30) == 0
        finally:
            process.kill()


def test_whole_logprobs_are_the_stream_s_and_have_a_limit(server):
    body = BRIEF | {
        "max_tokens": 150,
        "ignore_eos": True,
        "n": 2,
        "seed": 1,
        "logprobs": True,
        "top_logprobs": 20,
    }
    whole = server.http.post(CHAT, json=body).json()["choices"]
    streamed = [{}, {}]
    for line in server.http.post(CHAT, json=body | {"stream": True}).iter_lines():
        if line.startswith("data: {"):
            (choice,) = json.loads(line[6:])["choices"]
            for name, entries in (choice["logprobs"] or {}).items():
                streamed[choice["index"]].setdefault(name, []).extend(entries)
    assert [choice["logprobs"] for choice in whole] == streamed
    assert sum(map(len, streamed[0].values())) > 128
    huge = {"prompt": ["a"] * 8, "n": 128, "logprobs": 20, "max_tokens": 2000}
    refused = server.http.post("/v1/completions", json=huge)
    assert refused.status_code == 400 and "Stream it" in refused.text
