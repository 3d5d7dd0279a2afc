"""Which bodies are prepared on the event loop, where a long one would stall every stream."""

import asyncio
import json
import threading

import pytest

from p2pkv_proxy.app.intake import Intake


@pytest.mark.parametrize(
    ("prompt", "is_inline"),
    [
        ("a short text", True),
        ([100_000] * 1500, True),
        ([100_000] * 3000, False),
        ("1, " * 3000, False),
        ('"' + "a" * 3000, False),
        ('"\\' * 1000, False),
    ],
    ids=["short text", "token ids", "many token ids", "numbers as text", "an escaped quote", "only escapes"],
)
def test_only_little_text_is_prepared_on_the_event_loop(prompt, is_inline):
    thread = asyncio.run(Intake().run(threading.current_thread, json.dumps({"prompt": prompt}).encode()))
    assert (thread is threading.current_thread()) == is_inline
