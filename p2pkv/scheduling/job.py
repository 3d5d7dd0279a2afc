"""One request's stay on one worker: its choices, their sequences, and what still holds their blocks."""

from collections.abc import Iterator
from enum import Enum, auto

from msgspec import structs

from p2pkv.protocol.control import Move
from p2pkv.protocol.requests import BeamScores, ChoiceState, Handoff, Output, Request
from p2pkv.protocol.stages import WorkerStage
from p2pkv.scheduling.beams import BeamSearch, ended
from p2pkv.scheduling.blocks import block_hash, root_hash
from p2pkv.scheduling.choice import Choice
from p2pkv.scheduling.sequence import Sequence


class Phase(Enum):
    COMPILING = auto()  # waits for its grammar
    EXPECTED = auto()  # no blocks; its prefill has not started
    OFFERED = auto()  # no blocks; its prefill worker holds KV for it
    AWAITED = auto()  # no blocks; moves here in mid-stream, and its sender has yet to say how long it is
    WAITING = auto()  # no blocks; to be computed here
    RESERVED = auto()  # has blocks; its prefill has not started, so it yields them on demand
    RECEIVING = auto()  # has blocks, and its KV is on the way
    RUNNING = auto()
    MOVING = auto()  # paused on its way to another worker; runs on here if that fails
    SENDING = auto()  # handed off; keeps its blocks until the transfer ends
    EVICTED = auto()  # queues again once steps and transfers have let go of its blocks
    ENDED = auto()  # is forgotten once they have


_STAGES: dict[Phase, WorkerStage] = {
    Phase.COMPILING: "grammar",
    Phase.EXPECTED: "expect",
    Phase.AWAITED: "expect",
    Phase.RESERVED: "expect",
    Phase.OFFERED: "room",
    Phase.RECEIVING: "receive",
    Phase.WAITING: "queue",
    Phase.EVICTED: "queue",
    Phase.SENDING: "send",
    Phase.MOVING: "move",
}


class Job:
    """The first sequence leads: it computes or receives the prompt, and the others fork from it."""

    def __init__(
        self,
        request: Request,
        *,
        sender: str | None = None,
        moving_in: bool = False,
        decode: str | None = None,
        resume: list[ChoiceState] | None = None,
    ) -> None:
        self.request, self.phase = request, Phase.COMPILING
        self._digest = request.digest()
        self.sender = sender  # the worker that it comes from
        self.moving_in = moving_in  # in mid-stream, from a worker that drains
        self.decode = decode  # the worker that it goes to after its prompt
        self.resume = resume  # what an earlier attempt gave the client
        self.move: Move | None = None
        self.width = request.width
        self.timed: WorkerStage | None = None  # the stage that was last passed on
        self.number = 0  # in the order of arrival
        self.choices: list[Choice] = []  # the samples; beams are their search's
        self.search: BeamSearch | None = None
        self.sequences: list[Sequence] = []
        self.finished = False
        self.cached_tokens = 0
        self.prompt_logprobs: list[bytes] = []

        self.slots: list[int] = []  # for its sequences' recurrent states
        self.milestones: list[int] = []  # places in the prompt that deserve a snapshot
        self.steps = 0  # chunks launched and not yet collected
        self.transferring = False
        self.lent = False  # the transfer may touch the blocks
        self.offered = False
        self.received: list[int] = []  # the tokens that arrive for each sequence
        self.published = 0  # blocks offered to the prefix cache
        # Forks write to blocks that they have shared, so those must stay out of the cache.
        self.cacheable = len(request.prompt) + (request.max_tokens if self.width == 1 else 0)
        self._hashes: list[bytes] = []
        self._announced = False  # the proxy has had an output from here

    @property
    def key(self) -> str:
        """Its transfer's name."""
        return self.move.attempt if self.move else self.request.id

    @property
    def stage(self) -> WorkerStage | None:
        """Its phase as an operator knows it."""
        if self.phase is Phase.RUNNING:
            return "decode" if self._announced else "prefill"
        return _STAGES.get(self.phase)

    @property
    def samples_prompt(self) -> bool:
        """Whether a token follows the prompt here. Prefill only supplies the KV for one that resumes."""
        return not (self.resume and self.decode)

    def begin(self, first: Choice) -> None:
        if self.request.beams:
            self.search = BeamSearch(self.request.beams, first)
        else:
            self.choices = [first, *(first.fork(index) for index in range(1, self.request.n))]
        self.sequences = [self.sequence(choice) for choice in self.choices or [first]]

    def sequence(self, choice: Choice) -> Sequence:
        """A beam runs for one token, since the search then decides what goes on."""
        due = len(choice.tokens) + 1 if self.search or self.decode else self.request.max_tokens
        return Sequence(choice, self.request.prompt, due)

    @property
    def unscored(self) -> bool:
        """Whether prompt log-probs are still owed."""
        return self.request.score_prompt and len(self.prompt_logprobs) < len(self.request.prompt) - 1

    # To the proxy.

    def output(self, choice: Choice, count: int, last: bool = False) -> Output:
        """A choice's last `count` tokens."""
        position = len(choice.tokens) - count
        first, self._announced = not self._announced, True
        scores = None
        if self.search and choice.finish_reason:
            score = self.search.beam_score(choice)
            scores = BeamScores(beam_score=score, cumulative_logprob=choice.cumulative_logprob)
        return Output(
            request=self.request.id,
            choice=choice.index,
            position=position if count else 0,
            tokens=choice.tokens[position:],
            logprobs=choice.logprobs[position - choice.delivered :] or None,
            finish_reason=choice.finish_reason,
            stop=choice.stop,
            scores=scores,
            cached_tokens=self.cached_tokens,
            prompt_logprobs=self.prompt_logprobs if first and self.request.score_prompt else None,
            last=last,
        )

    def outputs(self) -> list[Output]:
        """Everything that the proxy may lack."""
        choices = self.choices
        if self.search and not self.finished:
            return [] if self._announced else [self.output(self.search.live[0], 0)]
        if self.search:
            choices = self.search.pool[: self.request.n]
            for index, beam in enumerate(choices):
                beam.index = index
        return [
            self.output(each, len(each.tokens) - each.delivered, self.finished and each is choices[-1])
            for each in choices
        ]

    # To another worker.

    def handoff(self) -> Handoff:
        digest, pool = self._digest, None
        if self.move:
            digest = structs.replace(self.request, id=self.key, max_tokens=self.move.max_tokens).digest()
        if self.search:
            states, pool = ([beam.state() for beam in each] for each in (self.search.live, self.search.pool))
        elif self.move:
            states = list(map(Choice.state, self.choices, self.move.delivered))
        else:
            states = self.resume or [choice.state() for choice in self.choices]
        return Handoff(self.key, digest, states, self.cached_tokens, pool, self.prompt_logprobs or None)

    def restore(self, handoff: Handoff, vocab_size: int) -> str | None:
        """Continue where the handoff left off, or say why not. The sequences hold what was `received`."""
        states, count = handoff.choices + (handoff.pool or []), len(handoff.choices)
        if objection := self._objection(handoff, states, vocab_size):
            return objection
        choices = [self.sequences[0].choice.replayed(index, state) for index, state in enumerate(states)]
        for ours, theirs in zip(choices, states, strict=True):
            if (ours.tokens, ours.finish_reason) != (theirs.tokens, theirs.finish_reason):
                return "the handoff's finish reasons do not follow from its tokens"
        unfinished = [self.sequence(choice) for choice in choices[:count] if not choice.finish_reason]
        if self.received not in ([], [len(self.request.prompt)], [each.length - 1 for each in unfinished]):
            return f"the KV covers {self.received} tokens, which is not what the handoff needs"

        if self.search:
            self.search.live, self.search.pool = choices[:count], choices[count:]
        else:
            self.choices = choices
        self.cached_tokens, self.prompt_logprobs = handoff.cached_tokens, handoff.prompt_logprobs or []
        for sequence in unfinished:
            sequence.lost = sequence.length - 1  # any of it that did not come is computed a second time
        for sequence, holder, tokens in zip(unfinished, self.sequences, self.received, strict=False):
            sequence.blocks, sequence.slot, sequence.computed = holder.blocks, holder.slot, tokens
        self.sequences = unfinished or self.sequences
        self.finished = ended([self.search])[0] if self.search else not unfinished
        return None

    def _objection(self, handoff: Handoff, states: list[ChoiceState], vocab_size: int) -> str | None:
        sizes = len(handoff.choices), len(handoff.pool or [])
        fits = sum(sizes) > 0 and max(sizes) <= self.width if self.search else sizes == (self.width, 0)
        if handoff.digest != self._digest or not fits:
            return "the handoff is not for the request that was reserved"
        if max(max(state.tokens) for state in states) >= vocab_size:
            return "the handoff holds a token beyond the vocabulary"
        for state in states:
            fresh = len(state.tokens) - state.delivered
            scored = fresh * (self.request.logprobs is not None)
            if fresh < 0 or len(state.logprobs or ()) != scored or (self.search and state.delivered):
                return "the handoff's log-probs do not match its tokens"
        if self.search and any(state.finish_reason for state in handoff.choices):
            return "the handoff has a finished beam among the live ones"
        return None

    # To the prefix cache.

    def hashes(self, first: int, stop: int, block_size: int) -> Iterator[bytes]:
        """The hashes of blocks `first` to `stop`. A lookup that misses early computes few of them."""
        for index in range(first, stop):
            if index >= len(self._hashes):
                self.hash_blocks(index + 1, block_size)
            yield self._hashes[index]

    def hash_blocks(self, stop: int, block_size: int) -> None:
        for index in range(len(self._hashes), stop):
            parent = self._hashes[-1] if index else root_hash(self.request.cache_salt)
            tokens = self.sequences[0].tokens(index * block_size, (index + 1) * block_size)
            self._hashes.append(block_hash(parent, tokens))
