import pytest

from tests.support.cluster import node, router_for


@pytest.fixture(scope="module")
def prefill(thinking_model):
    with node(thinking_model, "prefill", "--max-model-len", 2048) as server:
        yield server


@pytest.fixture(scope="module")
def decode(thinking_model):
    with node(thinking_model, "decode", "--max-model-len", 2048) as server:
        yield server


@pytest.fixture(scope="module")
def router(prefill, decode):
    with router_for(prefill, decode) as client:
        yield client
