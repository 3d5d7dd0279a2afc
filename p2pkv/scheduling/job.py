"""One request's stay on one worker: its choices, their sequences, and what still holds their blocks."""

from collections.abc import Iterator
from enum import Enum, auto

from p2pkv.protocol.requests import BeamScores, Handoff, Output, Request
from p2pkv.scheduling.beams import BeamSearch, ended
from p2pkv.scheduling.blocks import block_hash, root_hash
from p2pkv.scheduling.choice import Choice
from p2pkv.scheduling.sequence import Sequence


class Phase(Enum):
    COMPILING = auto()  # waits for its grammar
    EXPECTED = auto()  # no blocks; its prefill has not started
    OFFERED = auto()  # no blocks; its prefill worker holds KV for it
    WAITING = auto()  # no blocks; to be computed here
    RESERVED = auto()  # has blocks; its prefill has not started, so it yields them on demand
    RECEIVING = auto()  # has blocks, and its KV is on the way
    RUNNING = auto()
    SENDING = auto()  # handed off; keeps its blocks until the transfer ends
    EVICTED = auto()  # queues again once steps and transfers have let go of its blocks
    ENDED = auto()  # is forgotten once they have


class Job:
    """The first sequence leads: it computes or receives the prompt, and the others fork from it."""

    def __init__(self, request: Request, prefill: str | None, decode: str | None) -> None:
        self.request, self.phase = request, Phase.COMPILING
        self.prefill, self.decode = prefill, decode  # the worker it comes from, or moves on to
        self.width = request.width
        self.choices: list[Choice] = []  # the samples; beams are their search's
        self.search: BeamSearch | None = None
        self.sequences: list[Sequence] = []
        self.finished = False
        self.cached_tokens = 0
        self.prompt_logprobs: list[bytes] = []

        self.steps = 0  # chunks launched and not yet collected
        self.transferring = False
        self.lent = False  # the transfer may touch the blocks
        self.offered = False
        self.published = 0  # blocks offered to the prefix cache
        # Forks write to blocks that they have shared, so those must stay out of the cache.
        self.cacheable = len(request.prompt) + (request.max_tokens if self.width == 1 else 0)
        self._hashes: list[bytes] = []
        self._announced = False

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
        position, first, self._announced = len(choice.tokens) - count, not self._announced, True
        scores = None
        if self.search and choice.finish_reason:
            score = self.search.beam_score(choice)
            scores = BeamScores(beam_score=score, cumulative_logprob=choice.cumulative_logprob)
        return Output(
            request=self.request.id,
            choice=choice.index,
            position=position if count else 0,
            tokens=choice.tokens[position:],
            logprobs=choice.logprobs[position:] or None,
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
            self.output(each, len(each.tokens), self.finished and each is choices[-1]) for each in choices
        ]

    # To another worker.

    def handoff(self) -> Handoff:
        search = self.search
        return Handoff(
            request=self.request,
            choices=[choice.state() for choice in (search.live if search else self.choices)],
            pool=[beam.state() for beam in search.pool] if search else None,
            prompt_logprobs=self.prompt_logprobs or None,
            cached_tokens=self.cached_tokens,
        )

    def restore(self, handoff: Handoff, vocab_size: int) -> str | None:
        """Continue where the handoff left off, or say why not. The leader's blocks hold the prompt."""
        leader, states = self.sequences[0], handoff.choices + (handoff.pool or [])
        sizes = len(handoff.choices), len(handoff.pool or [])
        fits = sum(sizes) > 0 and max(sizes) <= self.width if self.search else sizes == (self.width, 0)
        if handoff.request != self.request or not fits or any(len(state.tokens) != 1 for state in states):
            return "the handoff is not for the request that was reserved"
        if max(max(state.tokens) for state in states) >= vocab_size:
            return "the handoff holds a token beyond the vocabulary"
        choices = [leader.choice.replayed(index, state) for index, state in enumerate(states)]
        if any(
            ours.finish_reason != theirs.finish_reason for ours, theirs in zip(choices, states, strict=True)
        ):
            return "the handoff's finish reasons do not follow from its tokens"

        choices, pool = choices[: sizes[0]], choices[sizes[0] :]
        if self.search:
            self.search.live, self.search.pool = choices, pool
        else:
            self.choices = choices
        self.cached_tokens, self.prompt_logprobs = handoff.cached_tokens, handoff.prompt_logprobs or []
        if unfinished := [self.sequence(choice) for choice in choices if not choice.finish_reason]:
            unfinished[0].blocks, unfinished[0].computed = leader.blocks, len(self.request.prompt)
            self.sequences = unfinished
        self.finished = ended([self.search])[0] if self.search else not unfinished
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
