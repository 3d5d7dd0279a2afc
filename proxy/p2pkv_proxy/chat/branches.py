"""Finds where later prompts will part from a chat's prompt, by rendering some of them.

Full attention can be resumed at any block. A recurrent state or a sliding window can be resumed only where a
worker has kept one, and the worker cannot tell from the tokens alone where that will be of use.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile

from p2pkv_proxy.chat.history import is_system
from p2pkv_proxy.core.errors import ApiError
from p2pkv_proxy.generation.request import Conversation

_OTHER_TEXT = "\ue000"  # a character for private use, with which no real message begins


def find_branches(
    render: Callable[[Conversation], str], conversation: Conversation, prompt: str
) -> list[int]:
    """Offsets into `prompt`, which is the rendered conversation."""
    offsets = []
    for later in _later_conversations(replace(conversation, continue_final_message=False)):
        with suppress(ApiError):  # a client could not send what the template refuses
            offsets.append(_common_length(prompt, render(later)))
    return offsets


def _later_conversations(conversation: Conversation) -> Iterator[Conversation]:
    messages = conversation.messages
    question = {"role": "user", "content": _OTHER_TEXT}
    answer = {"role": "assistant", "content": _OTHER_TEXT}
    # Another conversation, under the same system prompt and tools.
    yield replace(conversation, messages=[*takewhile(is_system, messages), question])
    # The user's next turn. Many templates then drop all reasoning since the user's last one.
    yield replace(conversation, messages=[*messages, answer, question])
    if messages[-1]["role"] == "tool":
        # An agent's next step keeps the history, but may write the start of this reply differently.
        yield replace(conversation, add_generation_prompt=False)


def _common_length(first: str, second: str) -> int:
    """A loop over the characters would take a long prompt 20 ms."""
    return bisect_left(range(len(second)), True, key=lambda index: not first.startswith(second[: index + 1]))
