"""Each program in programs/ calls a tool, asks a second question, and prints its two answers."""

import json
import re
import shutil
from pathlib import Path

import pytest

from tests.support.environments import environment, node_environment
from tests.support.relay import ANSWER

pytestmark = pytest.mark.clients

PROGRAMS = Path(__file__).parent / "programs"
PATHS = {"chat": "/v1/chat/completions", "messages": "/v1/messages"}
OFFLINE = {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
}
each_way = pytest.mark.parametrize("way", ["whole", "streamed"])


@pytest.fixture(scope="module")
def litellm():
    with environment("litellm==1.116.0", "openai==3.79.0") as tools:
        yield tools / "python", PROGRAMS / "with_litellm.py"


@pytest.fixture(scope="module")
def agents_sdk():
    with environment("openai-agents==0.30.0", "openai==3.79.0") as tools:
        yield tools / "python", PROGRAMS / "with_agents_sdk.py"


@pytest.fixture(scope="module")
def langchain():
    packages = "langchain==1.7.1", "langchain-openai==1.8.11", "langchain-anthropic==1.9.3"
    with environment(*packages, "langchain-core==1.9.9", "openai==3.79.0", "anthropic==2.25.0") as tools:
        yield tools / "python", PROGRAMS / "with_langchain.py"


@pytest.fixture(scope="module")
def ai_sdk():
    packages = "ai@6.0.357", "@ai-sdk/openai@3.0.150", "@ai-sdk/anthropic@3.0.150", "zod@4.7.3"
    with node_environment(*packages) as folder:
        yield "node", shutil.copy(PROGRAMS / "with_ai_sdk.mjs", folder)


@pytest.fixture
def converse(run_client, relay, long_server):
    def converse(program, api, way):
        """Returns the body of the last request."""
        relay.plan_call("weather", {"city": "Oslo"})
        output = run_client(*program, api, way, **OFFLINE)
        assert json.loads(output.splitlines()[-1]) == [ANSWER, ANSWER]
        path = PATHS.get(api, "/v1/responses")
        assert [(each.path, each.status) for each in relay.exchanges] == [(path, 200)] * 3
        assert "Oslo has sleet" in json.dumps(relay.exchanges[1].body)
        *_, second, third = map(int, re.findall(r"(\d+) prompt tokens", long_server.log))
        assert third > second
        return relay.exchanges[-1].body

    return converse


@each_way
@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
def test_litellm(converse, litellm, api, way):
    converse(litellm, api, way)


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
def test_litellm_recognises_an_overflow(run_client, litellm, api):
    assert run_client(*litellm, api, "overflow", **OFFLINE).split()[-1] == "ContextWindowExceededError"


@each_way
@pytest.mark.parametrize("api", ["chat", "responses", "stored"])
def test_agents_sdk(converse, agents_sdk, api, way):
    assert ("previous_response_id" in converse(agents_sdk, api, way)) == (api == "stored")


@each_way
@pytest.mark.parametrize("api", ["chat", "responses", "stored", "messages"])
def test_langchain(converse, langchain, api, way):
    assert ("previous_response_id" in converse(langchain, api, way)) == (api == "stored")


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
def test_langchain_recognises_an_overflow(run_client, langchain, api):
    assert run_client(*langchain, api, "overflow", **OFFLINE).split()[-1] == "ContextOverflowError"


@each_way
@pytest.mark.parametrize("api", ["chat", "responses", "stored", "messages"])
def test_ai_sdk(converse, ai_sdk, api, way):
    assert ("item_reference" in json.dumps(converse(ai_sdk, api, way))) == (api == "stored")
