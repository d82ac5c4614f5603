"""Builds the checkout's `cpu` and `router` images and runs them, with no engine and no registry.

It needs root on Debian or Ubuntu, and `apt-get install buildah curl debootstrap iproute2`. A minimal system
of the host's own release stands in for each base image.
"""

import ast
import json
import os
import platform
import re
import shutil
import ssl
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from ipaddress import ip_network
from pathlib import Path

import psutil
import pytest
import yaml

from fastdeploy_lite.model_executor.hub import locate_model
from tests.support.environments import run
from tests.support.models import PLAIN_MODEL
from tests.support.server import ROOT, user, wait_until

pytestmark = pytest.mark.install

COMPOSE = yaml.safe_load((ROOT / "deploy/compose.yaml").read_text())
SUBNET = ip_network(COMPOSE["networks"]["default"]["ipam"]["config"][0]["subnet"])
ADDRESSES = dict(zip(["client", "server", *COMPOSE["services"]], SUBNET.hosts(), strict=False))
CERTIFICATES = "etc/host-certificates.crt"
# Long enough to fill a block, which is the least that a prefill node hands over.
QUESTION = "I am planning a long journey through Europe by train. " * 8 + "What is the capital of France?"


def bootstrap(folder):
    """A minimal system that gets its packages where the host does."""
    release = platform.freedesktop_os_release()["VERSION_CODENAME"]
    mirrors = run("apt-get", "indextargets", "--format", "$(REPO_URI)", f"Release: {release}").split()
    assert mirrors, "Run apt-get update first."
    run("debootstrap", "--variant=minbase", "--components=main,universe", release, folder, mirrors[0])
    (folder / "etc/dpkg/dpkg.cfg.d/no-sync").write_text("force-unsafe-io\n")  # as in the real bases
    shutil.copy(ssl.get_default_verify_paths().cafile, folder / CERTIFICATES)
    apt = run("apt-config", "dump", "Acquire::http", "Acquire::https")
    (folder / "etc/apt/apt.conf.d/host").write_text(f'{apt}Acquire::https::CaInfo "/{CERTIFICATES}";\n')
    listed = run(sys.executable, "-m", "pip", "config", "list")
    found = re.findall(r"\.(index-url|proxy|trusted-host)=(.*)", listed)
    pip = {name: ast.literal_eval(value).replace("\n", " ") for name, value in found}
    lines = [f"{name} = {value}" for name, value in (pip | {"cert": f"/{CERTIFICATES}"}).items()]
    (folder / "etc/pip.conf").write_text("\n".join(["[global]", *lines]))


@pytest.fixture(scope="module")
def buildah():
    """The command, on a store of its own that holds both images. It takes gigabytes, so it goes at once."""
    missing = [tool for tool in ("buildah", "curl", "debootstrap", "ip") if not shutil.which(tool)]
    if missing or os.geteuid():
        pytest.skip(f"needs {', '.join(missing) or 'root'}")
    with tempfile.TemporaryDirectory() as folder:
        command = ["buildah", "--storage-driver=vfs", f"--root={folder}/store", f"--runroot={folder}/run"]
        bases = re.findall(r"^FROM (\S+) AS (\S+)", (ROOT / "Dockerfile").read_text(), re.MULTILINE)
        bases = {stage: image for image, stage in bases}
        base = run(*command, "from", "scratch").strip()
        bootstrap(Path(run(*command, "mount", base).strip()))
        run(*command, "config", "--env=PATH=/usr/local/bin:/usr/sbin:/usr/bin", base)
        run(*command, "commit", base, bases["runtime"])
        # Python's image has its python and pip in /usr/local.
        python = "apt-get update && apt-get install --yes python3-venv && python3 -m venv /usr/local"
        run(*command, "run", "--isolation=chroot", base, "sh", "-c", python)
        run(*command, "commit", "--rm", base, bases["router"])
        for target in ("router", "cpu"):
            # The OCI format has no health check.
            options = ["--isolation=chroot", "--pull-never", "--format=docker"]
            run(*command, "build", *options, f"--target={target}", f"--tag={target}", ROOT)
        yield command


def namespace(host):
    return f"fastdeploy-{os.getpid()}-{host}"


def on(host):
    return ["nsenter", f"--net=/run/netns/{namespace(host)}"]


@pytest.fixture
def network():
    """As under Docker, each container has its own address and port 8000. None can reach the host."""
    with ExitStack() as stack:
        for host, address in ADDRESSES.items():
            run("ip", "netns", "add", namespace(host))
            stack.callback(run, "ip", "netns", "delete", namespace(host))
            ip, bridge = [*on(host), "ip"], [*on("client"), "ip"]
            if host == "client":
                run(*ip, "link", "add", "eth0", "type", "bridge")
            else:
                run(*ip, "link", "add", "eth0", "type", "veth", "peer", host, "netns", namespace("client"))
                run(*bridge, "link", "set", host, "master", "eth0", "up")
            run(*ip, "address", "add", f"{address}/{SUBNET.prefixlen}", "dev", "eth0")
            for link in ("lo", "eth0"):
                run(*ip, "link", "set", link, "up")
        yield


class Container:
    """`buildah run` applies the image's user, environment and folder, but not its entry point."""

    def __init__(self, buildah, image, host):
        self.buildah, self.host = buildah, host
        hosts = [f"--add-host={name}:{address}" for name, address in ADDRESSES.items()]
        self.name = run(*buildah, "from", "--pull-never", *hosts, image).strip()
        self.config = json.loads(run(*buildah, "inspect", self.name))["Docker"]["config"]

    def command(self, *arguments, options=()):
        return [*on(self.host), *self.buildah, "run", "--isolation=chroot", *options, self.name, *arguments]

    def is_healthy(self):
        kind, *check = self.config["Healthcheck"]["Test"]
        assert kind == "CMD"
        return subprocess.run(self.command(*check), capture_output=True).returncode == 0

    def curl(self, path, *options):
        url = f"http://{ADDRESSES[self.host]}:8000{path}"
        command = [*on("client"), "curl", "--silent", "--noproxy", "*", "--max-time", "120", *options, url]
        return subprocess.run(command, capture_output=True, text=True).stdout

    def ask(self):
        body = json.dumps(
            {"model": "default", "messages": user(QUESTION), "temperature": 0, "max_tokens": 24}
        )
        reply = self.curl(
            "/v1/chat/completions", "--header", "Content-Type: application/json", "--data", body
        )
        assert '"choices"' in reply, reply
        return json.loads(reply)["choices"][0]["message"]["content"]

    @contextmanager
    def started(self, *arguments, options=()):
        process = psutil.Popen(self.command(*self.config["Entrypoint"], *arguments, options=options))

        def answers():
            assert process.poll() is None
            return self.curl("/health", "--output", os.devnull, "--write-out", "%{http_code}") == "200"

        try:
            wait_until(answers, seconds=300)
            # Between buildah and the program are its helpers, which answer SIGTERM with SIGKILL.
            children = process.children(recursive=True)
            program = next(each for each in children if Path(each.exe()).name.startswith("python"))
            assert program.uids().real == 10001
            yield
            # As `docker stop` does.
            program.terminate()
            assert process.wait(60) == 0
        finally:
            with suppress(psutil.NoSuchProcess):
                for each in [*process.children(recursive=True), process]:
                    with suppress(psutil.NoSuchProcess):
                        each.kill()
            process.wait()


@pytest.fixture
def container(buildah, network):
    yield lambda image, host: Container(buildah, image, host)
    run(*buildah, "rm", "--all")


@pytest.fixture(scope="module")
def with_the_model():
    """Mounts the model where the image would have downloaded it."""
    cached = locate_model(PLAIN_MODEL).parents[1]
    return [f"--volume={cached}:/models/hub/{cached.name}:ro"]


def test_the_cpu_image_serves_as_its_own_user(container, with_the_model):
    server = container("cpu", "server")
    assert not server.is_healthy()
    run(*server.command("sh", "-c", 'touch "${HF_HOME:?}/download" && ! touch /app/setup.py'))
    with server.started("--model", PLAIN_MODEL, options=with_the_model):
        assert server.is_healthy()
        assert "Paris" in server.ask()


def test_the_services_of_the_compose_file_answer_through_the_router_image(container, with_the_model):
    services = COMPOSE["services"]
    hosts = {name: container(service["build"]["target"], name) for name, service in services.items()}
    options = [*with_the_model, f"--env=FD_TRANSFER_KEY={os.urandom(32).hex()}"]
    with ExitStack() as stack:
        for name in ("prefill", "decode"):
            flags = [*services[name]["command"], "--model", PLAIN_MODEL]
            stack.enter_context(hosts[name].started(*flags, options=options))
            assert hosts[name].is_healthy()
        stack.enter_context(hosts["router"].started(*services["router"]["command"]))
        assert "Paris" in hosts["router"].ask()
        # A decode node that cannot pull the blocks computes them, and would give the same reply.
        pulled = re.search(
            r"^fastdeploy:kv_pulled_blocks_total (\S+)", hosts["decode"].curl("/metrics"), re.MULTILINE
        )
        assert float(pulled[1]) > 0
