import shlex
import subprocess

import httpx
import openai
import pytest

from fastdeploy_lite.entrypoints.serving.command_line import parse_flags
from fastdeploy_lite.errors import StartupError
from fastdeploy_lite.model_executor.hub import locate_model
from fastdeploy_lite.version import VERSION
from tests.entrypoints.test_start_up import refusal
from tests.support.models import PLAIN_MODEL
from tests.support.server import SERVE, Server, user


def parsed(line):
    return parse_flags(shlex.split(line))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (
            "--model m --load-choices default_v1 --tensor-parallel-size 1 --quantization wint8 "
            "--reasoning-parser ernie_x1 --tool-call-parser ernie_x1 --use-cudagraph",
            {"quantization": "wint8", "reasoning_parser": "ernie_x1"},
        ),
        (
            "--model m --engine-worker-queue-port 8182 --cache-queue-port 8183 --enable-mm --enable-logprob "
            "--enable-chunked-prefill --mm-processor-kwargs '{\"video_max_frames\": 30}' "
            '--limit-mm-per-prompt \'{"image": 10, "video": 3}\'',
            {"mm_processor_kwargs": {"video_max_frames": 30}},
        ),
        (
            "serve m -tp 1 --dtype bfloat16 --enable-auto-tool-choice --trust-remote-code --revision v2 "
            "--reasoning-parser ernie45 --tool-call-parser ernie45 --enable_reasoning",
            {"revision": "v2", "tool_call_parser": "ernie45"},
        ),
        ("serve --model m", {}),
    ],
)
def test_other_servers_lines_are_understood(line, expected):
    _, config = parsed(line)
    assert {name: getattr(config, name) for name in ("model", *expected)} == {"model": "m", **expected}


@pytest.mark.parametrize(
    ("line", "says"),
    [
        ("-tp 2", "--tensor-parallel-size 2 is not implemented"),
        ("--dtype float16", "--dtype float16 is not implemented.*Use auto or bfloat16"),
        ("--no-enable-chunked-prefill", "--no-enable-chunked-prefill is not implemented"),
        ("--swap-space 50", "--swap-space"),
        ("--log-level loud", "--log-level"),
        ("--root-path llm", "--root-path"),
    ],
)
def test_what_is_not_met_is_refused_by_name(line, says):
    with pytest.raises(StartupError, match=says):
        parsed(line)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_gives_defaults_that_the_command_line_replaces(tmp_path, encoding):
    lines = [
        "model: m",
        "max_model_len: 512",
        "port: 1",
        "served-model-name: [a, b]",
        "default_stop: ['---', é]",
        "enable-prefix-caching: false",
        "speculative_config: {method: null}",
        "tensor_parallel_size: 1",
        "quantization:",
    ]
    (file := tmp_path / "my flags.yaml").write_bytes("\r\n".join(lines).encode(encoding))
    options, config = parsed(f"--port 2 --config '{file}' --served-model-name c")
    assert (options.port, options.served_model_name) == (2, ("c",))
    assert (config.model, config.max_model_len, config.default_stop) == ("m", 512, ("---", "é"))
    assert not config.enable_prefix_caching and not config.speculates


@pytest.mark.parametrize(
    ("text", "says"),
    [("max_len: 3", "--max-len"), ("- a", "Expected `object`"), ("a: [", "line 1"), ("config: x", "another")],
)
def test_a_bad_config_file_is_named(tmp_path, text, says):
    (file := tmp_path / "flags.yaml").write_text(text)
    with pytest.raises(StartupError, match=f"--config {file}: .*{says}"):
        parsed(f"--config {file}")


def test_the_version():
    assert subprocess.check_output([*SERVE, "--version"], text=True) == f"fastdeploy-lite {VERSION}\n"


@pytest.mark.parametrize(
    ("files", "named", "says"),
    [
        (["m.Q4_0.gguf"], "m.Q4_0.gguf", "GGUF"),
        (["m.gguf", "config.json"], "", "GGUF"),
        (["adapter_config.json", "adapter_model.safetensors"], "", "an adapter"),
    ],
)
def test_what_is_not_a_model_is_called_what_it_is(tmp_path, files, named, says):
    for name in files:
        (tmp_path / name).write_text("{}")
    with pytest.raises(StartupError, match=says):
        locate_model(str(tmp_path / named))


def test_an_empty_template_file_is_called_empty(plain_model, tmp_path):
    (file := tmp_path / "t.jinja").write_text("\n", encoding="utf-8-sig")
    assert "is empty" in refusal("--model", plain_model, "--chat-template", file)


def test_a_revision_picks_a_snapshot(plain_model):
    assert locate_model(PLAIN_MODEL, plain_model.name) == plain_model
    with pytest.raises(StartupError, match="at the revision no-such-tag"):
        locate_model(PLAIN_MODEL, "no-such-tag")
    with pytest.raises(StartupError, match="is a folder"):
        locate_model(str(plain_model), "main")


def test_names_a_root_path_and_a_quiet_log(plain_model):
    flags = ["--served-model-name", "a", "b", "--root-path", "/llm/", "--log-level", "WARNING"]
    with Server(plain_model, *flags, "--api-key", "none") as server:
        with openai.OpenAI(base_url=f"{server.url}/llm/v1", api_key="none") as client:
            assert [model.id for model in client.models.list()] == ["a", "b"]
            assert client.models.retrieve("b").id == "b"
            assert client.chat.completions.create(model="b", messages=user("Hi"), max_tokens=1).model == "a"
            with pytest.raises(openai.NotFoundError):
                client.models.retrieve("c")
        assert server.chat().choices[0].message.content
        assert httpx.get(f"{server.url}/llm/health").status_code == 200
        assert httpx.get(f"{server.url}/llm/v1/models").status_code == 401
        assert " INFO " not in server.log
