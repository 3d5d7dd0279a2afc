"""Real schedulers, joined by a pretend model and pretend transfers that arrive in any order.

The model's KV is the hash of the tokens up to each slot, and its next token depends on all slots that it
reads. So a block that is reused too early, read too soon or sent in part changes the answer.
"""

import random
from collections import defaultdict

import pytest

from p2pkv.protocol.requests import Failure, Handoff, Output, Request
from p2pkv.scheduling.plan import AcceptKv, CancelKv, ExpectKv, OfferKv, SendHandoff, WithdrawKv
from p2pkv.scheduling.scheduler import Limits, Scheduler
from p2pkv.scheduling.sequence import Phase

EOS = 0


def next_token(kv):
    return hash(tuple(kv)) % 23


def alone(request):
    tokens, kv = list(request.prompt), []
    while True:
        while len(kv) < len(tokens):
            kv.append(hash((tuple(kv), tokens[len(kv)])))
        tokens.append(next_token(kv))
        output = tokens[len(request.prompt) :]
        if len(output) == request.max_tokens or (output[-1] == EOS and not request.ignore_eos):
            return output


class Worker:
    def __init__(self, blocks, block_size=4, seqs=4, budget=7):
        self.scheduler = Scheduler(Limits(blocks, block_size, seqs, budget, 256, 23, frozenset([EOS])))
        self.size, self.memory, self.launched, self.samples = block_size, {}, [], []

    def slot(self, blocks, position):
        return blocks[position // self.size], position % self.size

    def step(self):
        """Plan first, as on a GPU. The earlier step runs only now, and so as late as it can."""
        plan = self.scheduler.plan()
        tables = [list(chunk.blocks) for chunk in plan]
        previous, self.samples = self.samples, []
        for chunk, blocks in self.launched:
            kv = [self.memory[self.slot(blocks, position)] for position in range(chunk.start)]
            for token in chunk.tokens:
                kv.append(hash((tuple(kv), previous[~token] if token < 0 else token)))
                self.memory[self.slot(blocks, len(kv) - 1)] = kv[-1]
            self.samples += [next_token(kv)] if chunk.sampling else []
        self.scheduler.commit([chunk for chunk, _ in self.launched], self.samples)
        self.launched = list(zip(plan, tables, strict=True))


class Pair:
    def __init__(self, prefill, decode, seed):
        self.prefill, self.decode, self.chance = prefill, decode, random.Random(seed)
        self.transfers, self.outputs, self.failed = defaultdict(dict), defaultdict(list), set()

    def run(self, turns):
        for _ in range(turns):
            worker = self.chance.choice([self.prefill, self.decode])
            worker.step()
            for each in self.prefill, self.decode:
                actions, each.scheduler.actions = each.scheduler.actions, []
                for action in actions:
                    self.note(action)
            for key, transfer in list(self.transfers.items()):
                if self.chance.random() < 0.5:
                    self.move(key, transfer)

    def note(self, action):
        if isinstance(action, Output):
            self.outputs[action.request][action.position : action.position + len(action.tokens)] = (
                action.tokens
            )
        elif isinstance(action, Failure):
            self.failed.add(action.request)
        else:
            key = action.handoff.request.id if isinstance(action, SendHandoff) else action.request
            self.transfers[key][type(action)] = action

    def move(self, key, transfer):
        sender, receiver = self.prefill.scheduler, self.decode.scheduler
        if CancelKv in transfer:
            for scheduler, begun in (sender, OfferKv), (receiver, ExpectKv):
                if transfer.pop(begun, None):
                    scheduler.transfer_ended(key, error="cancelled")
        elif transfer.pop(WithdrawKv, None):
            del transfer[AcceptKv]
            receiver.withdrawn(key)
        elif OfferKv in transfer and ExpectKv in transfer and "offered" not in transfer:
            transfer["offered"] = True
            receiver.offered(key)
        elif "offered" in transfer and AcceptKv in transfer and SendHandoff in transfer:
            accept, offer = transfer[AcceptKv], transfer[OfferKv]
            for position in range(accept.start, accept.stop):
                value = self.prefill.memory[self.prefill.slot(offer.blocks, position)]
                self.decode.memory[self.decode.slot(accept.blocks, position)] = value
            receiver.transfer_ended(key, transfer[SendHandoff].handoff)
            sender.transfer_ended(key)
            del self.transfers[key]

    def assert_idle(self):
        for scheduler in self.prefill.scheduler, self.decode.scheduler:
            assert scheduler.count(*Phase) == 0
            assert scheduler.pool.free == scheduler.pool.size
        assert self.decode.scheduler.counters.prompt_tokens_computed == 0


@pytest.mark.parametrize("seed", range(20))
def test_opposite_arrival_orders_on_pools_that_each_fit_one_request(seed):
    pair = Pair(Worker(blocks=5), Worker(blocks=6), seed)
    requests = [Request(id=f"r{n}", prompt=[n + 1] * 20, max_tokens=4, ignore_eos=True) for n in range(2)]
    for request in reversed(requests):
        pair.decode.scheduler.reserve(request, "prefill")
    pair.run(6)
    for request in requests:
        pair.prefill.scheduler.submit(request, "decode")
    pair.run(200)
    assert [pair.outputs[request.id] for request in requests] == [alone(request) for request in requests]
    pair.assert_idle()


def test_random_traffic_with_cancels_and_full_pools_gives_each_answer_and_frees_everything():
    preemptions = cached = 0
    for seed in range(150):
        chance = random.Random(seed)
        prefill = Worker(
            chance.randint(12, 30), chance.choice([2, 4]), chance.randint(1, 4), chance.randint(1, 20)
        )
        pair = Pair(
            prefill, Worker(chance.randint(11, 20), 4, chance.randint(1, 6), chance.randint(2, 9)), seed
        )
        requests, cancelled = [], set()
        for number in range(12):
            prompt = [1] * chance.randint(0, 12) + chance.choices(range(23), k=chance.randint(1, 12))
            request = Request(id=str(number), prompt=prompt, max_tokens=chance.randint(2, 20))
            requests.append(request)
            pair.decode.scheduler.reserve(request, "prefill")
        for request in chance.sample(requests, len(requests)):
            pair.prefill.scheduler.submit(request, "decode")
            pair.run(chance.randint(0, 8))
            if chance.random() < 0.2:
                cancelled.add(request.id)
                for worker in pair.prefill, pair.decode:
                    worker.scheduler.cancel(request.id)
        pair.run(1200)
        for request in requests:
            assert request.id in cancelled or pair.outputs[request.id] == alone(request), seed
        assert not pair.failed
        pair.assert_idle()
        preemptions += pair.decode.scheduler.counters.preemptions
        cached += prefill.scheduler.counters.cached_tokens
    assert preemptions > 50 and cached > 500


@pytest.mark.parametrize(("prompt", "output"), [([1, 2], [5]), ([1, 2, 3], [5, 6]), ([1, 2, 3], [99])])
def test_a_handoff_that_is_not_what_was_reserved_is_refused(prompt, output):
    scheduler, request = Worker(blocks=4).scheduler, Request(id="r", prompt=[1, 2, 3], max_tokens=5)
    scheduler.reserve(request, "prefill")
    scheduler.plan()
    altered = request.model_copy(update={"prompt": prompt})
    scheduler.transfer_ended("r", Handoff(request=altered, output=output, cached_tokens=0))
    assert isinstance(scheduler.actions[-1], Failure)
    assert (scheduler.plan(), scheduler.pool.free) == ([], 4)


def test_logits_that_are_not_finite_fail_their_request_alone():
    scheduler = Worker(blocks=4).scheduler
    for name in "bad", "good":
        scheduler.submit(Request(id=name, prompt=[1, 2], max_tokens=1))
    scheduler.commit(scheduler.plan(), [-1, 7])
    failure, output = scheduler.actions
    assert (failure.request, output.request, output.tokens, scheduler.pool.free) == ("bad", "good", [7], 4)
