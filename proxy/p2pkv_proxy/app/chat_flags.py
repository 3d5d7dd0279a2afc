"""Checks the flags for chats as far as that is possible without the model."""

from p2pkv_proxy.app.config import ProxyConfig
from p2pkv_proxy.app.sampling_defaults import parse_overrides
from p2pkv_proxy.chat import formats
from p2pkv_proxy.chat.template_file import read_chat_template


def check_chat_flags(config: ProxyConfig) -> None:
    """A typing mistake then need not wait for the model's download."""
    formats.choose(formats.TOOL_FORMATS, "", "--tool-call-parser", config.tool_call_parser)
    formats.choose(formats.REASONING_FORMATS, "", "--reasoning-parser", config.reasoning_parser)
    if config.chat_template is not None:
        read_chat_template(config.chat_template)
    if config.override_generation_config:
        parse_overrides(config.override_generation_config)
