"""The deployment files, as far as they can be checked without a cluster."""

import json
import re
import subprocess

import kubernetes_validate
import yaml
from prometheus_client.parser import text_string_to_metric_families

from fastdeploy_lite.entrypoints.serving.command_line import parse_flags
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


def test_the_dashboard_shows_every_metric_and_no_other(server):
    dashboard = (ROOT / "deploy/grafana.json").read_text()
    queries = [target["expr"] for panel in json.loads(dashboard)["panels"] for target in panel["targets"]]
    drawn = set(re.findall(r"fastdeploy:\w+", " ".join(queries)))
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    served = [
        {each.name for each in family.samples} for family in families if not family.name.endswith("_created")
    ]
    assert not set(re.findall(r"fastdeploy:\w+", dashboard)).difference(*served)
    assert not [names for names in served if not names & drawn]
    assert all(query.count("fastdeploy:") == query.count('{instance=~"$instance"}') for query in queries)
