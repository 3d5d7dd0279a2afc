"""Reads the template that `--chat-template` gives."""

import re
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError

from p2pkv.protocol.errors import SetupError

_JINJA_TAG = re.compile(r"\{[{%]")
_JSON_OBJECT = re.compile(r'\s*\{\s*"')


def replace_chat_template(tokenizer: Any, value: str) -> None:
    """`value` is a file's path, or the template itself. Takes one of transformers' tokenizers."""
    template = value
    source = "--chat-template"
    if not _JINJA_TAG.search(value):
        source = f"the chat template {value}"
        try:
            template = Path(value).expanduser().read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise SetupError(f"cannot read {source} as UTF-8 text: {error}") from error
        if template.rstrip().endswith(("%}", "#}")):  # blank lines after the last tag would end every prompt
            template = template.rstrip()
    if _JSON_OBJECT.match(template) or not _JINJA_TAG.search(template):
        raise SetupError(f"{source} must be a Jinja template, and not JSON or plain text")
    tokenizer.chat_template = template
    try:
        tokenizer.apply_chat_template([{"role": "user", "content": "Hello"}], tokenize=False)
    except TemplateSyntaxError as error:
        raise SetupError(f"{source} is not valid Jinja, at line {error.lineno}: {error.message}") from error
    except Exception:  # it compiles, and may well need other messages or tools
        return
