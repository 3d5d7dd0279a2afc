"""A request on one worker: where it comes from and goes to, its status, and its sequences."""

import operator

from p2pkv.protocol.control import Migrate
from p2pkv.protocol.prefixes import PrefixHashes, Reuse
from p2pkv.protocol.requests import ChoiceState, Handoff, Request
from p2pkv.protocol.stages import WorkerStage
from p2pkv.scheduling.choice import Choice
from p2pkv.scheduling.generation import Generation
from p2pkv.scheduling.sequence import Sequence
from p2pkv.scheduling.status import STAGES, Status

NO_HINTS = Reuse()


class WorkerRequest:
    """`RequestQueues` writes `status`. The scheduler and its parts write the other fields.

    Only the first sequence computes or receives the prompt. The others fork from it afterwards.
    """

    def __init__(
        self,
        params: Request,
        arrival_index: int,
        block_size: int,
        *,
        sender: str | None = None,
        is_migrating_in: bool = False,
        decode_worker: str | None = None,
        resume: list[ChoiceState] | None = None,
        reuse: Reuse = NO_HINTS,
        hashes: PrefixHashes | None = None,
    ) -> None:
        self.params = params
        self.id = params.id
        self.num_seqs = params.num_seqs
        self.priority = params.priority
        self.arrival_index = arrival_index
        self.sender = sender  # the worker that its KV comes from, if that is not computed here
        self.is_migrating_in = is_migrating_in  # whether it comes in mid-stream, and not after its prompt
        self.decode_worker = decode_worker  # the worker that it goes to after its prompt, if any
        self.resume = resume  # after a failover, the tokens that the client already has
        self.reuse = reuse
        # These two spare a waiting request a look at the prefix cache in every step.
        self.num_likely_cached_tokens = reuse.num_expected_tokens  # the router's hint, until the first look
        self.num_free_blocks_that_failed: list[int] | None = None  # in each group, when it last lacked room
        self.fleet_block_size = max(block_size, reuse.fleet_block_size)

        # Whether its KV came from fp8 to this worker's unquantized pool. No other request may then hit it.
        self.has_widened_kv = False
        self.status = Status.WAITING_FOR_GRAMMAR
        self.generation = Generation(params)
        self.sequences: list[Sequence] = []
        self.migration: Migrate | None = None  # while it is migrating to another worker
        self.num_launched_chunks = 0  # its blocks cannot be freed until these have been read back
        self._block_size = block_size
        self.prefix_hashes = hashes or PrefixHashes(params.cache_salt, params.prompt)
        self._block_hashes: list[bytes] = []

    @property
    def transfer_id(self) -> str:
        """A transfer is named after the request's id on the receiving worker."""
        return self.migration.target_request_id if self.migration else self.id

    @property
    def stage(self) -> WorkerStage | None:
        if self.status is Status.RUNNING:
            return "decode" if self.generation.has_reported else "prefill"
        return STAGES.get(self.status)

    @property
    def samples_after_prompt(self) -> bool:
        """False on the prefill worker of a failover, which only rebuilds the prompt's KV."""
        return not (self.resume and self.decode_worker)

    @property
    def is_resuming(self) -> bool:
        """Whether it has run before, and was then preempted or continued from another worker."""
        return self.sequences[0].recompute_stop > 0

    @property
    def has_waiting_forks(self) -> bool:
        """Whether some of its sequences have yet to fork from the first."""
        return not self.sequences[-1].block_tables

    @property
    def num_cacheable_tokens(self) -> int:
        """How far its blocks may enter the prefix cache.

        With several sequences only the prompt may, because beams hand their output blocks to each other.
        """
        if self.num_seqs > 1:
            return len(self.params.prompt)
        return len(self.params.prompt) + self.params.max_tokens

    @property
    def num_tokens_to_compute(self) -> int:
        """While it waits, an estimate of what it must compute before its next sample."""
        return max(1, self.sequences[0].num_tokens - self.num_likely_cached_tokens)

    def may_fit_in(self, num_free_blocks: list[int]) -> bool:
        """False if it has lacked room before, and no cache group has more free blocks now."""
        failed = self.num_free_blocks_that_failed
        return failed is None or any(map(operator.gt, num_free_blocks, failed))

    def block_hash(self, index: int) -> bytes:
        if index >= len(self._block_hashes):
            self._hash_blocks(index + 1)
        return self._block_hashes[index]

    def block_hashes(self, num_blocks: int) -> list[bytes]:
        if num_blocks > len(self._block_hashes):
            self._hash_blocks(num_blocks)
        return self._block_hashes[:num_blocks]

    def known_block_hashes(self) -> list[bytes]:
        """The hashes that have been asked for so far. They include those of all its cached blocks."""
        return self._block_hashes

    def start(self, first: Choice) -> None:
        self.generation.start(first)
        self.sequences = [self.new_sequence(choice) for choice in self.generation.unfinished_choices]

    def new_sequence(self, choice: Choice) -> Sequence:
        return Sequence(choice, self.params.prompt, self._max_output_tokens(choice))

    def restore(self, handoff: Handoff, received_lengths: list[int], vocab_size: int) -> str | None:
        """Continue from a handoff. Returns a validation error if it does not fit this request.

        The first sequences hold the KV that came with it, for `received_lengths` tokens each. That is the
        prompt after a prefill, every token but the last after a migration, or nothing.
        """
        if error := self.generation.restore(handoff, vocab_size):
            return error
        choices = self.generation.unfinished_choices
        num_prompt_tokens = len(self.params.prompt)
        all_but_last = [num_prompt_tokens + len(choice.tokens) - 1 for choice in choices]
        if received_lengths not in ([], [num_prompt_tokens], all_but_last):
            return f"the KV covers {received_lengths} tokens, which is not what the handoff needs"
        if not choices:
            return None

        receivers = self.sequences[: len(received_lengths)]
        for sequence, choice, length in zip(receivers, choices, received_lengths, strict=False):
            sequence.choice = choice
            sequence.max_output_tokens = self._max_output_tokens(choice)
            sequence.num_computed_tokens = length
        self.sequences = receivers + [self.new_sequence(choice) for choice in choices[len(receivers) :]]
        for sequence in self.sequences:
            sequence.recompute_stop = sequence.num_tokens - 1
        return None

    def _hash_blocks(self, num_blocks: int) -> None:
        hashes = self.prefix_hashes
        num_tokens = num_blocks * self._block_size
        if num_tokens > hashes.num_tokens:
            hashes.extend(self.sequences[0].token_ids(hashes.num_tokens, num_tokens))
        self._block_hashes += hashes.of_blocks(self._block_size, len(self._block_hashes), num_tokens)

    def _max_output_tokens(self, choice: Choice) -> int:
        """A prefill worker samples one token. So does a beam, and then the search picks the next beams."""
        if self.decode_worker or self.generation.search:
            return len(choice.tokens) + 1
        return self.params.max_tokens
