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


def costly(number=0):
    """A short grammar that would use up its 5 s. Each number gives another."""
    return "regex", "a?" * 20_000 + str(number)


class Checker(grammars.GrammarChecker):
    """Finds the processes that this checker has started."""

    def __init__(self):
        super().__init__(checkpoints.tokenizer())
        self._strangers = set(psutil.Process().children())

    def servers(self):
        return [child for child in psutil.Process().children() if child not in self._strangers]

    def forks(self):
        return [fork for server in self.servers() for fork in server.children()]

    async def long_trial(self, other_than=None):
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
    for server in checker.servers():
        server.kill()
        server.wait()


def start(checker, grammar):
    return asyncio.create_task(checker.verdict(*grammar))


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.02)


def test_a_small_grammar_overtakes_large_ones_and_full_queues_refuse(checker):
    async def scenario():
        large = [start(checker, costly(number)) for number in range(7)]
        small = start(checker, ("regex", "small"))
        refused = start(checker, ("regex", "the ninth"))
        assert (await small).grammar
        assert not any(task.done() for task in large)
        assert refused.exception().status == 429

        await until(lambda: sum(task.done() for task in large) == 4)
        assert [task.exception().status for task in large[3:]] == [429] * 4
        assert (await checker.verdict("regex", "the ninth")).grammar
        assert not any(task.done() for task in large[:3])

    asyncio.run(scenario())


def test_a_shared_trial_ends_when_its_last_client_leaves(checker):
    async def scenario():
        clients = [start(checker, costly()) for _ in range(20)]  # more than either queue holds
        queued = [start(checker, costly(number)) for number in (1, 2)]
        trial = await checker.long_trial()
        for task in queued + clients[1:]:
            assert task.cancel()
        await asyncio.sleep(0.2)
        assert trial.is_running()
        assert not clients[0].done()

        clients[0].cancel()
        await until(lambda: not checker.forks())
        await asyncio.sleep(0.2)
        assert not checker.forks()
        again = start(checker, costly())
        await checker.long_trial()
        assert not again.done()

    asyncio.run(scenario())


def test_a_killed_trial_is_repeated_once_and_never_blamed_on_its_grammar(checker):
    async def scenario():
        request = start(checker, costly())
        first = await checker.long_trial()
        first.kill()
        second = await checker.long_trial(other_than=first)
        second.terminate()
        with pytest.raises(ApiError, match="ended with status -15") as refusal:
            await request
        assert refusal.value.status == 503

        again = start(checker, costly())
        await checker.long_trial(other_than=second)
        assert not again.done()

    asyncio.run(scenario())


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_dead_or_frozen_trial_process_is_replaced(checker, monkeypatch, fault):
    async def scenario():
        assert (await checker.verdict("regex", "a")).grammar
        checker.servers()[0].send_signal(fault)
        with monkeypatch.context() as patch:  # only for the first attempt, since a start takes longer
            patch.setattr(trial_process, "STUCK_SECONDS", 1)
            request = start(checker, ("regex", "b"))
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
        asked = [("regex", "a"), ("regex", "("), costly()]
        good, malformed, slow = [await impatient.verdict(*grammar) for grammar in asked]
        assert good.fault is None
        assert "unclosed group" in malformed.fault
        assert "takes more than 0.2 s" in slow.fault
        for server in impatient.servers():
            server.kill()
            server.wait()
        assert [await impatient.verdict(*grammar) for grammar in asked] == [good, malformed, slow]
        assert not impatient.servers()

    asyncio.run(scenario())
