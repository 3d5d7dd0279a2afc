"""What the scheduler asks of the rest of the worker."""

from dataclasses import dataclass

from p2pkv.protocol.requests import Failure, Migrated, Output
from p2pkv.scheduling.reuse.commands import ReuseCommand
from p2pkv.scheduling.transfers import TransferCommand


@dataclass(frozen=True, slots=True)
class CompileGrammar:
    request_id: str
    grammar: str


@dataclass(frozen=True, slots=True)
class ReleaseGrammar:
    request_id: str


Action = Output | Failure | Migrated | CompileGrammar | ReleaseGrammar | TransferCommand | ReuseCommand
