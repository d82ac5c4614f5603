"""Reads a checkpoint's JSON files, in which a null means that an entry is not set."""

import json
from pathlib import Path
from typing import Any

from fastdeploy_lite.errors import startup_step

Json = dict[str, Any]


def without_nulls(entries: Json) -> Json:
    return {name: value for name, value in entries.items() if value is not None}


def read_json(path: Path) -> Json:
    """The entries of a checkpoint's JSON file that are not null."""
    with startup_step(f"Cannot read {path}"):
        return without_nulls(json.loads(path.read_bytes()))
