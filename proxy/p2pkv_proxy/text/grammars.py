"""Proves that a grammar compiles, so that a bad one is a 400 before any stream, and reaches no worker."""

import json
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from typing import Any, NamedTuple

from p2pkv_proxy.text import grammar_trial

CACHED_GRAMMARS = 128
TRIALS_AT_ONCE = 2


class Verdict(NamedTuple):
    grammar: str | None  # in llguidance's form
    fault: str | None


class GrammarChecker:
    """llguidance can overflow its stack or fill the memory, so each thread here has a process to lose."""

    def __init__(self, tokenizer: Any) -> None:
        self._introduction = json.dumps([tokenizer.backend_tokenizer.to_str(), tokenizer.eos_token_id])
        self._threads = ThreadPoolExecutor(TRIALS_AT_ONCE, thread_name_prefix="grammar")
        self._trials: dict[int, subprocess.Popen[str]] = {}
        self.check = lru_cache(CACHED_GRAMMARS)(self._check)

    def _check(self, kind: str, text: str) -> Future[Verdict]:
        return self._threads.submit(self._try, json.dumps([kind, text]))

    def _try(self, *lines: str) -> Verdict:
        trial = self._trials.get(threading.get_ident())
        if trial is None or trial.poll() is not None:
            command, pipe = [sys.executable, "-P", grammar_trial.__file__], subprocess.PIPE
            trial = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)
            self._trials[threading.get_ident()], lines = trial, (self._introduction, *lines)
        assert trial.stdin and trial.stdout
        print(*lines, sep="\n", file=trial.stdin, flush=True)
        if answer := trial.stdout.readline():
            return Verdict(*json.loads(answer))
        trial.communicate()
        limits = f"{grammar_trial.CPU_SECONDS} s or {grammar_trial.MEMORY_BYTES >> 30} GiB"
        return Verdict(None, f"it nests too deeply, or takes more than {limits}")
