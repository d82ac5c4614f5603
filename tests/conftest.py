import pytest
from hypothesis import settings

from fastdeploy_lite.model_executor.hub import locate_model
from fastdeploy_lite.model_executor.ops.paddle_device import PaddleDevice, load_targets
from tests.support.models import PLAIN_MODEL, write_thinking_model
from tests.support.server import Server

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def plain_model():
    return locate_model(PLAIN_MODEL)


@pytest.fixture(scope="session")
def thinking_model(tmp_path_factory):
    return write_thinking_model(tmp_path_factory.mktemp("thinking model é"))


@pytest.fixture(scope="session")
def server(thinking_model):
    with Server(thinking_model, "--served-model-name", "thinker", "--max-model-len", 2048) as server:
        yield server


@pytest.fixture(params=["avx512_bf16", "avx2", "portable"])
def device(request):
    if request.param not in load_targets():
        pytest.skip(f"this processor cannot run {request.param}")
    device = PaddleDevice(request.param)
    device.kernels.use_threads(3)
    return device
