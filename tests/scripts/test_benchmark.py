import subprocess
import sys

from benchmark_client import Stream, decode_rate
from benchmark_workloads import ROWS
from tests.support.server import ROOT


def test_the_decode_rate_counts_only_the_time_when_all_streams_run():
    early, late = Stream(0, [1, 2, 3, 4, 5], 9, 5), Stream(0, [3, 4, 5, 6], 9, 8)
    assert decode_rate([early, late]) == (2 + 2 * 2) / 2


def test_every_row_runs_against_a_server(server, tmp_path):
    prompts = tmp_path / "prompts.jsonl"
    prompts.write_bytes(b'\xef\xbb\xbf{"question": "What is 2 + 2?"}\r\n\r\n{"prompt": "Name a colour."}\r\n')
    sizes = ["--repeats=1", "--tokens=40", "--streams=2", "--prefill-words=40", "--context-words=40"]
    sizes += ["--turns=1", "--choices=2"]
    command = [
        sys.executable,
        ROOT / "scripts/benchmark.py",
        f"a={server.url}",
        f"b={server.url}/v1",
        "--prompts",
        prompts,
    ]
    report = subprocess.run(
        [*command, *sizes, "--rows", *ROWS], capture_output=True, text=True, check=True
    ).stdout
    assert (
        all(f"| {row} | {name} |" in report for row in ROWS for name in "ab") and "Peak memory of a" in report
    )
