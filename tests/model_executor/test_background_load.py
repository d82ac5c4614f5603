import numpy as np
from safetensors.numpy import save_file

from fastdeploy_lite.model_executor.loader import Checkpoint
from fastdeploy_lite.worker.background_load import load_in_background


def test_weights_that_are_overwritten_cost_only_the_draft_model(tmp_path, caplog):
    file, size, read = tmp_path / "model.safetensors", 2**16, []
    save_file({name: np.ones(size, np.uint16) for name in "ab"}, file)
    checkpoint = Checkpoint(tmp_path)

    def load():
        first = checkpoint.bf16("a", size)
        file.write_bytes(b"")
        read.append(int(first.sum()))  # a mapping would be killed here
        read.append(checkpoint.bf16("b", size))

    load_in_background(checkpoint, load).join()
    assert read == [size] and "was changed while it was being read" in caplog.text
