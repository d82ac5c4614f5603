"""Nodes and the real router, started one by one so that a test can harm any of them."""

import subprocess
from contextlib import contextmanager

from fastdeploy_lite.entrypoints.cluster import await_router, free_port, router_command
from tests.support.server import ROOT, Client, Server, wait_until

LEASE_SECONDS = 3


@contextmanager
def router_for(prefill, decode):
    port, urls = free_port(), {"prefill": [prefill.url], "decode": [decode.url]}
    with subprocess.Popen(router_command(ROOT / ".venv/router/bin/vllm-router", port, urls)) as process:
        try:
            await_router(process, port)
            with Client(f"http://127.0.0.1:{port}") as client:
                yield client
        finally:
            process.kill()


def node(model, role, *flags, env=None):
    flags = [
        "--splitwise-role",
        role,
        "--lease-seconds",
        LEASE_SECONDS,
        "--served-model-name",
        "thinker",
        *flags,
    ]
    return Server(model, *flags, env={"FD_TRANSFER_KEY": "shared"} | (env or {}))


def assert_no_block_is_held(*nodes):
    for each in nodes:
        names = ("gpu_cache_usage_perc", "kv_leases", "num_requests_running", "num_requests_waiting")
        wait_until(lambda each=each, names=names: not any(map(each.metric, names)), seconds=15)
