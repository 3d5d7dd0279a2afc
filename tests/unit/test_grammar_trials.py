"""The proxy's queues of grammar trials, with real trial processes."""

import asyncio
import os
import resource
import signal

import psutil
import pytest

from p2pkv_proxy.core.errors import ApiError
from p2pkv_proxy.text import grammars, trial_process
from tests.support import checkpoints


def costly_grammar(number=0):
    """A grammar that takes longer to compile than any trial lasts. Each number gives a different one."""
    return "regex", "a?" * 20_000 + str(number)


class Checker(grammars.GrammarChecker):
    """A checker that can list the processes that it has started."""

    def __init__(self):
        super().__init__(checkpoints.tokenizer())
        self._earlier_children = set(psutil.Process().children())

    def trial_processes(self):
        return [child for child in psutil.Process().children() if child not in self._earlier_children]

    def forks(self):
        return [fork for process in self.trial_processes() for fork in process.children()]

    async def wait_for_long_trial(self, other_than=None):
        """Wait until a long trial runs, and return its fork. Its niceness tells it from a short one."""
        niceness = min(os.nice(0) + grammars.LONG_TRIALS.niceness, 19)
        while True:
            await asyncio.sleep(0.02)
            for fork in self.forks():
                try:
                    if fork != other_than and fork.nice() == niceness:
                        return fork
                except psutil.NoSuchProcess:
                    continue


@pytest.fixture
def checker(monkeypatch):
    monkeypatch.setattr(grammars, "SHORT_TRIALS", grammars.QueueLimits(0.05, capacity=8, niceness=0))
    monkeypatch.setattr(grammars, "LONG_TRIALS", grammars.QueueLimits(60, capacity=3, niceness=1))
    checker = Checker()
    yield checker
    for process in checker.trial_processes():
        process.kill()
        process.wait()


def request_verdict(checker, grammar):
    return asyncio.create_task(checker.verdict(*grammar))


async def wait_until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.02)


def test_a_small_grammar_overtakes_large_ones_and_full_queues_refuse(checker):
    async def scenario():
        large = [request_verdict(checker, costly_grammar(number)) for number in range(7)]
        small = request_verdict(checker, ("regex", "small"))
        refused = request_verdict(checker, ("regex", "the ninth"))
        assert (await small).grammar
        assert not any(task.done() for task in large)
        assert refused.exception().status == 429

        await wait_until(lambda: sum(task.done() for task in large) == 4)
        assert [task.exception().status for task in large[3:]] == [429] * 4
        assert (await checker.verdict("regex", "the ninth")).grammar
        assert not any(task.done() for task in large[:3])

    asyncio.run(scenario())


def test_a_shared_trial_ends_when_its_last_client_leaves(checker):
    async def scenario():
        clients = [
            request_verdict(checker, costly_grammar()) for _ in range(20)
        ]  # more than either queue holds
        queued = [request_verdict(checker, costly_grammar(number)) for number in (1, 2)]
        trial = await checker.wait_for_long_trial()
        for task in queued + clients[1:]:
            assert task.cancel()
        await asyncio.sleep(0.2)
        assert trial.is_running()
        assert not clients[0].done()

        clients[0].cancel()
        await wait_until(lambda: not checker.forks())
        await asyncio.sleep(0.2)
        assert not checker.forks()
        again = request_verdict(checker, costly_grammar())
        await checker.wait_for_long_trial()
        assert not again.done()

    asyncio.run(scenario())


def test_a_killed_trial_is_repeated_once_and_never_blamed_on_its_grammar(checker):
    async def scenario():
        request = request_verdict(checker, costly_grammar())
        first = await checker.wait_for_long_trial()
        first.kill()
        second = await checker.wait_for_long_trial(other_than=first)
        second.terminate()
        with pytest.raises(ApiError, match="ended with status -15") as refusal:
            await request
        assert refusal.value.status == 503

        again = request_verdict(checker, costly_grammar())
        await checker.wait_for_long_trial(other_than=second)
        assert not again.done()

    asyncio.run(scenario())


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_dead_or_frozen_trial_process_is_replaced(checker, monkeypatch, fault):
    async def scenario():
        assert (await checker.verdict("regex", "a")).grammar
        checker.trial_processes()[0].send_signal(fault)
        with monkeypatch.context() as patch:  # only for the first try, since a new process needs longer
            patch.setattr(trial_process, "STUCK_SECONDS", 1)
            request = request_verdict(checker, ("regex", "b"))
            await asyncio.sleep(0.3 if fault == signal.SIGSTOP else 0)
        assert (await request).grammar

    asyncio.run(scenario())


def test_running_out_of_descriptors_is_a_503_that_passes(checker):
    async def scenario():
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        try:
            with pytest.raises(ApiError, match="Too many open files") as refusal:
                await checker.verdict("regex", "a")
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        assert refusal.value.status == 503
        assert (await checker.verdict("regex", "a")).grammar

    asyncio.run(scenario())


def test_verdicts_that_a_grammar_caused_are_remembered(checker, monkeypatch):
    monkeypatch.setattr(grammars, "LONG_TRIALS", grammars.QueueLimits(0.2, capacity=3, niceness=1))
    impatient = Checker()

    async def scenario():
        asked = [("regex", "a"), ("regex", "("), costly_grammar()]
        good, malformed, slow = [await impatient.verdict(*grammar) for grammar in asked]
        assert good.error is None
        assert "unclosed group" in malformed.error
        assert "takes more than 0.2 s" in slow.error
        for process in impatient.trial_processes():
            process.kill()
            process.wait()
        assert [await impatient.verdict(*grammar) for grammar in asked] == [good, malformed, slow]
        assert not impatient.trial_processes()

    asyncio.run(scenario())
