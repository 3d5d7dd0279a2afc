"""Divides one step's tokens, and with pacing its time, among sequences, and then makes their chunks."""

from dataclasses import dataclass
from itertools import islice

from p2pkv.protocol.costs import attention_pairs
from p2pkv.scheduling.kv_cache.manager import KVCacheManager
from p2pkv.scheduling.pacing import TimeLimit
from p2pkv.scheduling.request import WorkerRequest
from p2pkv.scheduling.runner_io import Chunk
from p2pkv.scheduling.sequence import Sequence
from p2pkv.scheduling.stats import Counters
from p2pkv.scheduling.step import Step


@dataclass(slots=True)
class Selection:
    """A sequence that has its blocks for this many tokens of the step."""

    request: WorkerRequest
    sequence: Sequence
    num_tokens: int


class Batch:
    """Owns one step's selections and its budget. No sequence advances until `to_step`."""

    def __init__(self, kv_cache: KVCacheManager, token_budget: int) -> None:
        self.token_budget = token_budget
        self._kv_cache = kv_cache
        self._selections: dict[Sequence, Selection] = {}
        self._time_limit: TimeLimit | None = None
        self._num_streams = 0  # the first selections, which the time limit has already counted

    def limit_time(self, time_limit: TimeLimit | None) -> None:
        """From now on, a chunk that reaches this limit uses up the budget."""
        self._time_limit = time_limit
        self._num_streams = len(self._selections)

    def add(self, request: WorkerRequest, sequence: Sequence) -> bool:
        """Give a sequence as many more tokens as the budget allows, which may be none.

        Returns False if the pool lacks the room for them.
        """
        selection = self._selections.get(sequence)
        num_selected = selection.num_tokens if selection else 0
        num_wanted = min(sequence.num_uncomputed_tokens, num_selected + self.token_budget)
        num_in_time = num_wanted
        if self._time_limit and self.token_budget:
            start = sequence.num_computed_tokens
            num_in_time = self._time_limit.max_tokens(self._chunks_beside(sequence), start, num_wanted)
        # A request that has been admitted must begin, so it gets one token even beyond the time limit.
        num_tokens = self._chunk_length(request, sequence, num_in_time or min(1, num_wanted))
        if num_tokens <= num_selected:
            return True
        if not self._kv_cache.extend(request, sequence, sequence.num_computed_tokens + num_tokens):
            return False
        if selection is None:
            request.num_launched_chunks += 1
        self._selections[sequence] = Selection(request, sequence, num_tokens)
        self.token_budget -= num_tokens - num_selected
        if num_in_time < num_wanted:
            self.token_budget = 0
        return True

    def prompt_chunks(self) -> list[Selection]:
        """The selections that are not decodes."""
        return [each for each in self._selections.values() if each.sequence.num_uncomputed_tokens > 1]

    def chunk_to_share(self) -> Selection | None:
        """The largest chunk that does not end its prompt. A full step without one gives its largest."""
        chunks = [each for each in self._selections.values() if each.num_tokens > 1]
        unfinished = [each for each in chunks if each.num_tokens < each.sequence.num_uncomputed_tokens]
        if unfinished or self.token_budget:
            chunks = unfinished
        return max(chunks, key=lambda each: each.num_tokens, default=None)

    def halve(self, selection: Selection) -> None:
        """Return half of a chunk's tokens to the budget. The sequence keeps the blocks for a later step."""
        num_kept = selection.num_tokens - selection.num_tokens // 2
        num_kept = self._chunk_length(selection.request, selection.sequence, num_kept)
        self.token_budget += selection.num_tokens - num_kept
        selection.num_tokens = num_kept

    def to_step(self, counters: Counters) -> Step:
        step = Step()
        # The runner takes the chunks of one token first.
        for selection in sorted(self._selections.values(), key=lambda each: each.num_tokens > 1):
            self._add_chunk(step, selection, counters)
        return step

    def _chunks_beside(self, sequence: Sequence) -> list[tuple[int, int]]:
        """The start and the length of each other chunk that is no stream's."""
        return [
            (each.sequence.num_computed_tokens, each.num_tokens)
            for each in islice(self._selections.values(), self._num_streams, None)
            if each.sequence is not sequence
        ]

    def _chunk_length(self, request: WorkerRequest, sequence: Sequence, max_tokens: int) -> int:
        start = sequence.num_computed_tokens
        return self._kv_cache.max_chunk_stop(request, sequence, start + max_tokens) - start

    def _add_chunk(self, step: Step, selection: Selection, counters: Counters) -> None:
        request = selection.request
        sequence = selection.sequence
        start = sequence.num_computed_tokens
        stop = start + selection.num_tokens
        if sequence.num_pending_samples:
            token_ids = [~sequence.sample_row]  # the token is still on the device; see `Chunk.token_ids`
        else:
            token_ids = sequence.token_ids(start, stop)
        chunk = Chunk(start, token_ids, self._kv_cache.start_chunk(request, sequence, stop))

        choices = []
        if selection.num_tokens == sequence.num_uncomputed_tokens and request.samples_after_prompt:
            choices = [sequence.choice]
            if stop == len(sequence.prompt) and request.generation.samples:
                choices = request.generation.samples  # all take their first token from the same logits
            chunk.num_samples = len(choices)
            sequence.num_pending_samples += 1
            sequence.sample_row = step.num_sample_rows
        if request.generation.needs_prompt_logprobs:
            chunk.logprob_targets = sequence.prompt[start + 1 : stop + 1]
        if request.decode_worker:
            chunk.transfer_id = request.transfer_id
        sequence.num_computed_tokens = stop
        step.add(request, sequence, chunk, choices)

        if selection.num_tokens == 1:
            counters.context_tokens_read += start
        else:
            counters.attention_pairs_computed += int(attention_pairs(start, stop))
        first_new = min(max(start, sequence.recompute_stop), stop)
        counters.tokens_recomputed += first_new - start
        counters.prompt_tokens_computed += max(0, min(stop, len(sequence.prompt)) - first_new)
