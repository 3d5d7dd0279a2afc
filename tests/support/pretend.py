"""Real schedulers, joined by a pretend model and pretend transfers that arrive in any order.

The model's KV is the hash of the tokens up to each slot, and its next token depends on all slots that it
reads. So a block that is reused too early, read too soon, shared too long or sent in part changes the answer.
A recurrent state is the last of those hashes, and must match the KV whenever a chunk begins.
"""

import random
from collections import defaultdict

import numpy as np

from p2pkv.protocol.requests import Beams, Failure, Output, Request
from p2pkv.scheduling.limits import Limits
from p2pkv.scheduling.plan import (
    CANDIDATE,
    AcceptKv,
    CancelKv,
    ExpectKv,
    OfferKv,
    Results,
    SendHandoff,
    WithdrawKv,
)
from p2pkv.scheduling.scheduler import Scheduler
from tests.support.generation import search

EOS, VOCAB = 0, 23


def kv_of(tokens):
    kv = []
    for token in tokens:
        kv.append(hash((tuple(kv), token)))
    return kv


def next_token(kv, choice):
    return hash((*kv, choice)) % VOCAB


def next_logprobs(kv):
    return np.log(np.random.default_rng(abs(hash(tuple(kv)))).dirichlet([0.3] * VOCAB), dtype=np.float32)


def random_request(chance, name, widest, longest=20):
    prompt = [1] * chance.randint(0, 12) + chance.choices(range(VOCAB), k=chance.randint(1, 12))
    width = chance.randint(1, widest)
    options = {"n": width, "max_tokens": chance.randint(2, min(longest, 40 // width))}
    if widest > 1 and chance.random() < 0.5:
        widths = [*sorted(chance.choices(range(1, width + 1), k=chance.randint(0, 2))), width]
        options["beams"] = Beams(widths=widths, early_stopping=chance.choice([False, True, "never"]))
    return Request(id=name, prompt=prompt, **options)


def alone(request):
    """Each choice's tokens, with no cache, batch or handoff."""
    if beams := request.beams:
        fields = {
            "n": request.n,
            "best_of": request.width,
            "beam_width_array": beams.widths,
            "early_stopping": beams.early_stopping,
            "max_tokens": request.max_tokens,
            "ignore_eos": True,
            "stop_token_ids": [EOS],
        }
        found = search(lambda output: next_logprobs(kv_of(request.prompt + output)).tolist(), fields)
        return [beam.tokens for beam in found]
    outputs = [[] for _ in range(request.n)]
    for choice, output in enumerate(outputs):
        while len(output) < request.max_tokens and (request.ignore_eos or EOS not in output):
            output.append(next_token(kv_of(request.prompt + output), choice))
    return outputs


def limits_of(blocks, block_size, seqs, budget, snapshots=None):
    """With any number of snapshots, the model is recurrent."""
    states = {} if snapshots is None else {"num_state_slots": seqs, "num_state_snapshots": snapshots}
    return Limits(blocks, block_size, seqs, budget, 256, VOCAB, frozenset([EOS]), **states)


class Worker:
    def __init__(self, blocks, block_size=4, seqs=4, budget=7, snapshots=None):
        self.scheduler, self.states = Scheduler(limits_of(blocks, block_size, seqs, budget, snapshots)), {}
        self.size, self.memory, self.launched, self.samples = block_size, {}, [], []
        self.copies = 0

    def slot(self, blocks, position):
        return blocks[position // self.size], position % self.size

    def step(self):
        """Plan first where the loop on a GPU would. The earlier step runs only then, as late as it can."""
        if self.scheduler.blocked:
            self.finish()
        plan = self.scheduler.plan()
        tables = [list(chunk.blocks) for chunk in plan]
        self.finish()
        self.launched = list(zip(plan, tables, strict=True))

    def finish(self):
        if not self.launched:
            return
        previous, self.samples, candidates = self.samples, [], []
        for source, target in (pair for chunk, _ in self.launched for pair in chunk.copies):
            self.memory |= {(target, at): self.memory.get((source, at)) for at in range(self.size)}
            self.copies += 1
        slots = [chunk.slots for chunk, _ in self.launched if chunk.slots]
        self.states |= {own: self.states[source] for source, own, _ in slots if source is not None}
        for chunk, blocks in self.launched:
            kv = [self.memory[self.slot(blocks, position)] for position in range(chunk.start)]
            assert not (chunk.slots and kv) or self.states[chunk.slots.own] == kv[-1], "a wrong state"
            for token in chunk.tokens:
                kv.append(hash((tuple(kv), previous[~token] if token < 0 else token)))
                self.memory[self.slot(blocks, len(kv) - 1)] = kv[-1]
            if chunk.slots:
                self.states[chunk.slots.own] = self.states[chunk.slots.snapshot] = kv[-1]
            for choice in chunk.choices:
                self.samples.append(next_token(kv, choice.index))
                logprobs = next_logprobs(kv) if chunk.request.beams else np.zeros(VOCAB)
                candidates.append([(at, logprobs[at], logprobs[at]) for at in np.argsort(-logprobs)])
        plan, self.launched = [chunk for chunk, _ in self.launched], []
        self.scheduler.commit(plan, Results(self.samples, candidates=np.array(candidates, CANDIDATE)))


class Pair:
    def __init__(self, prefill, decode, seed):
        self.prefill, self.decode, self.chance = prefill, decode, random.Random(seed)
        self.transfers, self.failed = defaultdict(dict), set()
        self.outputs = defaultdict(lambda: defaultdict(list))

    def answer(self, request):
        return [tokens for _, tokens in sorted(self.outputs[request.id].items())]

    def run(self, turns):
        for _ in range(turns):
            worker = self.chance.choice([self.prefill, self.decode])
            worker.step()
            for each in self.prefill, self.decode:
                for action in each.scheduler.take_actions():
                    self.note(action)
            for key, transfer in list(self.transfers.items()):
                if self.chance.random() < 0.5:
                    self.move(key, transfer)

    def note(self, action):
        if isinstance(action, Output):
            tokens = self.outputs[action.request][action.choice]
            tokens[action.position : action.position + len(action.tokens)] = action.tokens
        elif isinstance(action, Failure):
            self.failed.add(action.request)
        else:
            key = action.handoff.request if isinstance(action, SendHandoff) else action.request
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
            receiver.offered(key, [transfer[OfferKv].stretches[0].stop])
        elif "offered" in transfer and AcceptKv in transfer and SendHandoff in transfer:
            (accept,), (offer,) = transfer[AcceptKv].stretches, transfer[OfferKv].stretches
            for position in range(accept.start, accept.stop):
                value = self.prefill.memory[self.prefill.slot(offer.blocks, position)]
                self.decode.memory[self.decode.slot(accept.blocks, position)] = value
            if offer.slot is not None:
                self.decode.states[accept.slot] = self.prefill.states[offer.slot]
            receiver.transfer_ended(key, transfer[SendHandoff].handoff)
            sender.transfer_ended(key)
            del self.transfers[key]

    def assert_idle(self):
        for scheduler in self.prefill.scheduler, self.decode.scheduler:
            assert scheduler.stats().running == scheduler.stats().waiting == 0
            assert scheduler.stats().state_slots_in_use == 0
            assert scheduler.pool.free == scheduler.pool.size
        assert self.decode.scheduler.counters.prompt_tokens_computed == 0
