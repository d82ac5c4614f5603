import json
import re

import pytest

from tests.support.environments import node_environment
from tests.support.relay import ANSWER

pytestmark = pytest.mark.clients

NOTE = "The keeper counted nine ships."
CODEX_CONFIG = """\
model_provider = "local"
model_context_window = 100000
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel.metrics_exporter = "none"
features = {{ plugins = false, remote_plugin = false, apps = false }}

[model_providers.local]
name = "local"
base_url = "{}/v1"
env_key = "SERVER_KEY"
stream_idle_timeout_ms = 8000
stream_max_retries = 0
"""
OPENCODE_OFF = ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD")


@pytest.fixture(scope="module")
def codex_program():
    with node_environment("@openai/codex@0.182.0") as folder:
        yield folder / "node_modules/.bin/codex"


@pytest.fixture
def codex(codex_program, run_client, relay, tmp_path):
    (tmp_path / ".codex").mkdir()
    (tmp_path / ".codex/config.toml").write_text(CODEX_CONFIG.format(relay.url))

    def codex(*words, model="default"):
        flags = "--skip-git-repo-check", "--sandbox", "workspace-write", "--model", model
        return run_client(codex_program, "exec", *flags, *words).strip()

    return codex


def outputs(relay):
    return json.dumps([item for item in relay.exchanges[-1].body["input"] if "output" in item])


def test_codex_runs_a_command_and_a_tool_in_a_namespace(codex, relay, project):
    (project / "note.txt").write_text(NOTE)
    relay.plan_call("exec_command", {"cmd": "cat note.txt"})
    assert codex("Read the note.") == ANSWER and NOTE in outputs(relay)
    relay.plan_call("close_agent", {"target": "nobody"})
    assert codex("resume", "--last", "Close the agent.") == ANSWER
    assert NOTE in outputs(relay) and "invalid agent id nobody" in outputs(relay)
    assert [each.status for each in relay.exchanges] == [200] * 4


def test_codex_applies_a_patch_from_a_custom_tool(codex, relay, project):
    """It offers that tool only to a model in its catalog."""
    relay.plan_call(
        "apply_patch", re.escape(f"*** Begin Patch\n*** Add File: note.txt\n+{NOTE}\n*** End Patch")
    )
    assert codex("Write the note.", model="gpt-5.5") == ANSWER
    assert (project / "note.txt").read_text() == f"{NOTE}\n" and "custom_tool_call_output" in outputs(relay)


def test_codex_recognises_an_overflow(codex):
    with pytest.raises(AssertionError, match="Codex ran out of room"):
        codex("Weather? " * 9000)


@pytest.fixture(scope="module")
def opencode_program():
    with node_environment("opencode-ai@1.19.6") as folder:
        yield folder / "node_modules/.bin/opencode"


@pytest.mark.parametrize(
    ("package", "path"),
    [
        ("openai-compatible", "/v1/chat/completions"),
        ("openai", "/v1/responses"),
        ("anthropic", "/v1/messages"),
    ],
)
def test_opencode(opencode_program, run_client, relay, project, package, path):
    provider = {
        "npm": f"@ai-sdk/{package}",
        "options": {"baseURL": f"{relay.url}/v1", "apiKey": "sesame"},
        "models": {"default": {"reasoning": True}},
    }
    config = {"provider": {"local": provider}, "model": "local/default", "share": "disabled"}
    variables = {f"OPENCODE_DISABLE_{name}": "1" for name in OPENCODE_OFF}
    variables |= {"OPENCODE_CONFIG_CONTENT": json.dumps(config), "npm_config_offline": "true"}

    (project / "note.txt").write_text(NOTE)
    relay.plan_call("read", {"filePath": "note.txt"})
    for words in (["Read the note."], ["--continue", "And now?"]):
        assert run_client(opencode_program, "run", "--pure", *words, **variables).strip() == ANSWER
    last = json.dumps(relay.exchanges[-1].body)
    assert NOTE in last and "And now?" in last
    assert {(each.path, each.status) for each in relay.exchanges} == {(path, 200)}
