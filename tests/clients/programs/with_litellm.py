import json
import os
import sys

import litellm

api, way = sys.argv[1:]
litellm.telemetry = False
model = {"chat": "openai/default", "responses": "openai/responses/default", "messages": "anthropic/default"}[
    api
]
base = os.environ["SERVER_URL"] + ("" if api == "messages" else "/v1")
city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
tools = [{"type": "function", "function": {"name": "weather", "parameters": city}}]
messages = []


def ask(message):
    messages.append(message)
    streams = way == "streamed"
    reply = litellm.completion(
        model, messages, tools=tools, stream=streams, api_base=base, api_key=os.environ["SERVER_KEY"]
    )
    reply = litellm.stream_chunk_builder(list(reply)) if streams else reply
    messages.append(reply.choices[0].message)
    return messages[-1]


try:
    (call,) = ask({"role": "user", "content": "Weather? " * (20000 if way == "overflow" else 1)}).tool_calls
except litellm.ContextWindowExceededError:
    print("ContextWindowExceededError")
    sys.exit()
result = f"{json.loads(call.function.arguments)['city']} has sleet"
first = ask({"role": "tool", "tool_call_id": call.id, "content": result})
print(json.dumps([first.content, ask({"role": "user", "content": "And now?"}).content]))
