import io

import pytest
import skimage.data
from PIL import Image

from tests.support.models import copy_model, edit_json, locate_model
from tests.support.server import Server


@pytest.fixture(scope="session")
def cat():
    """A photograph, as PNG."""
    file = io.BytesIO()
    Image.fromarray(skimage.data.chelsea()).save(file, "PNG")
    return file.getvalue()


@pytest.fixture(scope="session")
def guarded_vision(tmp_path_factory):
    """SmolVLM on one tile, with the key "sesame"."""
    source = locate_model("HuggingFaceTB/SmolVLM-256M-Instruct")
    folder = copy_model(source, tmp_path_factory.mktemp("one tile"))
    edit_json(folder / "preprocessor_config.json", size={"longest_edge": 512})
    with Server(folder, "--api-key", "sesame", "--max-model-len", 1024, "--max-concurrency", 1) as server:
        yield server
