"""The process that runs trials. A trial compiles one grammar, in a fork with limits on CPU time and memory.

The process reads the tokenizer once, which can take a second. After that a trial costs only a fork, so
killing one is cheap. The proxy's end of the connection is `TrialProcess`.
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
from typing import Any, NamedTuple

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from

from p2pkv.protocol.grammar_limits import PARSER_LIMITS
from p2pkv_proxy.text.schemas import make_enforceable

MEMORY_BYTES = 2 << 30
STACK_BYTES = 2 << 20  # workers have a larger stack, so a grammar that compiles here compiles there

# By default, llguidance forces the tokenizer's own encoding of a grammar's fixed text, so a literal
# `<|end|>` would become the special token. This extra grammar switches that off for its whole list.
_ALLOW_ANY_TOKENIZATION = {"name": "options", "lark_grammar": '%llguidance {"no_forcing": true}\nstart: ""'}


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
    INTERRUPTED = auto()  # by something other than the grammar, which may still be valid


class Result(NamedTuple):
    outcome: Outcome
    detail: str = ""


# The exit codes that a grammar itself can cause. Rust aborts when an allocation fails.
_OUTCOME_BY_EXIT_CODE = {
    -signal.SIGPROF: Outcome.OUT_OF_TIME,
    -signal.SIGSEGV: Outcome.OUT_OF_SPACE,
    -signal.SIGBUS: Outcome.OUT_OF_SPACE,
    -signal.SIGABRT: Outcome.OUT_OF_SPACE,
}


def translate(kind: str, text: str) -> str:
    """Convert a constraint to llguidance's form. A reply's Lark refers to its other parts by their names."""
    if kind == "reply":
        reply = json.loads(text)
        grammars = [{"lark_grammar": reply["lark"]}]
        grammars += [{"name": name, **_translate_part(*part)} for name, part in reply["parts"].items()]
    else:
        grammars = [_translate_part(kind, text)]
    return json.dumps({"grammars": [*grammars, _ALLOW_ANY_TOKENIZATION]})


def _translate_part(kind: str, text: str) -> dict[str, Any]:
    if kind == "json":
        return {"json_schema": make_enforceable(json.loads(text))}
    if kind == "regex":
        (grammar,) = json.loads(grammar_from("regex", text))["grammars"]
        return {key: value for key, value in grammar.items() if key != "name"}
    return {"lark_grammar": grammar_from("choice" if kind == "choice" else "grammar", text)}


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
    if matcher.is_error():
        return Result(Outcome.INVALID, matcher.get_error())
    if warnings := matcher.get_grammar_warnings():
        return Result(Outcome.INVALID, warnings[0])
    return Result(Outcome.COMPILED, grammar)


def _run_fork(tokenizer: LLTokenizer, trial: Trial, proxy: Connection, results: Connection) -> None:
    proxy.close()  # while this copy is open, the proxy would not notice that our parent has died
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
            outcome = _OUTCOME_BY_EXIT_CODE.get(fork.exitcode or 0, Outcome.INTERRUPTED)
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
        if trial is None:  # the trial that this cancels has already been ended
            continue
        if tokenizer is None:
            proxy.send(refusal)
        else:
            proxy.send(_try_in_fork(tokenizer, trial, proxy))


def main(descriptor: int) -> None:
    """Serve an inherited socket until the proxy closes it."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":  # macOS has no such limit, and there the time bounds the memory
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    with suppress(EOFError, ConnectionError):
        _serve(Connection(descriptor))
