"""Continuous batching for all three roles. Events go in; plans and actions come out.

`plan` may be called while one earlier plan is still on the device. Its `commit` must come next.
"""

from collections import OrderedDict
from dataclasses import dataclass

from p2pkv.protocol.requests import Failure, Handoff, Request
from p2pkv.scheduling.blocks import BlockPool
from p2pkv.scheduling.plan import (
    AcceptKv,
    Action,
    CancelKv,
    Chunk,
    ExpectKv,
    OfferKv,
    Plan,
    SendHandoff,
    WithdrawKv,
)
from p2pkv.scheduling.sequence import Phase, Sequence


@dataclass(frozen=True)
class Limits:
    num_blocks: int
    block_size: int
    max_num_seqs: int
    max_num_batched_tokens: int
    max_model_len: int
    vocab_size: int
    eos_ids: frozenset[int]
    prefix_caching: bool = True


@dataclass
class Counters:
    prompt_tokens_computed: int = 0
    tokens_recomputed: int = 0
    tokens_generated: int = 0
    cached_tokens: int = 0
    preemptions: int = 0


class Scheduler:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.pool = BlockPool(limits.num_blocks)
        self.counters = Counters()
        self.actions: list[Action] = []
        self._sequences: dict[str, Sequence] = {}
        self._in: dict[Phase, OrderedDict[Sequence, None]] = {phase: OrderedDict() for phase in Phase}

    def count(self, *phases: Phase) -> int:
        return sum(len(self._in[phase]) for phase in phases)

    # From the proxy.

    def submit(self, request: Request, decode: str | None = None) -> None:
        self._add(Sequence(request, Phase.WAITING, decode))

    def reserve(self, request: Request, prefill: str) -> None:
        if self._add(Sequence(request, Phase.EXPECTED, transferring=True)):
            self.actions.append(ExpectKv(request.id, prefill))

    def cancel(self, request: str) -> None:
        if sequence := self._sequences.get(request):
            self._end(sequence)

    def fail_all(self, reason: str) -> None:
        for sequence in list(self._sequences.values()):
            self._end(sequence, reason)

    # From the transfer engine.

    def offered(self, request: str) -> None:
        sequence = self._sequences.get(request)
        if sequence is None:
            return
        sequence.offered = True
        if sequence.phase is Phase.EXPECTED:
            self._move(sequence, Phase.OFFERED)
        elif sequence.phase is Phase.RESERVED:
            self._move(sequence, Phase.RECEIVING)

    def withdrawn(self, request: str) -> None:
        if sequence := self._sequences.get(request):
            sequence.lent = False
            self._settle(sequence)

    def transfer_ended(self, request: str, handoff: Handoff | None = None, error: str | None = None) -> None:
        """A transfer has let go: sent, received with its `handoff`, or failed with an `error`."""
        sequence = self._sequences[request]
        sequence.transferring = sequence.lent = False
        if handoff and sequence.phase is not Phase.ENDED:
            self._receive(sequence, handoff)
        else:
            self._end(sequence, error and f"the KV transfer failed: {error}")

    # The step.

    def plan(self) -> Plan:
        self._admit_transfers()
        chosen: list[tuple[Sequence, int]] = []
        budget = self.limits.max_num_batched_tokens
        # Streams go before prompts, so that a long prompt slows them but never stops them.
        for sequence in sorted(self._in[Phase.RUNNING], key=lambda s: s.uncomputed > 1):
            count = min(sequence.uncomputed, budget)
            if count and sequence.phase is Phase.RUNNING and self._grow(sequence, count):
                sequence.steps += 1
                chosen.append((sequence, count))
                budget -= count
        while budget and (admitted := self._admit_waiting()):
            count = min(admitted.uncomputed, budget)
            admitted.steps += 1
            chosen.append((admitted, count))
            budget -= count

        plan, samples = [], 0
        for sequence, count in sorted(chosen, key=lambda pair: pair[1] > 1):
            plan.append(self._launch(sequence, count, samples))
            samples += plan[-1].sampling is not None
        return plan

    def hash_ahead(self, plan: Plan) -> None:
        """Do the hashing that `commit` will need while the device works, so that no token waits for it."""
        size = self.limits.block_size
        for chunk in plan if self.limits.prefix_caching else []:
            sequence = self._sequences[chunk.request]
            sequence.hash_blocks(min(chunk.stop, len(sequence.tokens)) // size, size)

    def commit(self, plan: Plan, samples: list[int]) -> None:
        """Apply a finished step. A negative sample means that its row had no usable logit."""
        tokens = iter(samples)
        for chunk in plan:
            sequence = self._sequences[chunk.request]
            token = next(tokens) if chunk.sampling else None
            sequence.steps -= 1
            sequence.unread -= token is not None
            if token is not None and token < 0:
                self._end(sequence, "the model's logits are not finite")
                continue
            if sequence.phase is not Phase.ENDED:
                self._publish(sequence, chunk.stop)
                if token is not None:
                    self._commit_token(sequence, token)
            self._settle(sequence)

    def _launch(self, sequence: Sequence, count: int, sample_index: int) -> Chunk:
        start, stop = sequence.computed, sequence.computed + count
        tokens = [~sequence.sample_index] if sequence.unread else sequence.tokens[start:stop]
        sampling = sequence.request.sampling if count == sequence.uncomputed else None
        if sampling:
            sequence.unread += 1
            sequence.sample_index = sample_index
        sequence.computed = stop
        new = min(max(start, sequence.lost), stop)
        self.counters.tokens_recomputed += new - start
        self.counters.prompt_tokens_computed += max(0, min(stop, len(sequence.request.prompt)) - new)
        return Chunk(sequence.request.id, start, tokens, sequence.blocks, sampling)

    def _commit_token(self, sequence: Sequence, token: int) -> None:
        sequence.commit(token, self.limits.eos_ids)
        self.counters.tokens_generated += 1
        self.actions.append(sequence.output(1))
        if sequence.decode:
            self.actions.append(SendHandoff(sequence.handoff()))
            self._move(sequence, Phase.SENDING)
        elif sequence.finish_reason:
            self._move(sequence, Phase.ENDED)

    def _receive(self, sequence: Sequence, handoff: Handoff) -> None:
        received = len(sequence.request.prompt)
        covered = len(handoff.request.prompt) + len(handoff.output) - 1
        if handoff.request != sequence.request or covered != received:
            self._end(sequence, "the handoff is not for the request that was reserved")
        elif max(handoff.output) >= self.limits.vocab_size:
            self._end(sequence, "the handoff holds a token beyond the vocabulary")
        else:
            sequence.restore(handoff)
            sequence.computed = received
            # The prefill worker may have died before its own copy of these reached the proxy.
            self.actions.append(sequence.output(sequence.generated))
            self._move(sequence, Phase.ENDED if sequence.finish_reason else Phase.RUNNING)
            self._settle(sequence)

    # Admission.

    def _add(self, sequence: Sequence) -> bool:
        request, limits = sequence.request, self.limits
        if request.id in self._sequences:
            return False
        length = len(request.prompt) + (0 if sequence.decode else request.max_tokens)
        if length > min(limits.max_model_len, limits.num_blocks * limits.block_size):
            problem = f"{length} tokens can never fit on this worker"
        elif max(request.prompt) >= limits.vocab_size:
            problem = "the prompt holds a token beyond the vocabulary"
        else:
            self._sequences[request.id] = sequence
            self._in[sequence.phase][sequence] = None
            return True
        self.actions.append(Failure(request=request.id, reason=problem))
        return False

    def _admit_waiting(self) -> Sequence | None:
        sequence = next(iter(self._in[Phase.WAITING]), None)
        # The last token is always computed: its logits are not cached.
        if sequence is None or not self._seat(sequence, len(sequence.tokens), len(sequence.tokens) - 1):
            return None
        self._move(sequence, Phase.RUNNING)
        if not sequence.lost:
            sequence.cached_tokens = sequence.computed
            self.counters.cached_tokens += sequence.computed
        if sequence.decode:
            sequence.transferring = sequence.lent = True
            request, stop = sequence.request.id, len(sequence.tokens)
            self.actions.append(OfferKv(request, sequence.decode, sequence.blocks, sequence.computed, stop))
        return sequence

    def _admit_transfers(self) -> None:
        # Preempted requests have clients in mid-stream, and they come first.
        if self._in[Phase.WAITING] or self._in[Phase.EVICTED]:
            return
        for queue, phase in (Phase.OFFERED, Phase.RECEIVING), (Phase.EXPECTED, Phase.RESERVED):
            while sequence := next(iter(self._in[queue]), None):
                stop = len(sequence.tokens)
                if not self._seat(sequence, stop + 1, stop):
                    return
                sequence.lent = True
                self._move(sequence, phase)
                self.actions.append(AcceptKv(sequence.request.id, sequence.blocks, sequence.computed, stop))

    def _seat(self, sequence: Sequence, tokens: int, reusable: int) -> bool:
        """Give a sequence a seat and blocks for `tokens`, of which the first `reusable` may be cached."""
        size = self.limits.block_size
        seated = self.count(Phase.RUNNING, Phase.RECEIVING, Phase.RESERVED)
        if seated < self.limits.max_num_seqs:
            cached = self.pool.lookup(sequence.hashes(0, reusable // size, size))
            # A block for each stream to grow into, or the newcomer would be preempted at once.
            spare = 0 if sequence.decode else seated
            if blocks := self.pool.take(cached, -(-tokens // size) - len(cached), spare):
                sequence.blocks = blocks
                sequence.published, sequence.computed = len(cached), len(cached) * size
                return True
        if sequence.phase is not Phase.EXPECTED:
            self._evict_youngest(Phase.RESERVED)
        return False

    def _grow(self, sequence: Sequence, count: int) -> bool:
        if sequence.computed + count <= len(sequence.blocks) * self.limits.block_size:
            return True
        if not self.pool.free:
            self._evict_youngest(Phase.RESERVED, Phase.RUNNING)
        block = self.pool.take([], 1) if sequence.phase is Phase.RUNNING else None
        sequence.blocks += block or []
        return block is not None

    def _evict_youngest(self, *phases: Phase) -> None:
        """Ask for blocks back, unless some are already on their way.

        Reservations must yield: two pools that meet the same requests in opposite orders would
        otherwise each hold room for the one that the other cannot start.
        """
        if self._in[Phase.EVICTED] or any(sequence.steps for sequence in self._in[Phase.ENDED]):
            return
        candidates = (s for phase in phases for s in reversed(self._in[phase]) if not s.decode)
        if victim := next(candidates, None):
            if victim.phase is Phase.RESERVED:
                self.actions.append(WithdrawKv(victim.request.id))
            else:
                victim.lost = max(victim.lost, victim.computed)
                self.counters.preemptions += 1
            self._move(victim, Phase.EVICTED)
            self._settle(victim)

    # Ownership.

    def _move(self, sequence: Sequence, phase: Phase) -> None:
        del self._in[sequence.phase][sequence]
        sequence.phase = phase
        self._in[phase][sequence] = None

    def _publish(self, sequence: Sequence, written: int) -> None:
        size = self.limits.block_size
        if self.limits.prefix_caching and written // size > sequence.published:
            for digest in sequence.hashes(sequence.published, written // size, size):
                self.pool.publish(sequence.blocks[sequence.published], digest)
                sequence.published += 1

    def _end(self, sequence: Sequence, error: str | None = None) -> None:
        if sequence.phase is not Phase.ENDED:
            self._move(sequence, Phase.ENDED)
            if error:
                self.actions.append(Failure(request=sequence.request.id, reason=error))
            if sequence.transferring:
                self.actions.append(CancelKv(sequence.request.id))
        self._settle(sequence)

    def _settle(self, sequence: Sequence) -> None:
        """The one place where blocks go back: when no launched step and no transfer can touch them."""
        if sequence.phase not in (Phase.EVICTED, Phase.ENDED) or sequence.steps or sequence.lent:
            return
        self.pool.release(sequence.blocks)
        sequence.blocks = []
        if sequence.phase is Phase.EVICTED:
            arriving = Phase.OFFERED if sequence.offered else Phase.EXPECTED
            self._move(sequence, arriving if sequence.transferring else Phase.WAITING)
            self._in[sequence.phase].move_to_end(sequence, last=False)
        elif not sequence.transferring:
            del self._in[Phase.ENDED][sequence], self._sequences[sequence.request.id]
