"""Stream a chat with the `openai` SDK.

p2pkv serve
python examples/openai_client.py [http://127.0.0.1:10001]
"""

import os
import sys

from openai import OpenAI

url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:10001"
client = OpenAI(base_url=f"{url}/v1", api_key=os.environ.get("P2PKV_API_KEY", "none"))

events = client.chat.completions.create(
    model=client.models.list().data[0].id,
    messages=[{"role": "user", "content": "Why is the sky blue?"}],
    max_completion_tokens=64,
    stream=True,
    stream_options={"include_usage": True},
)
for event in events:
    if event.choices:
        print(event.choices[0].delta.content, end="", flush=True)
    else:
        print(f"\n\n{event.usage.prompt_tokens} tokens in, {event.usage.completion_tokens} out")
