import asyncio
import json
import os
import sys

import agents
from openai import AsyncOpenAI

api, way = sys.argv[1:]
client = AsyncOpenAI(base_url=f"{os.environ['SERVER_URL']}/v1", api_key=os.environ["SERVER_KEY"])


@agents.function_tool
def weather(city: str) -> str:
    """A forecast."""
    return f"{city} has sleet"


if api == "chat":
    model, tools = agents.OpenAIChatCompletionsModel("default", client), [weather]
else:
    model, tools = agents.OpenAIResponsesModel("default", client), [weather, agents.WebSearchTool()]
agent = agents.Agent(name="Forecaster", instructions="Be brief.", model=model, tools=tools)


async def ask(question, **options):
    if way == "whole":
        return await agents.Runner.run(agent, question, **options)
    result = agents.Runner.run_streamed(agent, question, **options)
    async for _ in result.stream_events():
        pass
    return result


async def main():
    first = await ask("Weather?", auto_previous_response_id=api == "stored")
    if api == "stored":
        second = await ask("And now?", previous_response_id=first.last_response_id)
    else:
        second = await ask([*first.to_input_list(), {"role": "user", "content": "And now?"}])
    print(json.dumps([first.final_output, second.final_output]))


asyncio.run(main())
