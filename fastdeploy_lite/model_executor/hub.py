"""Finds a model's folder, downloading it if need be."""

import logging
from contextlib import suppress
from pathlib import Path

from huggingface_hub import snapshot_download

from fastdeploy_lite.errors import StartupError, startup_step
from fastdeploy_lite.model_executor.loader import weight_files
from fastdeploy_lite.model_executor.models.families import read_model_config

logger = logging.getLogger(__name__)

DESCRIPTION_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]


def locate_model(model: str) -> Path:
    """A model that is already on disk needs no network."""
    path = Path(model).expanduser()
    if path.is_dir():
        return path
    if model.startswith((".", "/", "~")) or path.exists():
        raise StartupError(f"The model folder {model} does not exist, or is not a folder.")
    with startup_step(f"{model} is not a folder, and could not be downloaded"):
        with suppress(FileNotFoundError):
            folder = Path(snapshot_download(model, allow_patterns=DESCRIPTION_FILES, local_files_only=True))
            needed = [folder / "config.json", folder / "tokenizer_config.json", *weight_files(folder)]
            if all(file.exists() for file in needed):
                return folder
        folder = Path(snapshot_download(model, allow_patterns=DESCRIPTION_FILES, ignore_patterns="*/*"))
        read_model_config(folder)  # refuses an unknown model before its weights are fetched
        logger.info("Downloading %s", model)
        weights = [file.name for file in weight_files(folder)]
        return Path(snapshot_download(model, allow_patterns=weights, revision=folder.name))
