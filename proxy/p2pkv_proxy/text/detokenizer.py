"""Token ids to text, a token at a time."""

from collections.abc import Callable

REPLACEMENT = "\ufffd"
MAX_HELD_TOKENS = 256  # a run of broken characters is let go here, as each token decodes the run again


class Detokenizer:
    """Streamed and unstreamed replies both use this, and how tokens are grouped never changes the text.

    A token's text depends on the one before it (a first word loses its space), and it may end within
    a character. So we decode a window that begins with text already given out, and give out the rest
    once it ends in a whole character.
    """

    def __init__(
        self, decode: Callable[[list[int]], str], printable: frozenset[int], after: list[int]
    ) -> None:
        self._decode, self._printable = decode, printable
        self._context = [token for token in after[-4:] if token in printable]
        if REPLACEMENT in decode(self._context):
            self._context = self._context[-1:] if REPLACEMENT not in decode(self._context[-1:]) else []
        self._known = len(decode(self._context))
        self._held: list[int] = []

    def add(self, tokens: list[int], final: bool) -> str:
        """Special tokens, and ids that the tokenizer does not have, give no text."""
        text = ""
        for token in tokens:
            if token in self._printable:
                self._held.append(token)
                text += self._release(force=len(self._held) >= MAX_HELD_TOKENS)
        return text + self._release(force=True) if final and self._held else text

    def _release(self, force: bool) -> str:
        text = self._decode(self._context + self._held)[self._known :]
        if text.endswith(REPLACEMENT) and not force:
            return ""
        self._context, self._held = self._held, []
        self._known = len(self._decode(self._context))
        return text
