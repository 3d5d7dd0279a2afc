"""`--only agents`: what tools and reasoning cost the proxy.

The replies are in Qwen3's format: reasoning, some text, and a call with one long argument.
"""

import asyncio
import json
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from p2pkv.bench import client, daemons, models
from p2pkv.bench.engine import proxy
from p2pkv.bench.report import Row, against
from p2pkv.net.addresses import free_ports, raise_descriptor_limit
from p2pkv_proxy.chat.parser import ReplyParser
from p2pkv_proxy.chat.template import ChatTemplate
from p2pkv_proxy.generation.request import Conversation, Tool
from p2pkv_proxy.text.tokenizer import Tokenizer

SHORT_OUTPUT = 3000
LONG_OUTPUT = 30_000
PACED_TOKENS_PER_S = 30_000  # about what bare uvicorn sends with one token in each event

_TEMPLATE = "{# <think> <tool_call> #}{{ tools }}{{ messages }}"
_TOOL = {"type": "function", "function": {"name": "write"}}
_MESSAGES = [{"role": "user", "content": "w1"}]
_CALL_START = '{"name": "write", "arguments": {"text": "'
_MARKERS = ["<think>", "</think>", "<tool_call>", _CALL_START, '"}}', "</tool_call>"]


def measure() -> list[Row]:
    with _model() as model:
        return _parsing_rows(model) + _streaming_rows(model)


def _reply(num_tokens: int, word: str) -> list[str]:
    """Each token's text."""
    think, end_think, tool_call, call_start, *call_end = _MARKERS
    third = [word] * ((num_tokens - len(_MARKERS)) // 3)
    rest = [word] * ((num_tokens - len(_MARKERS)) % 3)
    return [think, *third, end_think, *third, *rest, tool_call, call_start, *third, *call_end]


@contextmanager
def _model() -> Iterator[Path]:
    """Its first tokens are the markers, and the next is a word."""
    with models.dummy_model(**models.TINY) as folder:
        words = [*_MARKERS, "w1"]
        vocab = {word: token for token, word in enumerate(words)}
        backend = {"added_tokens": [], "model": {"type": "WordLevel", "vocab": vocab, "unk_token": "w1"}}
        (folder / "tokenizer.json").write_text(json.dumps(backend))
        (folder / "chat_template.jinja").write_text(_TEMPLATE)
        yield folder


def _parsing_rows(model: Path) -> list[Row]:
    """With a tag in every token, none can go past the parser's regexes."""
    chat = ChatTemplate(Tokenizer(model).pretrained)
    conversation = Conversation(messages=[*_MESSAGES], tools=[Tool("write", {}, False, _TOOL)])
    syntax = chat.plan_reply(conversation, chat.render(conversation), answer=None).syntax
    assert syntax

    def microseconds_per_token(num_tokens: int, word: str) -> float:
        texts = _reply(num_tokens, word)
        parser = ReplyParser(syntax)
        started_at = time.process_time()
        for text in texts:
            parser.add_token(text)
            parser.take_events()
        parser.finish()
        assert parser.num_calls == 1
        return 1e6 * (time.process_time() - started_at) / num_tokens

    rows = []
    for description, word in ("words", " word"), ("tags", " <b>"):
        long_us = min(microseconds_per_token(LONG_OUTPUT, word) for _ in range(5))
        short_us = min(microseconds_per_token(SHORT_OUTPUT, word) for _ in range(5))
        work = f"parsing {LONG_OUTPUT} tokens of {description}"
        rows.append(against(work, long_us, f"{SHORT_OUTPUT} tokens", short_us, "us/token"))
    return rows


def _streaming_rows(model: Path) -> list[Row]:
    """The same tokens go through the same proxy, as a plain chat and as one with tools."""
    raise_descriptor_limit()
    script = [[*_MARKERS, "w1"].index(text) for text in _reply(proxy.NUM_TOKENS, "w1")]
    rows = []
    for pace, step_s in ("flat out", 0.0), ("paced", proxy.NUM_STREAMS / PACED_TOKENS_PER_S):
        (control_port,) = free_ports(1)
        with (
            proxy.run_in_process(partial(proxy.mock_worker, step_s, script), control_port),
            daemons.running("proxy", model, control_port=control_port) as port,
        ):
            plain = _rate_of(port, {})
            with_tools = _rate_of(port, {"tools": [_TOOL]})
            plain_rates, rates = zip(*[(plain(), with_tools()) for _ in range(5)], strict=True)
        work = f"proxy with tools and reasoning, {proxy.NUM_STREAMS} streams, {pace}"
        rows.append(
            against(work, statistics.median(rates), "plain chat", statistics.median(plain_rates), "tokens/s")
        )
    return rows


def _rate_of(port: int, fields: dict[str, object]) -> Callable[[], float]:
    async def send_all() -> list[client.Stream]:
        body = {"messages": _MESSAGES, **fields}
        send = partial(client.stream_from, port, "/v1/chat/completions", body, proxy.NUM_TOKENS)
        return await asyncio.gather(*(send() for _ in range(proxy.NUM_STREAMS)))

    return lambda: proxy.rate_of(send_all()).tokens_per_s
