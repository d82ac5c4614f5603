"""Finds a model's folder, downloading it if need be."""

import logging
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from pathlib import Path

from huggingface_hub import model_info, snapshot_download

from fastdeploy_lite.errors import StartupError, startup_step
from fastdeploy_lite.model_executor.loader import weight_files
from fastdeploy_lite.model_executor.models.families import read_model_config

logger = logging.getLogger(__name__)

DESCRIPTION_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]


def _refuse_other_kinds(model: str, files: Collection[str]) -> None:
    if "config.json" not in files and "adapter_config.json" in files:
        raise StartupError(
            f"{model} is an adapter, such as a LoRA, and not a whole model. "
            "Merge it into its base model; see docs/models.md."
        )
    kinds = {Path(file).suffix.lower() for file in files}
    if ".gguf" in kinds and ".safetensors" not in kinds:
        raise StartupError(
            f"{model} is in llama.cpp's GGUF format. Name the safetensors model that it was made from, "
            "with --quantization wint8 or wint4 if it must be small."
        )


def locate_model(model: str, revision: str | None = None) -> Path:
    """A model that is already on disk needs no network."""
    path = Path(model).expanduser()
    _refuse_other_kinds(model, [file.name for file in path.glob("*")] or [model])
    if path.is_dir():
        if revision:
            raise StartupError(f"--revision is for a Hugging Face model, and {model} is a folder.")
        return path
    if model.startswith((".", "/", "~")) or path.exists():
        raise StartupError(f"The model folder {model} does not exist, or is not a folder.")
    name = f"{model} at the revision {revision}" if revision else model
    with startup_step(f"{name} is not a folder, and could not be downloaded"):
        describe = partial(snapshot_download, model, revision=revision, allow_patterns=DESCRIPTION_FILES)
        with suppress(FileNotFoundError):
            folder = Path(describe(local_files_only=True))
            needed = [folder / "config.json", folder / "tokenizer_config.json", *weight_files(folder)]
            if all(file.exists() for file in needed):
                return folder
        _refuse_other_kinds(
            model, [file.rfilename for file in model_info(model, revision=revision).siblings or ()]
        )
        folder = Path(describe(ignore_patterns="*/*"))
        read_model_config(folder)  # refuses an unknown model before its weights are fetched
        logger.info("Downloading %s", model)
        weights = [file.name for file in weight_files(folder)]
        return Path(snapshot_download(model, allow_patterns=weights, revision=folder.name))
