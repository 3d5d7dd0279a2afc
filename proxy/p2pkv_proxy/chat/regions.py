"""Splits streamed text into named regions, with transformers' response parser."""

import re
from collections.abc import Mapping

from transformers.utils.chat_parsing import ResponseParser
from transformers.utils.chat_parsing.response_templates import load_response_template

DEFAULT_REGION = "text"

# A region's name and some of its text. An empty text marks the start of a region.
Piece = tuple[str, str]


class RegionTemplate:
    """A compiled response template, in which every region is plain text. Any thread may use it."""

    def __init__(self, fields: Mapping[str, Mapping[str, object]], first_characters: str) -> None:
        """Every marker must begin with one of `first_characters`, unless it begins the text."""
        specs = {name: dict(field) for name, field in {DEFAULT_REGION: {}, **fields}.items()}
        self.spec = load_response_template({"start_anchor_pattern": r"\A", "fields": specs})
        self.find_first_character = re.compile(f"[{re.escape(first_characters)}]").search


class RegionSplitter:
    """Owns a parser, which holds back what may be the start of a marker. One thread at a time may call it.

    The parser runs several regexes on each piece, and copies all the text that it has seen. So while it holds
    nothing back, text in which no marker can begin goes past it.
    """

    def __init__(self, template: RegionTemplate, prefix: str = "") -> None:
        """`prefix` is a marker that the prompt has already written."""
        self._parser = ResponseParser(template.spec, prefix=prefix)
        self._find_first_character = template.find_first_character
        self._holds_nothing = False
        self.region = DEFAULT_REGION
        self._read(self._parser.initial_events)

    def passes(self, text: str) -> bool:
        """Whether all of the text belongs to the present region. If so, it need not be fed."""
        return self._holds_nothing and not self._find_first_character(text)

    def feed(self, text: str) -> list[Piece]:
        if self.passes(text):
            return [(self.region, text)]
        pieces = self._read(self._parser.feed(text))
        is_given_out = bool(pieces) and pieces[-1][1].endswith(text)
        self._holds_nothing = is_given_out and not self._find_first_character(text)
        return pieces

    def finish(self) -> list[Piece]:
        """The text that was held back. The end of the text does not count as the end of a region."""
        _, events = self._parser.finalize()
        if events and events[-1]["type"] == "region_close":
            events.pop()
        return self._read(events)

    def _read(self, events: list[dict[str, str]]) -> list[Piece]:
        pieces = []
        for event in events:
            if event["type"] == "region_chunk":
                pieces.append((self.region, event["text"]))
                continue
            region = event["field"] if event["type"] == "region_open" else DEFAULT_REGION
            if region != self.region:
                self.region = region
                pieces.append((region, ""))
        return pieces
