"""A request on one worker: where it comes from and goes to, its status, and its sequences."""

from p2pkv.protocol.control import Migrate
from p2pkv.protocol.requests import ChoiceState, Handoff, Request
from p2pkv.protocol.stages import WorkerStage
from p2pkv.scheduling.choice import Choice
from p2pkv.scheduling.generation import Generation
from p2pkv.scheduling.kv_cache.hashes import BlockHashes
from p2pkv.scheduling.sequence import Sequence
from p2pkv.scheduling.status import STAGES, Status


class WorkerRequest:
    """`RequestQueues` writes `status`. The scheduler and its output processor write the other fields.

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
    ) -> None:
        self.params = params
        self.id = params.id
        self.num_seqs = params.num_seqs
        self.arrival_index = arrival_index
        self.sender = sender  # the worker that its KV comes from, if that is not computed here
        self.is_migrating_in = is_migrating_in  # whether that worker is draining, and not a prefill worker
        self.decode_worker = decode_worker  # the worker that it goes to after its prompt, if any
        self.resume = resume  # after a failover, the tokens that the client already has

        self.status = Status.WAITING_FOR_GRAMMAR
        self.generation = Generation(params)
        self.sequences: list[Sequence] = []
        self.migration: Migrate | None = None  # while it is migrating to another worker
        self.num_launched_chunks = 0  # its blocks cannot be freed until these have been read back
        self._block_hashes = BlockHashes(params.cache_salt, block_size)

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
    def num_cacheable_tokens(self) -> int:
        """How far its blocks may enter the prefix cache.

        With several sequences only the prompt may, because beams hand their output blocks to each other.
        """
        if self.num_seqs > 1:
            return len(self.params.prompt)
        return len(self.params.prompt) + self.params.max_tokens

    def block_hash(self, index: int) -> bytes:
        return self._block_hashes.get(index, self.sequences[0].token_ids)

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

    def _max_output_tokens(self, choice: Choice) -> int:
        """A prefill worker samples one token. So does a beam, and then the search picks the next beams."""
        if self.decode_worker or self.generation.search:
            return len(choice.tokens) + 1
        return self.params.max_tokens
