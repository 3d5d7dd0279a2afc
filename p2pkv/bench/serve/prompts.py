"""The forms that a request's prompt can take."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

Json = dict[str, Any]
Message = dict[str, str]


class AnyPrompt(Protocol):
    @property
    def num_tokens(self) -> int:
        """By the client's tokenizer. The results prefer the server's count."""

    @property
    def num_output_tokens(self) -> int: ...

    def body(self, is_chat: bool) -> Json:
        """The field of the request that holds the prompt."""


@dataclass(frozen=True, slots=True)
class Prompt:
    """A text, which every server accepts on either route."""

    text: str
    num_tokens: int
    num_output_tokens: int

    def body(self, is_chat: bool) -> Json:
        if is_chat:
            return {"messages": [{"role": "user", "content": self.text}]}
        return {"prompt": self.text}


@dataclass(frozen=True, slots=True)
class TokenPrompt:
    """Token ids. They are kept in pieces, so that a conversation's turns share its history in memory."""

    pieces: tuple[Sequence[int], ...]
    num_output_tokens: int

    @property
    def num_tokens(self) -> int:
        return sum(map(len, self.pieces))

    @property
    def token_ids(self) -> list[int]:
        return list(itertools.chain.from_iterable(self.pieces))

    def body(self, is_chat: bool) -> Json:
        return {"prompt": self.token_ids}


@dataclass(frozen=True, slots=True)
class ChatPrompt:
    messages: tuple[Message, ...]
    num_tokens: int
    num_output_tokens: int

    def body(self, is_chat: bool) -> Json:
        return {"messages": self.messages}


# Each turn holds only what it adds to the history. A single request is a conversation of one turn.
Conversation = Sequence[AnyPrompt]
