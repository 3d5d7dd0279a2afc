"""What the proxy knows of one worker: what it can hold, how busy it is, and which peers it can send to."""

from dataclasses import dataclass
from typing import NamedTuple

from p2pkv.protocol.control import Heartbeat, WorkerInfo
from p2pkv.protocol.costs import StepShape, attention_pairs
from p2pkv.protocol.requests import Request
from p2pkv_proxy.core.prefix_index import PrefixIndex

# Even a prompt that is wholly cached is read by attention and sent to its decode worker. So this many
# reused tokens in a queue cost as much as one computed token. Otherwise a burst with one prefix and short
# questions would all queue on the worker that has the prefix.
REUSED_TOKENS_PER_COST = 16
# A worker whose last heartbeat is older than this may be frozen. It is the last choice, and never a source.
QUIET_S = 1


class Capacity(NamedTuple):
    """Which requests a worker could run if it were idle."""

    context_len: int  # the most tokens of prompt and output that both the model and the pool allow
    max_num_seqs: int
    block_size: int
    num_blocks: int
    has_tokenizer: bool
    takes_priorities: bool
    # With sliding windows, a request that has more sequences than this gets fewer blocks.
    max_windowed_seqs: int
    num_blocks_beyond: int

    @classmethod
    def of(cls, info: WorkerInfo) -> "Capacity":
        num_blocks_beyond = min(info.blocks_total, info.window_blocks_total or info.blocks_total)
        num_blocks_for_one = info.blocks_total if info.max_windowed_seqs else num_blocks_beyond
        return cls(
            context_len=min(info.max_model_len, num_blocks_for_one * info.block_size),
            max_num_seqs=info.max_num_seqs,
            block_size=info.block_size,
            num_blocks=info.blocks_total,
            has_tokenizer="tokenizer" in info.identity,
            takes_priorities=info.takes_priorities,
            max_windowed_seqs=info.max_windowed_seqs,
            num_blocks_beyond=num_blocks_beyond,
        )

    def supports(self, request: Request) -> bool:
        """Whether the worker could run the request if its length did not matter."""
        if request.num_seqs > self.max_num_seqs or (request.priority and not self.takes_priorities):
            return False
        return self.has_tokenizer or not (request.stop_strings or request.grammar)

    def can_prefill(self, request: Request) -> bool:
        return len(request.prompt) <= self.context_len and self.supports(request)

    def can_decode(self, request: Request) -> bool:
        if request.prompt_only:
            return self.can_prefill(request)
        return self.max_output_tokens(request) >= request.max_tokens and self.supports(request)

    def max_output_tokens(self, request: Request) -> int:
        """How many tokens can follow the prompt in each of the request's sequences."""
        prompt_len = len(request.prompt)
        shared_blocks = prompt_len // self.block_size  # the sequences share the prompt's full blocks
        num_blocks = self.num_blocks if request.num_seqs <= self.max_windowed_seqs else self.num_blocks_beyond
        own_blocks = (num_blocks - shared_blocks) // request.num_seqs
        max_sequence_len = min(self.context_len, (shared_blocks + own_blocks) * self.block_size)
        return max(0, max_sequence_len - prompt_len)


@dataclass(slots=True)
class Load:
    prompt_tokens: int = 0  # that are still to be computed
    attention_pairs: int = 0  # that those take
    reused_tokens: int = 0  # the rest of those prompts; heartbeats do not have this
    sequences: int = 0
    blocks: int = 0


class Worker:
    """Owns the proxy's view of one registration of one worker process. Only the event loop calls it.

    A worker that is lost and registers again gets a new object. Its load has two parts. The proxy counts
    its own requests as it sends them, because heartbeats lag behind a burst. Whatever a heartbeat reports
    beyond that comes from other proxies' requests, or from ours having grown.
    """

    def __init__(self, proxy_id: str, number: int, heartbeat: Heartbeat, now: float) -> None:
        info = heartbeat.info
        self.id = info.id
        self.number = number  # its place in the order of registration
        self.registration = f"{proxy_id}/{number}"
        # Both ends count the messages between them, so that a lost one is noticed.
        self.num_orders = 0
        self.num_reports = heartbeat.reports
        self.num_attempts = 0  # that it takes part in
        self.own_load = Load()
        self.last_chosen = 0  # the number of the latest placement that it was part of
        self.last_named_source = 0  # the number of the latest placement that pulls from it
        self.keeper_clock: float | None = None  # see `assign_keeper`
        self.index = PrefixIndex(info)
        self.update(heartbeat, now)

    def update(self, heartbeat: Heartbeat, now: float) -> None:
        """Call this through `Fleet.update`, which notices when the placements change."""
        self.heartbeat = heartbeat
        self.heard_at = now
        self.info = heartbeat.info
        self.capacity = Capacity.of(heartbeat.info)
        self.is_draining = bool(heartbeat.drain)
        # The bytes a second of each open link, by its receiver. It is 0 where that is not known.
        self.link_rates = {link.peer: link.bytes_per_s for link in heartbeat.links if link.state == "open"}
        self.linked_peers = frozenset(self.link_rates)
        stats = heartbeat.stats
        self._other_load = Load(
            prompt_tokens=max(0, stats.queued_prompt_tokens - self.own_load.prompt_tokens),
            attention_pairs=max(0, stats.queued_attention_pairs - self.own_load.attention_pairs),
            sequences=max(0, stats.sequences - self.own_load.sequences),
            blocks=max(0, stats.blocks_in_use + stats.blocks_wanted - self.own_load.blocks),
        )
        self._window_share = stats.window_blocks_in_use / (self.info.window_blocks_total or 1)
        self._add_up_load()

    def discount_pause(self, paused_s: float, now: float) -> None:
        """Leave a pause of the proxy out of the time that the worker has been silent."""
        self.heard_at = min(self.heard_at + paused_s, now)

    # Queries.

    @property
    def decodes(self) -> bool:
        """True for decode workers and for colocated ones."""
        return self.info.role != "prefill"

    @property
    def queued_tokens(self) -> int:
        return self.own_load.prompt_tokens + self._other_load.prompt_tokens

    @property
    def queued_pairs(self) -> int:
        return self.own_load.attention_pairs + self._other_load.attention_pairs

    @property
    def streams(self) -> StepShape:
        """A step that decodes all the requests that will decode here."""
        num_context_tokens = self._num_blocks * self.info.block_size if self._num_sequences else 0
        return StepShape.of_streams(self._num_sequences, num_context_tokens)

    def is_quiet(self, now: float) -> bool:
        return now - self.heard_at > QUIET_S

    def has_failed_link(self, peer_id: str) -> bool:
        return any(link.peer == peer_id and link.state == "failed" for link in self.heartbeat.links)

    def num_blocks_for(self, num_tokens: int, num_seqs: int) -> int:
        """An estimate: the full blocks, and one more for each sequence."""
        return num_tokens // self.info.block_size + num_seqs

    def utilization_with(self, num_tokens: int, num_seqs: int) -> float:
        """The largest share of its blocks, its windows or its sequence slots, if it took this request."""
        info = self.info
        block_share = (self._num_blocks + num_tokens // info.block_size + num_seqs) / info.blocks_total
        seq_share = (self._num_sequences + num_seqs) / info.max_num_seqs
        share = block_share if block_share > seq_share else seq_share
        return share if share > self._window_share else self._window_share

    # What the proxy has sent it and received from it.

    def count_order(self) -> None:
        self.num_orders += 1

    def count_report(self) -> None:
        self.num_reports += 1

    def record_placement(self, number: int) -> None:
        self.last_chosen = number

    def record_source(self, number: int) -> None:
        self.last_named_source = number

    def set_keeper_clock(self, clock: float) -> None:
        self.keeper_clock = clock

    def join_attempt(self) -> None:
        self.num_attempts += 1

    def leave_attempt(self) -> None:
        self.num_attempts -= 1

    def add_prompt(self, num_tokens: int, num_reused_tokens: int, sign: int = 1) -> None:
        self.own_load.prompt_tokens += sign * (num_tokens - num_reused_tokens)
        self.own_load.attention_pairs += sign * int(attention_pairs(num_reused_tokens, num_tokens))
        self.own_load.reused_tokens += sign * num_reused_tokens
        self._add_up_load()

    def remove_prompt(self, num_tokens: int, num_reused_tokens: int) -> None:
        self.add_prompt(num_tokens, num_reused_tokens, sign=-1)

    def add_sequences(self, num_seqs: int, num_blocks: int) -> None:
        self.own_load.sequences += num_seqs
        self.own_load.blocks += num_blocks
        self._add_up_load()

    def remove_sequences(self, num_seqs: int, num_blocks: int) -> None:
        self.add_sequences(-num_seqs, -num_blocks)

    def _add_up_load(self) -> None:
        """The router reads these sums for every worker on every request, and a request changes only two."""
        own = self.own_load
        other = self._other_load
        # How long a new prompt would wait here, in computed tokens.
        self.queue_cost = (
            own.prompt_tokens + other.prompt_tokens + own.reused_tokens // REUSED_TOKENS_PER_COST
        )
        self._num_blocks = own.blocks + other.blocks
        self._num_sequences = own.sequences + other.sequences
