"""On a GPU host there is no Paddle, client or hub, so fixtures import those only when they are used."""

from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, settings

from fastdeploy_lite.model_executor.ops.native import NativeOps
from tests.gpu.c_device import CDevice, library_for, names

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")

CPU_TARGETS = ["avx512_bf16", "avx2", "portable"]


def pytest_addoption(parser):
    parser.addoption("--kernels", help="test only these, without Paddle: cuda, emulated or CPU targets (a,b)")


def pytest_generate_tests(metafunc):
    only = metafunc.config.getoption("kernels")
    every = only.split(",") if only else [*CPU_TARGETS, "emulated"]
    on_cpu = [name for name in every if name in CPU_TARGETS] or ["portable"]
    for fixture, targets in (("device", every), ("cpu_device", on_cpu)):
        if fixture in metafunc.fixturenames:
            metafunc.parametrize(fixture, targets, indirect=True)


def make_device(config, target):
    if target not in CPU_TARGETS:
        return CDevice(target)
    if config.getoption("kernels"):
        kind, available = CDevice, names(library_for(target).fd_target_name)
    else:
        from fastdeploy_lite.model_executor.ops.paddle_device import PaddleDevice, cpu_targets

        kind, available = PaddleDevice, cpu_targets()
    if target not in available:
        pytest.skip(f"this processor cannot run {target}")
    device = kind(target)
    device.kernels.use_threads(3)
    return device


@pytest.fixture
def cpu_device(request):
    return make_device(request.config, request.param)


@pytest.fixture
def device(request):
    return make_device(request.config, request.param)


@pytest.fixture(scope="session")
def gpu_name(request):
    return request.config.getoption("kernels") or "emulated"


@pytest.fixture
def reference(request):
    """Without Paddle, the portable CPU kernels stand in: these tests hold them to the Paddle reference."""
    if request.config.getoption("kernels"):
        return NativeOps(CDevice("portable"), max_rows=700, max_picks=128)
    from fastdeploy_lite.model_executor.ops.reference import ReferenceOps

    return ReferenceOps(make_device(request.config, "portable"))


@pytest.fixture
def eager_drafts(monkeypatch):
    """As if a pass cost the same for any number of rows and drafting were free, whatever the clock says."""
    from fastdeploy_lite.spec_decode.estimates import Curve
    from fastdeploy_lite.spec_decode.speculator import Speculator

    def fixed(seconds):
        curve = Curve((rows, seconds) for rows in range(1, 100))
        return SimpleNamespace(known=lambda _: curve, record=lambda *_: None)

    build = Speculator.__init__

    def eager(speculator, runner, guides):
        build(speculator, runner, guides)
        speculator._costs, speculator._draft_costs = fixed(1), fixed(0)
        speculator._ledger.record = lambda *_: None
        if runner.weights.draft_loader:
            runner.weights.draft_loader.join()

    monkeypatch.setattr(Speculator, "__init__", eager)


@pytest.fixture(scope="session")
def plain_model():
    from tests.support.models import PLAIN_MODEL, locate_model

    return locate_model(PLAIN_MODEL)


@pytest.fixture(scope="session")
def thinking_model(tmp_path_factory):
    from tests.support.models import write_thinking_model

    return write_thinking_model(tmp_path_factory.mktemp("thinking model é"))


@pytest.fixture(scope="session")
def hybrid_model(tmp_path_factory, thinking_model):
    from tests.support.hybrid import write_hybrid_model

    return write_hybrid_model(tmp_path_factory.mktemp("hybrid"), thinking_model)


@pytest.fixture(scope="session")
def server(thinking_model):
    from tests.support.server import Server

    with Server(thinking_model, "--served-model-name", "thinker", "--max-model-len", 2048) as server:
        yield server
