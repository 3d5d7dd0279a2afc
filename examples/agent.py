"""A small agent. It lets the model call a tool, and sends the result back until the model has an answer.

Serve a model that can call tools, and then run this:

    p2pkv serve ibm-granite/granite-3.1-1b-a400m-instruct
    python examples/agent.py [URL]
"""

import json
import os
import sys

from openai import OpenAI

MAX_TURNS = 5
WEATHER_TOOL = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Get the current weather in a city.",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
        "strict": True,  # the arguments then always satisfy the schema
    },
}


def get_weather(city: str) -> str:
    return f"It is 21 degrees and sunny in {city}."


url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:10001"
client = OpenAI(base_url=f"{url}/v1", api_key=os.environ.get("P2PKV_API_KEY", "none"))
model = client.models.list().data[0].id
messages = [{"role": "user", "content": "What is the weather in Paris?"}]

for _ in range(MAX_TURNS):
    reply = client.chat.completions.create(
        model=model, messages=messages, tools=[WEATHER_TOOL], temperature=0
    )
    usage = reply.usage
    print(f"[{usage.prompt_tokens_details.cached_tokens} of {usage.prompt_tokens} prompt tokens were reused]")
    message = reply.choices[0].message
    if not message.tool_calls:
        print(message.content)
        break
    messages.append(message)
    for call in message.tool_calls:
        result = get_weather(**json.loads(call.function.arguments))
        print(f"{call.function.name}({call.function.arguments}) gives: {result}")
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
else:
    sys.exit(f"The model has no answer after {MAX_TURNS} turns.")
