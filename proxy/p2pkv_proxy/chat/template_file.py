"""Reads the template that `--chat-template` gives."""

import re
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError

from p2pkv.protocol.errors import SetupError

_JINJA_TAG = re.compile(r"\{[{%]")
_JSON_OBJECT = re.compile(r'\s*\{\s*"')


def _describe(value: str) -> str:
    return "--chat-template" if _JINJA_TAG.search(value) else f"the chat template {value}"


def read_chat_template(value: str) -> str:
    """`value` is a file's path, or the template itself."""
    template = value
    source = _describe(value)
    if not _JINJA_TAG.search(value):
        try:
            template = Path(value).expanduser().read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise SetupError(f"cannot read {source} as UTF-8 text: {error}") from error
        if template.rstrip().endswith(("%}", "#}")):  # blank lines after the last tag would end every prompt
            template = template.rstrip()
    if _JSON_OBJECT.match(template) or not _JINJA_TAG.search(template):
        raise SetupError(f"{source} must be a Jinja template, and not JSON or plain text")
    return template


def replace_chat_template(tokenizer: Any, value: str) -> None:
    """Takes one of transformers' tokenizers."""
    tokenizer.chat_template = read_chat_template(value)
    try:
        tokenizer.apply_chat_template([{"role": "user", "content": "Hello"}], tokenize=False)
    except TemplateSyntaxError as error:
        message = f"{_describe(value)} is not valid Jinja, at line {error.lineno}: {error.message}"
        raise SetupError(message) from error
    except Exception:  # it compiles, and may well need other messages or tools
        return
