"""The disturbances. Each is built before anything is timed, and says what its own client got."""

import json
import select
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPResponse
from typing import Any

from p2pkv.bench.isolation.model import LONG_TOKEN, OVERFLOWING_TOKEN
from p2pkv.bench.models import fresh_prompt
from p2pkv.net.addresses import LOOPBACK

TIMEOUT_S = 300


@dataclass(frozen=True)
class Case:
    send: Callable[[int], str]  # takes the proxy's port
    body_bytes: int = 0
    broken_output: bool = False  # the daemons' stdout is a full disk, and nobody reads their stderr


def _encode(**fields: Any) -> bytes:
    return json.dumps(fields, separators=(",", ":")).encode()


def _request(port: int, body: bytes, route: str = "/v1/completions") -> HTTPConnection:
    connection = HTTPConnection(LOOPBACK, port, timeout=TIMEOUT_S)
    connection.request("POST", route, body)
    return connection


def _post(port: int, body: bytes, route: str = "/v1/completions") -> str:
    with closing(_request(port, body, route)) as connection:
        response = connection.getresponse()
        while response.read(1 << 20):
            pass
        return str(response.status)


def _one_body(route: str = "/v1/completions", **fields: Any) -> Case:
    body = _encode(**fields)
    return Case(lambda port: _post(port, body, route), len(body))


def _long_header() -> Case:
    head = b"GET /v1/models HTTP/1.1\r\nX-Long: " + b"a" * (100 << 20) + b"\r\n\r\n"

    def send(port: int) -> str:
        with socket.create_connection((LOOPBACK, port), TIMEOUT_S) as connection:
            connection.sendall(head)
            with HTTPResponse(connection) as response:
                response.begin()
                return str(response.status)

    return Case(send, len(head))


def _half_sent_requests(port: int) -> str:
    with ExitStack() as stack:
        for _ in range(900):
            connection = stack.enter_context(socket.create_connection((LOOPBACK, port), TIMEOUT_S))
            connection.sendall(b"POST /v1/completions HTTP/1.1\r\nContent-Length: 100\r\n\r\n{")
        return connection.makefile().readline().split()[1]


def _abandoned_prompts() -> Case:
    body = _encode(prompt=[fresh_prompt(1000) for _ in range(2048)], stream=True)

    def send(port: int) -> str:
        with closing(_request(port, body)) as connection:
            return f"{connection.getresponse().status}, and hung up"

    return Case(send, len(body))


def _schema(name: str, properties: int) -> bytes:
    pattern = {"type": "string", "pattern": "^([a-z]{1,40}[0-9]?){1,30}$", "maxLength": 900}
    schema = {"type": "object", "properties": {f"{name}{index}": pattern for index in range(properties)}}
    return _encode(prompt="a", max_tokens=1, structured_outputs={"json": schema})


def _abandoned_schemas() -> Case:
    bodies = [_schema(name, 1990) for name in "abcdefgh"]
    small = _encode(prompt="a", max_tokens=1, structured_outputs={"json": {"type": "boolean"}})

    def send(port: int) -> str:
        with ExitStack() as stack:
            sockets = [stack.enter_context(closing(_request(port, body))).sock for body in bodies]
            time.sleep(1)
            answered, _, _ = select.select(sockets, [], [], 0)
        return f"{len(bodies) - len(answered)} hung up; then a small schema: {_post(port, small)}"

    return Case(send, sum(map(len, bodies)))


def _overflow(port: int) -> str:
    system_prompt = fresh_prompt(64)
    failed = _post(port, _encode(prompt=[*system_prompt, OVERFLOWING_TOKEN, 10]))
    following = _post(port, _encode(prompt=[*system_prompt, 10], temperature=0))
    return f"{failed}; then the same system prompt: {following}"


def _fill_the_log(port: int) -> str:
    """A pipe holds 64 KiB, and each request logs a line on the proxy and on a worker."""
    statuses = {_post(port, _encode(prompt=[10], max_tokens=1)) for _ in range(600)}
    return ", ".join(sorted(statuses))


CASES: dict[str, Callable[[], Case]] = {
    "strings-in-prompt": lambda: _one_body(prompt=[["a"] * 1_750_000]),
    "objects-in-metadata": lambda: _one_body(prompt="a", metadata={"a": [{}] * 5_000_000}),
    "too-many-token-ids": lambda: _one_body(prompt=[1000] * 2_000_000),
    "too-long-text": lambda: _one_body(prompt="a b " * 4_000_000),
    "too-long-to-tokenize": lambda: _one_body("/tokenize", prompt="a,1." * 780_000),
    "long-header": _long_header,
    "half-sent-requests": lambda: Case(_half_sent_requests),
    "empty-messages": lambda: _one_body("/v1/chat/completions", messages=[{"role": "assistant"}] * 790_000),
    "echo": lambda: _one_body(prompt=fresh_prompt(1500), echo=True, logprobs=20, n=128, max_tokens=1),
    "abandoned-prompts": _abandoned_prompts,
    "many-samples": lambda: _one_body(prompt="a", n=127, max_tokens=16, logit_bias={LONG_TOKEN: 100}),
    "ambiguous-grammar": lambda: _one_body(
        prompt="a",
        n=127,
        max_tokens=64,
        logit_bias={LONG_TOKEN: 100},
        structured_outputs={"grammar": "start: s\ns: s s | C\nC: /./"},
    ),
    "abandoned-schemas": _abandoned_schemas,
    "overflow": lambda: Case(_overflow),
    "broken-log": lambda: Case(_fill_the_log, broken_output=True),
}
