"""Each way to install the last commit, in a fresh environment. PYTHON chooses the scripts' interpreter."""

import json
import re
import sys
import sysconfig
import tarfile
import tempfile
import zipfile
from pathlib import Path

import pytest

from tests.support.environments import TORCH, environment, run
from tests.support.models import PLAIN_MODEL
from tests.support.server import ROOT, Server

QUESTION = "What is the capital of France?"
SCHEMA = {"properties": {"ships": {"enum": [22]}}, "required": ["ships"], "additionalProperties": False}
OFFLINE = f"""
import importlib.util, json, fastdeploy_lite as lite
params = lite.SamplingParams(temperature=0, max_tokens=24)
(result,) = lite.LLM({PLAIN_MODEL!r}).chat([{{"role": "user", "content": {QUESTION!r}}}], params)
print(json.dumps([result.outputs.text, lite.__file__, bool(importlib.util.find_spec("torch"))]))
"""


@pytest.fixture(autouse=True)
def away_from_the_checkout(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)


def clone(folder):
    run("git", "clone", ROOT, folder)
    return folder


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    checkout = clone(tmp_path_factory.mktemp("source"))
    with environment("build", "twine") as tools:
        run(tools / "python", "-m", "build", checkout)
        wheel, sdist = sorted(checkout.glob("dist/*"))
        run(tools / "twine", "check", "--strict", wheel, sdist)
    return {"wheel": wheel, "sdist": sdist, "git": f"git+{checkout.as_uri()}"}


def assert_it_works(command, python, *, home, torch):
    with Server(PLAIN_MODEL, command=[command]) as server:
        text = server.chat(QUESTION).choices[0].message.content
        assert "Paris" in text
        shape = {"type": "json_schema", "json_schema": {"name": "log", "schema": SCHEMA}}
        reply = server.chat(QUESTION, response_format=shape)
        assert json.loads(reply.choices[0].message.content) == {"ships": 22}
        page = server.http.get("/").text
        for name in ("playground.css", "playground.js"):
            assert (ROOT / "fastdeploy_lite/entrypoints/playground/static" / name).read_text() in page
        assert "<math>" in server.http.post("/playground/render", json={"text": "$x$"}).text
    offline_text, package, has_torch = json.loads(run(python, "-c", OFFLINE))
    assert (offline_text, has_torch) == (text, torch) and Path(package).is_relative_to(home)


@pytest.mark.install
@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
@pytest.mark.parametrize("torch", [True, False], ids=["unlocked with torch", "locked without torch"])
def test_pip_installs_it(sources, source, torch):
    others = [TORCH] if torch else ["--no-deps", "-r", ROOT / "requirements/serve.lock"]
    # pip would otherwise reuse a wheel that it built from an earlier archive of this name.
    with environment("--no-cache-dir", sources[source], *others) as tools:
        assert_it_works(tools / "fastdeploy-lite", tools / "python", home=tools.parent, torch=torch)


@pytest.mark.install
def test_the_script_sets_up_a_fresh_clone(tmp_path):
    checkout = clone(tmp_path / "my café")
    python = checkout / ".venv/serve/bin/python"
    assert_it_works("my café/scripts/serve.sh", python, home=checkout, torch=False)
    assert not run("git", "status", "--porcelain", cwd=checkout)


@pytest.mark.install
def test_the_archives_hold_the_sources_and_nothing_else(sources):
    tracked = set(run("git", "ls-tree", "-r", "--name-only", "HEAD", cwd=ROOT).splitlines())
    with tarfile.open(sources["sdist"]) as sdist:
        names = {each.name.partition("/")[2] for each in sdist if each.isfile()}
    assert tracked - names == {".ci/run", ".gitignore"}
    assert {name for name in names - tracked if ".egg-info/" not in name} == {"PKG-INFO", "setup.cfg"}

    with zipfile.ZipFile(sources["wheel"]) as wheel:
        files = {name: wheel.read(name) for name in wheel.namelist() if ".dist-info/" not in name}
    library = f"fastdeploy_lite/model_executor/ops/fastdeploy_ops{sysconfig.get_config_var('EXT_SUFFIX')}"
    assert set(files) == {library} | {name for name in tracked if name.startswith("fastdeploy_lite/")}
    for folder in (f"{tempfile.gettempdir()}/", f"{sys.base_prefix}/"):
        assert folder.encode() not in files[library]
    python = f"cp{sysconfig.get_config_var('py_version_nodot')}"
    assert sources["wheel"].name.endswith(
        f"-{python}-{python}-{sysconfig.get_platform().replace('-', '_')}.whl"
    )


def test_the_lock_files_name_only_releases():
    locks = list(ROOT.glob("requirements/*.lock"))
    lines = [line for lock in locks for line in lock.read_text().splitlines()]
    assert locks and not [line for line in lines if not re.fullmatch(r"[\w.-]+==[\w.]+( ; [^/]+)?", line)]
