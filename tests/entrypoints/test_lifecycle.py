"""Starting, guarding, overload, disconnects and stopping."""

import json
import re
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import psutil
import pytest

from tests.support.models import NEVER_CLOSE, copy_model, edit_json
from tests.support.server import SERVE, Server, has_ended, joined, user, wait_until

ENDLESS = {"max_tokens": 2000, "ignore_eos": True}


def test_the_printed_request_works(server):
    body = json.loads(re.search(r"-d '(.*)'", server.log)[1])
    assert server.http.post("/v1/chat/completions", json=body).json()["choices"][0]["message"]["content"]


def test_it_listens_on_loopback_alone_and_the_front_has_neither_paddle_nor_torch(server):
    front = psutil.Process(server.process.pid)
    links = front.net_connections() + server.engine.net_connections()
    assert {link.laddr.ip for link in links if link.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    assert not [each.path for each in front.memory_maps() if re.search("libpaddle|libtorch", each.path)]


def test_the_cache_is_not_touched_until_it_is_used(plain_model):
    with Server(plain_model, "--num-gpu-blocks-override", 8000) as server:
        server.chat()
        assert server.engine.memory_info().rss < 8000 * 368_640 / 2


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_frees_the_slot_and_the_blocks(server, stream):
    body = json.dumps({"messages": user("Hi"), "stream": stream, "n": 2, **ENDLESS})
    finished = server.metric("request_success_total")
    with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port)) as link:
        head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}\r\n\r\n"
        link.sendall((head + body).encode())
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
    with Server(plain_model, *flags, env={"FD_API_KEY": "sesame"}) as server:
        for path in ("/v1/models", "/metrics", "/v1/chat/completions", "/tokenize", "/nowhere"):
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

        with server.chat(stream=True, stop="never", **ENDLESS), pytest.raises(openai.RateLimitError):
            server.chat()


def test_sigterm_drains_and_leaves_nothing(plain_model):
    with Server(plain_model) as server:
        engine = server.engine
        stream = server.chat(stream=True, max_tokens=200, ignore_eos=True)
        for process in (server.process, engine):
            process.send_signal(signal.SIGTERM)
        chunks = list(stream)
        assert len(chunks) == 200 and joined(chunks, "content")
        assert server.process.wait(30) == 0 and has_ended(engine)


def test_the_engine_does_not_outlive_a_killed_front(plain_model, tmp_path):
    with Server(plain_model, env={"TMPDIR": str(tmp_path)}) as server:
        engine = server.engine
        with server.chat(stream=True, **ENDLESS):
            server.process.kill()
            wait_until(lambda: has_ended(engine))
    assert not list(tmp_path.iterdir())


def test_a_stuck_engine_is_unhealthy_and_a_dead_one_fails_its_requests(plain_model):
    with Server(plain_model, "--max-num-batched-tokens", 16) as server, ThreadPoolExecutor() as threads:
        whole, stream = threads.submit(server.chat, **ENDLESS), server.chat(stream=True, **ENDLESS)
        wait_until(lambda: server.metric("num_requests_running") == 2)
        server.engine.suspend()
        wait_until(lambda: server.http.get("/health").status_code == 503)
        server.engine.resume()
        wait_until(lambda: server.http.get("/health").status_code == 200)

        server.engine.kill()
        with pytest.raises(openai.InternalServerError, match="engine was killed"):
            whole.result()
        with pytest.raises(openai.APIError, match="engine was killed"):
            list(stream)
        assert server.process.wait(30) == 1


def refusal(*flags):
    result = subprocess.run(
        [*SERVE, "--port", "0", *map(str, flags)], capture_output=True, text=True, timeout=120
    )
    (line,) = [line for line in result.stderr.splitlines() if " INFO " not in line]
    assert result.returncode == 1 and line.startswith("Cannot start: ")
    return line


@pytest.mark.parametrize(
    ("config", "says"),
    [
        ({"architectures": ["MambaForCausalLM"]}, "MambaForCausalLM is unknown"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "rope_type to 'longrope'"),
        ({"hidden_act": "gelu"}, "hidden_act to 'gelu'"),
        ({"num_hidden_layers": 31}, "no tensor model.layers.30"),
        ({"intermediate_size": 1500}, "config.json implies (576, 1500)"),
        ({"hidden_size": None}, "hidden_size"),
    ],
)
def test_an_unusable_config_is_one_line(plain_model, tmp_path, config, says):
    edit_json(copy_model(plain_model, tmp_path) / "config.json", **config)
    assert says in refusal("--model", tmp_path)


def test_a_truncated_checkpoint_is_one_line(plain_model, tmp_path):
    weights = copy_model(plain_model, tmp_path) / "model.safetensors"
    with weights.open("rb") as file:
        start = file.read(10**6)
    weights.unlink()
    weights.write_bytes(start)
    assert f"broken at {weights}" in refusal("--model", tmp_path)


def test_a_model_that_does_not_fit_is_one_line(plain_model, tmp_path):
    weights = copy_model(plain_model, tmp_path) / "model.safetensors"
    size = 4 * psutil.virtual_memory().total
    header = json.dumps({"huge": {"dtype": "BF16", "shape": [size // 2], "data_offsets": [0, size]}}).encode()
    weights.unlink()
    with weights.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + size)  # sparse
    assert re.search(r"needs \S+ GB of memory, but only \S+ GB is free", refusal("--model", tmp_path))


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        (["--model", "./nowhere"], "./nowhere does not exist"),
        (["--block-size", 20], "--block-size: Expected `int` that's a multiple of 16"),
        (["--device", "gpu"], "No GPU can be used"),
        (["--made-up"], "unrecognized arguments: --made-up"),
        (["--max-model-len", 9000], "the model's limit is 8,192"),
        (["--max-model-len", 100, "--num-gpu-blocks-override", 2], "holds 32 tokens"),
        (["--num-gpu-blocks-override", 10**9], "Lower --num-gpu-blocks-override"),
        (["--reasoning-parser", "qwen3"], "needs </think>"),
        (["--reasoning-wrap-up", "1" * 200], "reasoning_wrap_up has 200 tokens"),
        (["--chat-template", "{{ messages.__class__.__mro__ }}"], "unsafe"),
    ],
)
def test_an_unusable_flag_is_one_line(plain_model, flags, says):
    assert says in refusal("--model", plain_model, *flags)


def test_a_busy_port_is_one_line(server, plain_model):
    assert "Address already in use" in refusal("--model", plain_model, "--port", httpx.URL(server.url).port)
