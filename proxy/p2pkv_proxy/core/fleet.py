"""The registry of live workers."""

from dataclasses import dataclass

from p2pkv.protocol.control import Heartbeat, PeerList, WorkerInfo
from p2pkv_proxy.core.prefixes import Prefixes


class Mismatch(Exception):
    """A worker would give other answers than the fleet."""


@dataclass(slots=True)
class Load:
    prompt_tokens: int = 0  # yet to be computed
    sequences: int = 0
    blocks: int = 0


class Worker:
    """One registration of one worker process."""

    def __init__(self, registration: str, beat: Heartbeat, now: float) -> None:
        self.id, self.registration = beat.info.id, registration
        self.orders, self.reports = 0, beat.reports  # messages sent, and received
        self.attempts = 0  # that it has a part in
        self.ours = Load()  # counted as we go, since heartbeats lag behind a burst
        self.last_chosen = 0
        self.hear(beat, now)
        self.prefixes = Prefixes(self.pool_tokens * beat.info.prefix_caching)

    def hear(self, beat: Heartbeat, now: float) -> None:
        self.beat, self.info, self.heard_at, self.draining = beat, beat.info, now, bool(beat.drain)
        self.reaches = sorted(link.peer for link in beat.links if link.state == "open")
        stats, ours = beat.stats, self.ours
        # Other proxies' requests, and what ours have grown by.
        self._beyond = Load(
            max(0, stats.queued_prompt_tokens - ours.prompt_tokens),
            max(0, stats.sequences - ours.sequences),
            max(0, stats.blocks_in_use + stats.blocks_wanted - ours.blocks),
        )

    @property
    def generates(self) -> bool:
        return self.info.role != "prefill"

    @property
    def queued_prompt_tokens(self) -> int:
        return self.ours.prompt_tokens + self._beyond.prompt_tokens

    def fullness(self, tokens: int, width: int) -> float:
        """The share of its blocks or of its seats that would be taken, with this much more."""
        blocks = self.ours.blocks + self._beyond.blocks + self.blocks_for(tokens, width)
        sequences = self.ours.sequences + self._beyond.sequences + width
        return max(blocks / self.info.blocks_total, sequences / self.info.max_num_seqs)

    def blocks_for(self, tokens: int, width: int) -> int:
        return tokens // self.info.block_size + width

    @property
    def pool_tokens(self) -> int:
        return self.info.blocks_total * self.info.block_size

    @property
    def context(self) -> int:
        """The longest prompt plus output that this worker can see through to its end."""
        return min(self.info.max_model_len, self.pool_tokens)


class Fleet:
    def __init__(self, proxy_id: str, identity: dict[str, str], timeout_s: float) -> None:
        self.workers: dict[str, Worker] = {}
        self._proxy_id, self._identity, self._timeout_s = proxy_id, identity, timeout_s
        self._registrations = 0

    def register(self, beat: Heartbeat, now: float) -> Worker:
        self._compare(beat.info)
        self._registrations += 1
        worker = self.workers[beat.info.id] = Worker(f"{self._proxy_id}/{self._registrations}", beat, now)
        return worker

    def silent(self, now: float) -> list[Worker]:
        return [worker for worker in self.workers.values() if now - worker.heard_at > self._timeout_s]

    def peer_list(self, worker: Worker) -> PeerList:
        others = [other for other in self.workers.values() if other is not worker]
        peers = [other for other in others if _may_send(worker, other) or _may_send(other, worker)]
        return PeerList(
            worker.registration,
            worker.orders,
            peers={peer.id: peer.info.kv_addresses for peer in peers},
            receivers=[peer.id for peer in peers if _may_send(worker, peer) and not peer.draining],
            timeout_s=self._timeout_s,
            released=0 if worker.attempts else worker.beat.drain,
        )

    def _compare(self, info: WorkerInfo) -> None:
        identity = dict(self._identity)
        for worker in self.workers.values():
            identity |= worker.info.identity
        for name, value in info.identity.items():
            if identity.get(name, value) != value:
                raise Mismatch(f"{name} differs: {value} on the worker, {identity[name]} in the fleet")


def _may_send(sender: Worker, receiver: Worker) -> bool:
    if sender.generates:
        return sender.draining and receiver.generates
    return receiver.info.role == "decode"
