import json
import os
import sys

from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_core.exceptions import ContextOverflowError
from langchain_openai import ChatOpenAI

api, way = sys.argv[1:]
url = os.environ["SERVER_URL"]
common = {"model": "default", "api_key": os.environ["SERVER_KEY"], "streaming": way == "streamed"}
if api == "messages":
    model = ChatAnthropic(base_url=url, thinking={"type": "enabled", "budget_tokens": 3}, **common)
else:
    model = ChatOpenAI(
        base_url=f"{url}/v1",
        use_responses_api=api != "chat",
        use_previous_response_id=api == "stored",
        **common,
    )


def weather(city: str) -> str:
    """A forecast."""
    return f"{city} has sleet"


agent = create_agent(model, [weather], system_prompt="Be brief.")
try:
    first = agent.invoke({"messages": [("user", "Weather? " * (20000 if way == "overflow" else 1))]})[
        "messages"
    ]
except ContextOverflowError:
    print("ContextOverflowError")
    sys.exit()
second = agent.invoke({"messages": [*first, ("user", "And now?")]})["messages"]
print(json.dumps([first[-1].text, second[-1].text]))
