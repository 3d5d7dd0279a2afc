"""Slots for recurrent states, and the snapshots that make a prefix hit possible.

KV can be cut back to any token. A state cannot: it stands for exactly the tokens that it has taken in. So a
prefix hit needs a snapshot from the very end of the hit, and sequences fork only while they are level.
"""

from p2pkv.scheduling.blocks import BlockPool
from p2pkv.scheduling.job import Job
from p2pkv.scheduling.limits import Limits
from p2pkv.scheduling.plan import Chunk, Slots
from p2pkv.scheduling.sequence import Sequence


class States:
    """A job takes all of its slots with its seats, so no fork ever waits for one."""

    def __init__(self, limits: Limits) -> None:
        self.pool = BlockPool(limits.num_state_slots)
        self._snapshots = BlockPool(limits.num_state_snapshots, first=limits.num_state_slots)
        self._block_size = limits.block_size

    @property
    def in_use(self) -> int:
        return self.pool.in_use + self._snapshots.in_use

    # Coming in.

    def has_room(self, job: Job) -> bool:
        return self.pool.free >= _slots_needed(job)

    def resumable(self, job: Job, cached: int) -> int:
        """How many of a job's `cached` blocks lead up to a snapshot."""
        most = min(cached, self._last_edge(job) // self._block_size)
        return next((count for count in range(most, 0, -1) if self._snapshot_after(job, count)), 0)

    def seat(self, job: Job) -> None:
        job.slots = self.pool.take([], _slots_needed(job)) or []
        job.sequences[0].slot = job.slots[0]

    def resume(self, job: Job, cached: int) -> None:
        """Let the leader begin at its snapshot, which is held until its first chunk is committed."""
        leader = job.sequences[0]
        if leader.computed:
            snapshot = self._snapshot_after(job, leader.computed // self._block_size)
            (leader.slot,) = self._snapshots.take(snapshot, 0) or []
        # Where it parts from an earlier prompt, others will too. And it may come again, or be continued.
        job.milestones = [cached * self._block_size, self._last_edge(job)]

    # Running.

    def chunk_length(self, job: Job, sequence: Sequence, most: int) -> int:
        """End a chunk where its state is wanted: by sequences that have yet to fork, or for a snapshot."""
        start, stop, prompt = sequence.computed, sequence.computed + most, len(sequence.prompt)
        forks_wait = job.sequences[-1].slot is None
        if forks_wait:
            stop = min(stop, prompt)
        if start < prompt and self._snapshots.size:
            stop = min([stop, *(each for each in job.milestones if each > start)])
            if stop < prompt and (edge := stop - stop % self._block_size) > start:
                stop = edge
        return stop - start

    def launch(self, job: Job, sequence: Sequence, stop: int) -> Slots:
        """A state that is a snapshot, or another sequence's too, is copied before it is written."""
        source, own, held = None, sequence.slot, [each.slot for each in job.sequences]
        if own not in job.slots or held.count(own) > 1:
            source, own = own, min(set(job.slots).difference(held))
        assert own is not None
        sequence.slot = own
        count, rest = divmod(stop, self._block_size)
        wanted = not rest and stop <= len(sequence.prompt) and self._snapshots.free
        fresh = self._snapshots.take([], 1) if wanted and not self._snapshot_after(job, count) else None
        return Slots(source, own, fresh[0] if fresh else None)

    def commit(self, job: Job, chunk: Chunk, sound: bool) -> None:
        assert chunk.slots
        source, _, snapshot = chunk.slots
        if source is not None and source not in job.slots:
            self._snapshots.release([source])
        if snapshot is not None:
            if sound:
                self._snapshots.publish(snapshot, self._hash_after(job, chunk.stop // self._block_size))
            self._snapshots.release([snapshot])

    def release(self, job: Job) -> None:
        self.pool.release(job.slots)
        job.slots = []

    def _last_edge(self, job: Job) -> int:
        """The last block's edge before the prompt's last token, which is always computed."""
        return (len(job.request.prompt) - 1) // self._block_size * self._block_size

    def _snapshot_after(self, job: Job, blocks: int) -> list[int]:
        return self._snapshots.lookup([self._hash_after(job, blocks)])

    def _hash_after(self, job: Job, blocks: int) -> bytes:
        return next(job.hashes(blocks - 1, blocks, self._block_size))


def _slots_needed(job: Job) -> int:
    return 1 if job.decode else job.width
