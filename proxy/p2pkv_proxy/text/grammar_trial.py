"""A process that tries to compile grammars, each in a fork that dies if it takes too much time or space.

It reads the tokenizer once, which can take a second. After that a trial costs only a fork, so it is cheap
to lose one. The proxy's end of the connection is `TrialProcess`.
"""

import json
import multiprocessing
import os
import resource
import signal
import sys
import threading
from contextlib import suppress
from enum import Enum, auto
from multiprocessing.connection import Connection, wait
from typing import NamedTuple

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from

from p2pkv.protocol.grammar_limits import PARSER_LIMITS
from p2pkv_proxy.text.schemas import enforceable

MEMORY_BYTES = 2 << 30
STACK_BYTES = 2 << 20  # workers have more, so what passes here passes there

# Where a grammar leaves no choice, llguidance would allow only the tokenizer's way to write the text. That
# turns the text `<|end|>` into the special token. The option holds for every grammar in a list.
_ANY_SPELLING = {"name": "options", "lark_grammar": '%llguidance {"no_forcing": true}\nstart: ""'}


class Trial(NamedTuple):
    kind: str
    text: str
    cpu_seconds: float
    niceness: int


class Outcome(Enum):
    COMPILED = auto()  # the detail is the grammar in llguidance's form
    INVALID = auto()  # the detail is the reason
    OUT_OF_TIME = auto()
    OUT_OF_SPACE = auto()  # stack or memory
    BAD_TOKENIZER = auto()
    INTERRUPTED = auto()  # by something other than the grammar, about which it says nothing


class Result(NamedTuple):
    outcome: Outcome
    detail: str = ""


# The signals that a grammar can bring on its own trial. Rust aborts when an allocation fails.
_DEATHS = {
    -signal.SIGPROF: Outcome.OUT_OF_TIME,
    -signal.SIGSEGV: Outcome.OUT_OF_SPACE,
    -signal.SIGBUS: Outcome.OUT_OF_SPACE,
    -signal.SIGABRT: Outcome.OUT_OF_SPACE,
}


def translate(kind: str, text: str) -> str:
    """A schema, regex, choice or grammar in llguidance's form."""
    if kind == "json":
        asked = {"json_schema": enforceable(json.loads(text))}
    elif kind == "regex":
        asked = json.loads(grammar_from("regex", text))["grammars"][0]
    else:
        asked = {"lark_grammar": grammar_from("choice" if kind == "choice" else "grammar", text)}
    return json.dumps({"grammars": [asked, _ANY_SPELLING]})


def _compile(tokenizer: LLTokenizer, trial: Trial) -> Result:
    limits = LLParserLimits(precompute_large_lexemes=True, verbose_errors=False, **PARSER_LIMITS)
    try:
        grammar = translate(trial.kind, trial.text)
        matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # finds a grammar that no text satisfies
    except (MemoryError, RecursionError):
        return Result(Outcome.OUT_OF_SPACE)
    except Exception as error:  # nothing above does I/O, so the text caused it, whatever its type
        return Result(Outcome.INVALID, str(error) or repr(error))
    if faults := [matcher.get_error()] if matcher.is_error() else matcher.get_grammar_warnings():
        return Result(Outcome.INVALID, faults[0])
    return Result(Outcome.COMPILED, grammar)


def _run_fork(tokenizer: LLTokenizer, trial: Trial, proxy: Connection, results: Connection) -> None:
    proxy.close()  # or the proxy would not notice the death of our parent
    os.nice(trial.niceness)
    signal.setitimer(signal.ITIMER_PROF, trial.cpu_seconds)
    threading.stack_size(STACK_BYTES)
    compiler = threading.Thread(target=lambda: results.send(_compile(tokenizer, trial)))
    compiler.start()
    compiler.join()


def _try_in_fork(tokenizer: LLTokenizer, trial: Trial, proxy: Connection) -> Result:
    reader, writer = multiprocessing.Pipe(duplex=False)
    fork = multiprocessing.get_context("fork").Process(
        target=_run_fork, args=(tokenizer, trial, proxy, writer)
    )
    with reader:
        with writer:
            fork.start()
        try:
            if proxy in wait([proxy, reader]):  # it has cancelled the trial, or has exited
                return Result(Outcome.INTERRUPTED, "it was cancelled")
            result: Result = reader.recv()
            return result
        except (EOFError, OSError):
            fork.join()
            outcome = _DEATHS.get(fork.exitcode or 0, Outcome.INTERRUPTED)
            return Result(outcome, f"its process ended with status {fork.exitcode}")
        finally:
            fork.kill()
            fork.join()


def _serve(proxy: Connection) -> None:
    """The first message is the tokenizer. Then each `Trial` gets one `Result`, and None cancels a trial."""
    vocabulary, eos_token = proxy.recv()
    tokenizer = None
    try:
        tokenizer = LLTokenizer(vocabulary, eos_token=eos_token)
    except ValueError as error:
        refusal = Result(Outcome.BAD_TOKENIZER, str(error))
    while True:
        trial = proxy.recv()
        if trial is not None:
            proxy.send(refusal if tokenizer is None else _try_in_fork(tokenizer, trial, proxy))


def main(descriptor: int) -> None:
    """Serve an inherited socket until the proxy closes it."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":  # macOS has no such limit, and there the time bounds the memory
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    with suppress(EOFError, ConnectionError):
        _serve(Connection(descriptor))
