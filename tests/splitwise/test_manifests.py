"""The deployment files, as far as they can be checked without a cluster."""

import subprocess

import kubernetes_validate
import yaml

from fastdeploy_lite.entrypoints.openai.flags import parse_flags
from tests.support.server import ROOT

RESOURCES = list(yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text()))


def test_the_manifests_meet_kubernetes_s_schemas():
    for resource in RESOURCES:
        kubernetes_validate.validate(resource, "1.31", strict=True)


def test_the_programs_accept_their_arguments():
    pods = {
        each["metadata"]["name"]: each["spec"]["template"]["spec"]
        for each in RESOURCES
        if each["kind"] == "Deployment"
    }
    services = yaml.safe_load((ROOT / "deploy/compose.yaml").read_text())["services"]
    parse = "import sys; from vllm_router.launch_router import parse_router_args as p; p(sys.argv[1:])"
    for role, pod in pods.items():
        for arguments in (pod["containers"][0]["args"], services[role]["command"]):
            if role == "router":
                subprocess.run([ROOT / ".venv/router/bin/python", "-c", parse, *arguments], check=True)
            else:
                assert parse_flags(arguments)[1].splitwise_role == role
