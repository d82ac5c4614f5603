import re
import subprocess
import sys

from tests.support.cluster import node, router_for
from tests.support.server import ROOT, Server

SMALL_CACHE = ["--num-gpu-blocks-override", 26]


def soak(*arguments):
    command = [sys.executable, ROOT / "scripts/soak.py", *arguments, "--requests=80", "--kinds=16"]
    report = subprocess.run(command, capture_output=True, text=True, check=False)
    assert report.returncode == 0, report.stderr
    assert int(re.search(r"(\d+) same as alone", report.stdout)[1]) >= 40
    assert "left early" in report.stdout and "refused" in report.stdout
    return report.stdout


def test_a_mixed_server_with_a_small_cache(thinking_model):
    with Server(thinking_model, *SMALL_CACHE) as server:
        assert "decode node" not in soak(server.url)
        assert server.metric("num_preemptions_total")


def test_prefill_and_decode_nodes_with_small_caches(thinking_model):
    with (
        node(thinking_model, "prefill", "--num-gpu-blocks-override", 200) as prefill,
        node(thinking_model, "decode", "--num-gpu-blocks-override", 60) as decode,
        router_for(prefill, decode) as router,
    ):
        soak(router.url, "--nodes", prefill.url, decode.url)
        assert decode.metric("kv_pulled_blocks_total")
