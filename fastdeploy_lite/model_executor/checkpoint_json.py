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


def read_generation_config(folder: Path) -> Json:
    """Without a file of their own, these settings are in config.json, or in its part for the decoder."""
    if (path := folder / "generation_config.json").exists():
        return read_json(path)
    path = folder / "config.json"
    whole = read_json(path)
    with startup_step(f"Cannot read {path}"):
        return without_nulls(whole.get("text_config", {})) | whole
