"""Writes a grammar in llguidance's Lark syntax, for text in which markers may be single tokens."""

import json
import re
from collections.abc import Mapping
from typing import Literal

from p2pkv_proxy.generation.request import ConstraintKind

ANY_TEXT = "/(?s:.*)/"

# Each kind is also the start of its rules' names. Lark takes a name in capitals for a terminal.
_RuleKind = Literal["rule", "TERMINAL", "lazy"]


def regex(pattern: str) -> str:
    """A regex literal. Its slashes and newlines must be escaped, unless they already are."""
    escaped = re.sub(r"\\.|/|\n", lambda match: {"/": r"\/", "\n": r"\n"}.get(match[0], match[0]), pattern)
    return f"/{escaped}/"


def either(alternatives: list[str]) -> str:
    return f"({' | '.join(alternatives)})"


class GrammarTooLarge(Exception):
    """It is raised as soon as the limit is passed, since a small schema can multiply into a huge grammar."""


class LarkWriter:
    """Owns the rules of one grammar. Each method returns an expression for use in a rule.

    llguidance never matches a literal or a regex against a marker's own token. But a model may also spell a
    marker in ordinary tokens. So wherever a marker has a token, both ways are allowed.
    """

    def __init__(self, marker_tokens: Mapping[str, int], max_characters: int) -> None:
        self._num_characters_left = max_characters
        self._marker_tokens = marker_tokens
        longest_first = sorted(marker_tokens, key=len, reverse=True)
        self._split = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})").split
        self._rules: dict[tuple[_RuleKind, str], str] = {}  # the name for each kind and body
        self._subgrammars: dict[tuple[ConstraintKind, str], str] = {}  # the name for each kind and text

    def literal(self, text: str) -> str:
        expressions = []
        for part in filter(None, self._split(text)):
            spelled = json.dumps(part, ensure_ascii=False)
            token = self._marker_tokens.get(part)
            expressions.append(spelled if token is None else f"(<[{token}]> | {spelled})")
        return " ".join(expressions)

    def text_until(self, marker: str, text: str = ANY_TEXT) -> str:
        """Text that matches a terminal expression, and then the marker."""
        parts = self._split(marker)  # they alternate between ordinary text and a token's text
        if len(parts) == 1:
            return self._lazy(text, marker)
        before, token, *rest = parts
        up_to_token = f"({text}) {json.dumps(before)}" if before else text
        with_token = f"{self.terminal(up_to_token)} <[{self._marker_tokens[token]}]>"
        return f"({with_token} | {self._lazy(text, before + token)}) {self.literal(''.join(rest))}"

    def terminal(self, body: str) -> str:
        return self._define("TERMINAL", body)

    def rule(self, body: str) -> str:
        return self._define("rule", body)

    def subgrammar(self, kind: ConstraintKind, text: str) -> str:
        if (kind, text) not in self._subgrammars:
            self._count(text)
            self._subgrammars[kind, text] = f"part{len(self._subgrammars)}"
        return "@" + self._subgrammars[kind, text]

    def finish(self, start: str) -> str:
        """The text of a constraint of the kind "reply"."""
        lines = [f"start: {start}"]
        for (kind, body), name in self._rules.items():
            lines.append(f"{name}[lazy]: {body}" if kind == "lazy" else f"{name}: {body}")
        parts = {name: kind_and_text for kind_and_text, name in self._subgrammars.items()}
        return json.dumps({"lark": "\n".join(lines), "parts": parts}, ensure_ascii=False)

    def _lazy(self, text: str, end: str) -> str:
        """A lazy lexeme ends as soon as it can."""
        return self._define("lazy", f"({text}) {json.dumps(end, ensure_ascii=False)}")

    def _define(self, kind: _RuleKind, body: str) -> str:
        if (kind, body) not in self._rules:
            self._count(body)
            self._rules[kind, body] = f"{kind}{len(self._rules)}"
        return self._rules[kind, body]

    def _count(self, text: str) -> None:
        self._num_characters_left -= len(text)
        if self._num_characters_left < 0:
            raise GrammarTooLarge
