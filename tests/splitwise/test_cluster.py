"""scripts/serve_disaggregated.sh"""

import os
import re
import subprocess

import psutil
import pytest

from tests.support.server import ROOT, Client, Server, has_ended, wait_until

SCRIPT = [ROOT / "scripts/serve_disaggregated.sh"]
LONG = "The keeper counted the ships that passed the light. " * 8


@pytest.mark.parametrize(("flags", "ending"), [(["--decode", 2], "terminate"), (["--replicas", 2], "kill")])
def test_it_serves_through_the_router_and_stops_as_one(server, thinking_model, tmp_path, flags, ending):
    with Server(thinking_model, *flags, command=SCRIPT, env={"XDG_CACHE_HOME": str(tmp_path)}) as cluster:
        for _ in range(2):
            reply = cluster.chat(LONG, reasoning_max_tokens=4)
            assert reply.choices == server.chat(LONG, reasoning_max_tokens=4).choices
        assert reply.usage.prompt_tokens_details.cached_tokens > 0
        pulled = [
            Client(url).metric("kv_pulled_blocks_total")
            for url in re.findall(r"node is at (\S+)", cluster.log)
        ]
        assert (len(pulled), any(pulled)) == ((3, True) if "--decode" in flags else (2, False))
        family = psutil.Process(cluster.process.pid).children(recursive=True)
        listening = [
            link for each in family for link in each.net_connections() if link.status == psutil.CONN_LISTEN
        ]
        assert {link.laddr.ip for link in listening} == {"127.0.0.1"}
        getattr(cluster.process, ending)()
        assert cluster.process.wait(60) == (0 if ending == "terminate" else -9)
        wait_until(lambda: all(map(has_ended, family)))
    assert all(key.stat().st_mode & 0o077 == 0 for key in tmp_path.rglob("transfer.key"))


@pytest.mark.parametrize(
    ("flags", "env"), [(["--api-key", "k"], {}), ([], {"FD_API_KEY": "k"}), (["--host", "::1"], {})]
)
def test_it_refuses_what_the_router_could_not_guard(flags, env):
    result = subprocess.run(
        [*SCRIPT, *flags], env=os.environ | env, capture_output=True, text=True, timeout=60
    )
    assert result.returncode == 1 and "cannot check an API key" in result.stderr
