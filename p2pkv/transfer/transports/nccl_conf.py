"""The settings that the user has given NCCL, in the environment or in NCCL's configuration files.

NCCL lets the environment win over its files. A default that we put in the environment would therefore
override a file, unless we read the files first.
"""

import os
import pwd
from contextlib import suppress
from pathlib import Path

SYSTEM_FILE = Path("/etc/nccl.conf")


def current_settings() -> dict[str, str]:
    """Every variable as NCCL would see it if it started now."""
    settings = dict(os.environ)
    for path in _files():
        for name, value in _read(path):
            settings.setdefault(name, value)
    return settings


def without_user_settings(defaults: dict[str, str]) -> dict[str, str]:
    """The defaults that can go into the environment without overriding anything."""
    settings = current_settings()
    return {name: value for name, value in defaults.items() if name not in settings}


def _files() -> list[Path]:
    """In NCCL's order, in which the first to name a variable decides it."""
    if chosen := os.environ.get("NCCL_CONF_FILE"):
        return [Path(chosen), SYSTEM_FILE]
    with suppress(KeyError):  # a container's user may have no account
        home = pwd.getpwuid(os.getuid()).pw_dir  # NCCL ignores $HOME
        return [Path(home, ".nccl.conf"), SYSTEM_FILE]
    return [SYSTEM_FILE]


def _read(path: Path) -> list[tuple[str, str]]:
    """As NCCL does, this trims no spaces or quotes, and skips a file that it cannot open."""
    try:
        text = os.fsdecode(path.read_bytes())
    except OSError:
        return []
    lines = [line.partition("=") for line in text.split("\n") if not line.startswith("#")]
    return [(name, value) for name, equals, value in lines if equals]
