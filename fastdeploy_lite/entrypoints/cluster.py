"""Starts several nodes behind vllm-router on this machine. scripts/serve_disaggregated.sh runs it."""

import argparse
import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

from fastdeploy_lite.child_process import module_command
from fastdeploy_lite.entrypoints.serving.command_line import parse_flags
from fastdeploy_lite.errors import StartupError, startup_step

LOOPBACK = "127.0.0.1"
CPU_CACHE_SHARE = 0.5
# So that nothing outlives this process, even if it is killed.
TIED = ["setpriv", "--pdeathsig", "KILL"]

Process = subprocess.Popen[str]


def free_port(port: int = 0) -> int:
    with startup_step(f"Cannot listen on port {port}"), socket.create_server((LOOPBACK, port)) as probe:
        return int(probe.getsockname()[1])


def router_command(router: str, port: int, urls: dict[str, list[str]]) -> list[str]:
    """`urls` has the nodes of each role."""
    command = [router, "--host", LOOPBACK, "--port", str(port), "--log-level", "error"]
    command += ["--prometheus-host", LOOPBACK, "--prometheus-port", str(free_port())]
    # A preempted request's 500 is final, and says nothing of its node's health.
    command += ["--worker-startup-check-interval", "1", "--disable-retries", "--disable-circuit-breaker"]
    if "mixed" in urls:
        return [*command, "--policy", "cache_aware", "--worker-urls", *urls["mixed"]]
    nodes = [word for role, own in urls.items() for url in own for word in (f"--{role}", url)]
    return [*command, "--vllm-pd-disaggregation", *nodes]


def await_router(router: Process, port: int) -> None:
    while router.poll() is None:
        with suppress(OSError), build_opener(ProxyHandler({})).open(f"http://{LOOPBACK}:{port}/health"):
            return
        time.sleep(0.1)
    raise StartupError("The router exited.")


def start_node(role: str, index: int, count: int, flags: list[str]) -> Process:
    """Gives the node its share of the cores, and a GPU if there is one for each."""
    cores = sorted(os.sched_getaffinity(0))
    mine = cores[index * len(cores) // count : (index + 1) * len(cores) // count] or [
        cores[index % len(cores)]
    ]
    present = [str(number) for number, _ in enumerate(Path("/dev").glob("nvidia[0-9]*"))]
    gpus = os.environ["CUDA_VISIBLE_DEVICES"].split(",") if "CUDA_VISIBLE_DEVICES" in os.environ else present
    on_gpu = len(gpus) >= count
    defaults = [] if on_gpu else ["--device", "cpu", "--gpu-memory-utilization", str(CPU_CACHE_SHARE / count)]
    server = [*module_command("fastdeploy_lite.entrypoints.openai.api_server"), *defaults, *flags]
    return subprocess.Popen(
        [*TIED, "taskset", "-c", ",".join(map(str, mine)), *server, "--port", "0", "--splitwise-role", role],
        env=os.environ | ({"CUDA_VISIBLE_DEVICES": gpus[index]} if on_gpu else {}),
        stdout=subprocess.PIPE,
        text=True,
    )


def await_node(node: Process) -> str:
    for line in node.stdout or ():
        if ready := re.match(r"Ready at (\S+)", line):
            return ready[1]
    raise StartupError("A node exited.")


def stop(process: Process) -> None:
    process.terminate()
    process.wait()


def run(options: argparse.Namespace, flags: list[str]) -> None:
    server, _ = parse_flags(flags)
    # The router replaces a client's key with its own, so a key on the nodes would not guard its port.
    if server.api_key or server.host != LOOPBACK:
        raise StartupError(
            "vllm-router cannot check an API key, so it runs only on loopback and without one. "
            "Put a proxy that checks keys in front of it; see docs/deployment.md."
        )
    port = free_port(options.port)
    roles = ["mixed"] * options.replicas or ["prefill"] * options.prefill + ["decode"] * options.decode
    with ExitStack() as running:
        processes = []
        for index, role in enumerate(roles):
            processes.append(start_node(role, index, len(roles), flags))
            running.callback(stop, processes[-1])
        urls: dict[str, list[str]] = {}
        for role, node in zip(roles, processes, strict=True):
            urls.setdefault(role, []).append(await_node(node))
            print(f"A {role} node is at {urls[role][-1]}", flush=True)
        processes.append(subprocess.Popen([*TIED, *router_command(options.router, port, urls)], text=True))
        running.callback(stop, processes[-1])
        await_router(processes[-1], port)
        print(f"Ready at http://{LOOPBACK}:{port}", flush=True)
        while all(process.poll() is None for process in processes):
            time.sleep(0.2)
        raise SystemExit("A node or the router exited, so the rest are stopping.")


def main() -> None:
    parser = argparse.ArgumentParser(
        "scripts/serve_disaggregated.sh", description="Other flags go to every node.", allow_abbrev=False
    )
    parser.add_argument("--router", required=True, help=argparse.SUPPRESS)
    parser.add_argument("--port", type=int, default=8000, help="the router's (8000)")
    counts = range(1, 257)
    parser.add_argument(
        "--prefill", type=int, choices=counts, default=1, metavar="N", help="prefill nodes (1)"
    )
    parser.add_argument("--decode", type=int, choices=counts, default=1, metavar="N", help="decode nodes (1)")
    parser.add_argument(
        "--replicas", type=int, choices=counts, default=0, metavar="N", help="mixed nodes instead"
    )
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: sys.exit(0))
    try:
        run(*parser.parse_known_args())
    except StartupError as error:
        sys.exit(f"Cannot start: {error}")


if __name__ == "__main__":
    main()
