"""Fresh environments, for the opt-in tests."""

import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

TORCH = "torch==2.13.0"


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    return result.stdout


@contextmanager
def environment(*pip_arguments):
    """Yields its bin folder. It takes gigabytes, so it goes at once."""
    with tempfile.TemporaryDirectory() as folder:
        run(sys.executable, "-m", "venv", folder)
        run(Path(folder, "bin/pip"), "install", *pip_arguments)
        yield Path(folder, "bin")


@contextmanager
def node_environment(*packages):
    """Yields the folder that has its node_modules."""
    with tempfile.TemporaryDirectory() as folder:
        run(
            "npm", "install", "--prefix", folder, "--no-audit", "--no-fund", "--no-update-notifier", *packages
        )
        yield Path(folder)
