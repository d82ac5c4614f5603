"""Disconnects, preemption, stopping and dying."""

import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest

from tests.support.models import NEVER_CLOSE
from tests.support.server import ENDLESS, Server, has_ended, joined, user, wait_until
from tests.support.slow_grammar import slow_schema


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_frees_the_slot_and_the_blocks(server, stream):
    finished = server.metric("request_success_total")
    with server.send({"messages": user("Hi"), "stream": stream, "n": 2, **ENDLESS}):
        wait_until(lambda: server.metric("num_requests_running") == 2)
        assert server.metric("gpu_cache_usage_perc") > 0
    # Were they still running, they would outlast this short request.
    server.chat()
    assert server.metric("num_requests_running") == server.metric("gpu_cache_usage_perc") == 0
    assert server.metric("request_success_total") == finished + 1


def test_preempted_clients_notice_nothing(server, thinking_model):
    def ask(target, seed):
        return target.chat(
            seed=seed, temperature=1, max_tokens=90, reasoning_max_tokens=60, logit_bias=NEVER_CLOSE
        ).choices

    with Server(thinking_model, "--num-gpu-blocks-override", 12) as cramped, ThreadPoolExecutor(4) as threads:
        assert list(threads.map(ask, [cramped] * 4, range(4))) == list(
            threads.map(ask, [server] * 4, range(4))
        )
        assert cramped.metric("num_preemptions_total") > 0
        assert cramped.client.models.list().data[0].max_model_len == 12 * 16


def test_sigterm_drains_running_and_waiting_requests_and_leaves_nothing(plain_model):
    fields = {"max_tokens": 150, "ignore_eos": True}
    with (
        Server(plain_model, "--max-num-seqs", 4, "--client-timeout", 3) as server,
        ThreadPoolExecutor(4) as threads,
    ):
        engine = server.engine
        streams = [server.chat(stream=True, **fields) for _ in range(4)]
        wholes = [threads.submit(server.chat, **fields) for _ in range(4)]
        with server.send({}, missing=1) as stalled:
            wait_until(
                lambda: (
                    sum(
                        map(
                            server.metric,
                            ("num_requests_running", "num_requests_waiting", "request_success_total"),
                        )
                    )
                    >= 8
                )
            )
            for process in (server.process, engine):
                process.send_signal(signal.SIGTERM)
            texts = [joined(list(stream), "content") for stream in streams]
            replies = [whole.result() for whole in wholes]
            assert stalled.recv(12) == b"HTTP/1.1 408"
            assert server.process.wait(30) == 0 and has_ended(engine)
    assert {reply.usage.completion_tokens for reply in replies} == {150}
    assert len({*texts, *(reply.choices[0].message.content for reply in replies)}) == 1


def _slow_grammar(end):
    return {"messages": user("Hi"), "guided_json": slow_schema(end), "schema_in_prompt": False}


def test_the_grammars_of_clients_that_left_are_not_compiled(plain_model):
    with Server(plain_model, "--grammar-timeout", 3600) as server, ThreadPoolExecutor() as threads:
        links = [server.send(_slow_grammar(index)) for index in range(8)]
        helpers = set(wait_until(lambda: server.engine.children()[1:] and server.engine.children()))
        for link in links:
            link.close()
        reply = threads.submit(server.complete, "a", guided_choice=["b"])
        wait_until(lambda: helpers.update(server.engine.children()) or reply.done())
        assert reply.result().choices[0].text == "b"
        wait_until(lambda: sum(not has_ended(helper) for helper in helpers) == 1)


@pytest.mark.parametrize("harm", ["kill", "suspend"])
def test_a_helper_that_is_killed_or_frozen_is_not_the_client_s_fault(plain_model, harm):
    with Server(plain_model, "--grammar-timeout", 3600) as server, ThreadPoolExecutor() as threads:
        server.complete("a", guided_choice=["b"])
        (idle,) = server.engine.children()
        getattr(idle, harm)()
        assert server.complete("a", guided_choice=["c"]).choices[0].text == "c" and has_ended(idle)

        (first,) = server.engine.children()
        used = first.cpu_times().user
        reply = threads.submit(server.complete, "a", guided_json=slow_schema())
        wait_until(lambda: first.cpu_times().user > used + 0.2)
        getattr(first, harm)()
        (second,) = wait_until(lambda: set(server.engine.children()) - {first})
        getattr(second, harm)()
        with pytest.raises(openai.InternalServerError, match="killed or froze"):
            reply.result()


def test_nothing_outlives_a_killed_front(plain_model, tmp_path):
    shared = set(Path("/dev/shm").iterdir())
    with Server(plain_model, "--grammar-timeout", 3600, env={"TMPDIR": str(tmp_path)}) as server:
        server.complete("a", guided_choice=["b"])
        (helper,) = server.engine.children()
        processes = [server.engine, helper]
        idle = helper.cpu_times().user
        with server.chat(stream=True, **ENDLESS), server.send(_slow_grammar(".")):
            wait_until(lambda: helper.cpu_times().user > idle + 1)
            server.process.kill()
            wait_until(lambda: all(map(has_ended, processes)), seconds=10)
    assert not list(tmp_path.iterdir()) and set(Path("/dev/shm").iterdir()) <= shared


def test_a_stuck_engine_is_unhealthy_and_a_dead_one_fails_its_requests(plain_model):
    with Server(plain_model, "--max-num-batched-tokens", 16) as server, ThreadPoolExecutor() as threads:
        whole, stream = threads.submit(server.chat, **ENDLESS), server.chat(stream=True, **ENDLESS)
        wait_until(lambda: server.metric("num_requests_running") == 2)
        with server.paused():
            wait_until(lambda: server.http.get("/health").status_code == 503)
        wait_until(lambda: server.http.get("/health").status_code == 200)

        server.engine.kill()
        with pytest.raises(openai.InternalServerError, match="engine was killed"):
            whole.result()
        with pytest.raises(openai.APIError, match="engine was killed"):
            list(stream)
        assert server.process.wait(30) == 1


@pytest.mark.parametrize(
    ("seconds", "signals"), [(0.2, [signal.SIGTERM]), (600, [signal.SIGTERM, signal.SIGINT])]
)
def test_the_drain_limit_or_a_second_signal_ends_open_requests_with_an_error(plain_model, seconds, signals):
    with Server(plain_model, "--drain-seconds", seconds) as server, ThreadPoolExecutor(1) as threads:
        stream, whole = server.chat(stream=True, **ENDLESS), threads.submit(server.chat, **ENDLESS)
        wait_until(lambda: server.metric("num_requests_running") == 2)
        with server.send({}, missing=1):
            server.engine.suspend()
            for number in signals:
                server.process.send_signal(number)
                wait_until(lambda: "Stopping" in server.log)
            with pytest.raises(openai.APIError, match="The server is stopping"):
                list(stream)
            assert (whole.exception().status_code, whole.exception().code) == (503, "server_stopping")
            assert server.process.wait(30) == 0
        assert "Traceback" not in server.log
