"""Get JSON that fits a schema, and then one of a few words.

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
ask = {"model": client.models.list().data[0].id, "temperature": 0}

messages = [{"role": "user", "content": "Describe the capital of France in JSON."}]
completion = client.chat.completions.parse(**ask, messages=messages, response_format=City)
print(repr(completion.choices[0].message.parsed))

messages = [{"role": "user", "content": "Is this review positive or negative? 'I loved every page.'"}]
choice = {"structured_outputs": {"choice": ["positive", "negative"]}}
print(client.chat.completions.create(**ask, messages=messages, extra_body=choice).choices[0].message.content)
