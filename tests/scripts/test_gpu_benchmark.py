import re
import subprocess
import sys

from tests.support.server import ROOT


def test_it_runs_on_cpu_kernels_so_that_no_gpu_time_is_lost_to_it():
    command = [sys.executable, "-m", "tests.gpu.benchmark", "portable", "--no-peer"]
    report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert report.returncode == 0, report.stderr[-2000:]
    models = report.stdout.split("a tiny ")[1:]
    assert [len(re.findall(r"[1-9][\d,]* tokens/s", rows)) for rows in models] == [6, 6]
