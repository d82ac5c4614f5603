import os
import subprocess

import pytest

from tests.support.environments import run
from tests.support.models import copy_model, edit_json
from tests.support.relay import Relay
from tests.support.server import Server

# A coding agent's instructions and tools are longer than the context that the model was trained on.
CONTEXT = 16384


@pytest.fixture(scope="session")
def long_server(thinking_model, tmp_path_factory):
    folder = copy_model(thinking_model, tmp_path_factory.mktemp("long model"))
    edit_json(folder / "config.json", max_position_embeddings=CONTEXT)
    with Server(folder, "--api-key", "sesame") as server:
        yield server


@pytest.fixture
def relay(long_server):
    with Relay(long_server) as relay:
        yield relay
    assert relay.other_hosts == []


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project").mkdir()
    return tmp_path / "project"


@pytest.fixture
def run_client(relay, tmp_path, project):
    """In a home of its own, with none of the user's keys or settings, and no way to another host."""
    proxies = dict.fromkeys(("http_proxy", "https_proxy", "all_proxy"), relay.url) | {"no_proxy": "127.0.0.1"}
    common = proxies | {name.upper(): value for name, value in proxies.items()}
    common |= {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "DO_NOT_TRACK": "1"}
    common |= {"SERVER_URL": relay.url, "SERVER_KEY": "sesame"}

    def run_client(*command, **variables):
        return run(*command, cwd=project, env=common | variables, stdin=subprocess.DEVNULL, timeout=300)

    return run_client
