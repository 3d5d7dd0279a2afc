"""The result of one check, which `p2pkv doctor` prints as a line."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    verdict: Literal["ok", "warn", "fail"]
    subject: str
    detail: str
    fix: str = ""  # what the user should do about a warning or a failure
