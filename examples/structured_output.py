"""Get JSON that fits a schema, and then an answer that is one of two given words.

p2pkv serve
python examples/structured_output.py [http://127.0.0.1:10001]
"""

import os
import sys
from typing import Literal

from openai import OpenAI
from pydantic import BaseModel, Field


class City(BaseModel):
    name: str = Field(max_length=24)
    continent: Literal["Africa", "America", "Asia", "Europe", "Oceania"]
    is_capital: bool


url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:10001"
client = OpenAI(base_url=f"{url}/v1", api_key=os.environ.get("P2PKV_API_KEY", "none"))
model = client.models.list().data[0].id

completion = client.chat.completions.parse(
    model=model,
    messages=[{"role": "user", "content": "Describe the capital of France in JSON."}],
    temperature=0,
    response_format=City,
)
print(repr(completion.choices[0].message.parsed))

completion = client.chat.completions.create(
    model=model,
    messages=[{"role": "user", "content": "Is this review positive or negative? 'I loved every page.'"}],
    temperature=0,
    extra_body={"structured_outputs": {"choice": ["positive", "negative"]}},
)
print(completion.choices[0].message.content)
