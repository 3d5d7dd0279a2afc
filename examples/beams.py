"""Run a beam search of width 4, and print each beam with its score.

p2pkv serve
python examples/beams.py [http://127.0.0.1:10001]
"""

import os
import sys

from openai import OpenAI

url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:10001"
client = OpenAI(base_url=f"{url}/v1", api_key=os.environ.get("P2PKV_API_KEY", "none"))

completion = client.chat.completions.create(
    model=client.models.list().data[0].id,
    messages=[{"role": "user", "content": "What is the best thing about mornings?"}],
    n=4,
    max_completion_tokens=24,
    stop=["."],
    extra_body={"use_beam_search": True, "length_penalty": 1.0},
)
for beam in completion.choices:  # the best comes first
    print(f"{beam.beam_score:7.3f}  {beam.finish_reason:<6}  {beam.message.content!r}")
