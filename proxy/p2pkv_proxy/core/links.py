"""Which links this proxy asks its workers to keep open. A link carries KV in one direction."""

from collections import defaultdict

from p2pkv_proxy.core.fleet import Fleet
from p2pkv_proxy.core.standing import IdPair, pair_up, replace_pairs
from p2pkv_proxy.core.worker import Capacity, Worker

KEEP_S = 60  # after a link was last used or wished for
# A worker's links in both directions together. Each takes a CUDA stream, and torch has 32 of each priority.
MAX_LINKS = 30
# A standing link that has not been open for this long is treated as failed. Between two workers that cannot
# reach each other at all, a link never gets as far as failing.
OPEN_TIMEOUT_S = 10

_Link = tuple[str, str]  # the sender's id, and the receiver's


class LinkPlanner:
    """Owns the standing links and the wanted ones. Only the event loop calls it.

    Standing links join the standing pairs in both directions. Wanted links are those that the router has
    lately used or wished for. `refresh` must follow any change of the fleet before peer lists are sent.
    """

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._paired_workers: list[dict[str, Capacity]] = []  # of each role, when `_pairs` were made
        self._pairs: list[IdPair] = []
        self._closed_since: dict[IdPair, float] = {}  # for the standing pairs whose handoff link is not open
        self._standing = defaultdict[str, set[str]](set)  # the receivers of each sender
        self._wanted_until = defaultdict[str, dict[str, float]](dict)  # by sender, and then by receiver
        # Each worker's links in both directions. Those that other proxies have had opened are included.
        self._links_of = defaultdict[str, set[_Link]](set)
        self._changed_senders: dict[str, None] = {}

    def receivers(self, sender: Worker) -> list[str]:
        receiver_ids = self._standing[sender.id].union(self._wanted_until[sender.id])
        if sender.is_draining and (sender.decodes or sender.streams.num_tokens):
            receiver_ids.update(
                worker.id for worker in filter(self._fleet.is_migration_target, self._fleet.workers.values())
            )
        return sorted(receiver_ids & self._fleet.workers.keys())

    def standing_receivers(self, sender: Worker) -> list[str]:
        return sorted(self._standing[sender.id])

    def want(self, sender: Worker, receiver: Worker, now: float) -> None:
        """Keep a link open, or ask for it, unless one of its workers has too many."""
        link = sender.id, receiver.id
        wanted_until = self._wanted_until[sender.id]
        if receiver.id not in wanted_until:
            if not (self._has_room(sender.id, link) and self._has_room(receiver.id, link)):
                return
            self._count(link)
            if receiver.id not in self._standing[sender.id]:
                self._changed_senders[sender.id] = None
        wanted_until[receiver.id] = now + KEEP_S

    def take_changed_senders(self) -> list[Worker]:
        """The workers that have not been told of a wanted link yet."""
        sender_ids = self._changed_senders
        self._changed_senders = {}
        workers = self._fleet.workers
        return [workers[sender_id] for sender_id in sender_ids if sender_id in workers]

    def refresh(self, now: float) -> None:
        self._changed_senders.clear()
        self._refresh_standing(now)
        workers = self._fleet.workers
        earlier = self._wanted_until
        self._wanted_until = defaultdict(dict)
        self._links_of.clear()
        for sender in workers.values():
            self._wanted_until[sender.id] = {
                receiver_id: until
                for receiver_id, until in earlier[sender.id].items()
                if until > now and receiver_id in workers
            }
            for receiver_id in sender.linked_peers.union(self.receivers(sender)):
                self._count((sender.id, receiver_id))

    def _refresh_standing(self, now: float) -> None:
        workers = self._fleet.workers
        ready = self._fleet.ready_workers()
        by_role = [
            {worker.id: worker.capacity for worker in ready if worker.info.role == role}
            for role in ("prefill", "decode")
        ]
        if by_role != self._paired_workers:
            self._paired_workers = by_role
            self._pairs = pair_up(*by_role)

        def is_open(pair: IdPair) -> bool:
            prefill_id, decode_id = pair
            return decode_id in workers[prefill_id].linked_peers

        def is_down(pair: IdPair) -> bool:
            prefill_id, decode_id = pair
            is_overdue = now - self._closed_since.get(pair, now) > OPEN_TIMEOUT_S
            return not is_open(pair) and (is_overdue or workers[prefill_id].has_failed_link(decode_id))

        pairs = replace_pairs(self._pairs, is_down)
        self._closed_since = {pair: self._closed_since.get(pair, now) for pair in pairs if not is_open(pair)}
        self._standing.clear()
        for prefill_id, decode_id in pairs:
            self._standing[prefill_id].add(decode_id)
            if not is_down((prefill_id, decode_id)):
                self._standing[decode_id].add(prefill_id)  # prefill pulls answers back over this one

    def _has_room(self, worker_id: str, link: _Link) -> bool:
        links = self._links_of[worker_id]
        return len(links) + (link not in links) <= MAX_LINKS

    def _count(self, link: _Link) -> None:
        for worker_id in link:
            self._links_of[worker_id].add(link)
