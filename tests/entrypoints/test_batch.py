import json
import subprocess

import psutil
import pytest

from fastdeploy_lite.entrypoints.batch.files import BatchFiles
from fastdeploy_lite.errors import StartupError
from tests.support.server import ROOT, user, wait_until

CHAT = "/v1/chat/completions"


def row(name, url=CHAT, **fields):
    body = {"messages": user(f"Name a city in {name}."), "max_tokens": 8, "temperature": 0} | fields
    return json.dumps({"custom_id": name, "method": "POST", "url": url, "body": body}, ensure_ascii=False)


def command(model, folder, *flags):
    files = ["-i", folder / "in.jsonl", "-o", folder / "out.jsonl"]
    return [ROOT / "scripts/run_batch.sh", *files, "--model", model, *flags]


def results(folder):
    return [json.loads(line) for line in (folder / "out.jsonl").read_bytes().splitlines()]


def test_bad_rows_get_errors_and_the_rest_get_the_server_s_replies(thinking_model, server, tmp_path):
    others = [
        {"custom_id": "text", "url": "/v1/completions", "body": {"prompt": "One, two,", "max_tokens": 2}},
        {"custom_id": "responses", "url": "/v1/responses", "body": {"input": "Hi", "max_output_tokens": 16}},
    ]
    good = [row("Perú", logprobs=True), *map(json.dumps, others), ""]
    bad = {
        '{"custom_id": "torn", "bo': "Batch format",
        row("hot", temperature=-1): "temperature",
        row("live", stream=True): "cannot stream",
        row("vectors", url="/v1/embeddings"): "/v1/embeddings",
        row("Perú"): "Line 1 has the same custom_id",
        row("regex", guided_regex="("): "guided_regex",
    }
    (tmp_path / "in.jsonl").write_text("\r\n".join([*good, *bad]), encoding="utf-8-sig")
    ran = subprocess.run(command(thinking_model, tmp_path), capture_output=True, text=True, check=True)
    assert ran.stdout.startswith("3 rows succeeded and 6 failed") and "9/9" in ran.stderr

    errors = {each["error"]["line"]: each for each in results(tmp_path) if each["error"]}
    for line, says in enumerate(bad.values(), 5):
        assert says in errors[line]["error"]["message"]
    assert (errors[6]["custom_id"], errors[6]["response"]["status_code"]) == ("hot", 400)
    bodies = {each["custom_id"]: each["response"]["body"] for each in results(tmp_path) if not each["error"]}
    assert (
        bodies["Perú"]["choices"]
        == server.http.post(CHAT, json=json.loads(good[0])["body"]).json()["choices"]
    )
    assert (bodies["text"]["object"], bodies["responses"]["object"]) == ("text_completion", "response")


def test_a_rerun_after_kills_loses_and_repeats_nothing(plain_model, tmp_path):
    names, target = [f"land {number}" for number in range(40)], tmp_path / "out.jsonl"
    rows = [row(name, max_tokens=16, ignore_eos=True) for name in names]
    (tmp_path / "in.jsonl").write_text("\n".join([row("hot", temperature=-1), *rows]))
    run, kept = command(plain_model, tmp_path, "--max-num-seqs", "1"), set()

    def has_more():
        return target.exists() and target.read_bytes().count(b"\n") > len(kept) + 2

    for victim in (lambda front: front.children()[0], lambda front: front):
        with subprocess.Popen(run, stderr=subprocess.PIPE, text=True) as process:
            wait_until(has_more, 300)
            victim(psutil.Process(process.pid)).kill()
            assert process.wait(30) == -9 or "again to resume" in process.stderr.read()
        kept |= {each["response"]["request_id"] for each in results(tmp_path) if not each["error"]}
    assert 2 < len(kept) < len(names)

    with target.open("ab") as file:
        file.write(b'{"id":"batch_req_12')
    (tmp_path / "in.jsonl").write_text("\n".join([*reversed(rows), row("hot")]))
    subprocess.run(run, check=True, capture_output=True)
    assert sorted(each["custom_id"] for each in results(tmp_path)) == sorted([*names, "hot"])
    assert kept < {each["response"]["request_id"] for each in results(tmp_path) if not each["error"]}


def test_a_file_with_anything_else_in_it_is_left_alone(tmp_path):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text(row("Chad"))
    with BatchFiles(source, target, "a") as files:
        files.write(json.dumps({"id": next(files.remaining()).id, "error": None}).encode(), failed=False)
        with pytest.raises(StartupError, match="Another run"):
            BatchFiles(source, target, "a")
    with BatchFiles(source, target, "a") as files:
        assert (files.done, list(files.remaining())) == (1, [])
    (notes := tmp_path / "notes.txt").write_text("my notes")
    for output, model in ((target, "b"), (source, "a"), (notes, "a")):
        before = output.read_bytes()
        with pytest.raises(StartupError, match="something other"):
            BatchFiles(source, output, model)
        assert output.read_bytes() == before
