"""A process that tries to compile grammars, and dies of one that takes too much time, memory or stack.

Each line in or out is JSON. The first in is the tokenizer, and the others are grammars, which get a verdict.
"""

import json
import resource
import signal
import sys
import threading

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from

from p2pkv.protocol.grammar_limits import PARSER_LIMITS

CPU_SECONDS = 5
MEMORY_BYTES = 2 << 30
STACK_BYTES = 2 << 20  # workers have more, so what passes here passes there

# Where a grammar leaves no choice, llguidance would allow only the tokenizer's way to write the text. That
# turns the text `<|end|>` into the special token. The option holds for every grammar in a list.
_ANY_SPELLING = {"name": "options", "lark_grammar": '%llguidance {"no_forcing": true}\nstart: ""'}


def translate(kind: str, text: str) -> str:
    """A schema, regex, choice or grammar in llguidance's form."""
    if kind == "json":
        asked = {"json_schema": json.loads(text)}
    elif kind == "regex":
        asked = json.loads(grammar_from("regex", text))["grammars"][0]
    else:
        asked = {"lark_grammar": grammar_from("choice" if kind == "choice" else "grammar", text)}
    return json.dumps({"grammars": [asked, _ANY_SPELLING]})


def _compile(tokenizer: LLTokenizer, kind: str, text: str) -> str:
    grammar = translate(kind, text)
    limits = LLParserLimits(precompute_large_lexemes=True, verbose_errors=False, **PARSER_LIMITS)
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
    matcher.compute_bitmask()  # finds a grammar that no text satisfies
    if faults := [matcher.get_error()] if matcher.is_error() else matcher.get_grammar_warnings():
        raise ValueError(faults[0])
    return grammar


def _serve() -> None:
    vocabulary, eos_token = json.loads(sys.stdin.readline())
    tokenizer, unreadable = None, ""
    try:
        tokenizer = LLTokenizer(vocabulary, eos_token=eos_token)
    except ValueError as error:
        unreadable = f"llguidance cannot read this model's tokenizer: {error}"
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        try:
            verdict = [_compile(tokenizer, *json.loads(line)), None] if tokenizer else [None, unreadable]
        except (ValueError, RecursionError) as error:
            verdict = [None, str(error)]
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(verdict), flush=True)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # it ends when the proxy's pipe closes
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":  # macOS has no such limit, and there the time bounds the memory
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    threading.stack_size(STACK_BYTES)
    server = threading.Thread(target=_serve)
    server.start()
    server.join()
