"""One rank's part in a pull, at either end.

The puller allocates its blocks before it asks, and accepts on the engine's thread as soon as the answer
comes. So a pull waits for the source's step loop once, and never for its own.
"""

from concurrent.futures import Future
from functools import partial

from p2pkv.protocol.codec import BadFrame, encode
from p2pkv.protocol.prefixes import PullAnswer, Tier, TokenRun, decode_pull_answer
from p2pkv.scheduling.reuse.commands import PullPrefix, ServePrefix
from p2pkv.transfer import Incoming, Outgoing, Span, TransferError
from p2pkv.transfer.worker_engine import WorkerEngine
from p2pkv.worker.kv_transfer.sharding import PeerLayout, RankTransferPlan, ShardedPool


class RankPulls:
    """Owns no state. The thread that launches steps calls it."""

    def __init__(self, engine: WorkerEngine, pools: dict[Tier, dict[int, ShardedPool]]) -> None:
        self._engine = engine
        self._pools = pools

    def serve(self, command: ServePrefix, peer: str, plan: RankTransferPlan, layout: PeerLayout) -> Outgoing:
        spans = []
        for run in command.runs:
            spans += self._spans(run.tokens, run.tier, run.blocks, run.tokens.start, plan, layout)
        answer = encode(PullAnswer(command.stop, [run.tokens for run in command.runs]))
        outgoing = self._engine.offer(peer, command.transfer_id, spans, label=answer)
        outgoing.seal(note=answer)
        return outgoing

    def pull(self, command: PullPrefix, peer: str, plan: RankTransferPlan, layout: PeerLayout) -> Incoming:
        if layout.has_fp8_kv and not any(pool.spec.is_fp8 for pool in self._pools["device"].values()):
            raise TransferError("a prefix in fp8 must not enter an unquantized prefix cache")
        if plan.ranks == (0, 0):
            self._engine.notify(peer, encode(command.request))
        # The scheduler allocates only blocks whose last user it has read back, so rank 0 need not wait for
        # the steps that are running. Another rank may not have finished that earlier step yet.
        expect = self._engine.expect if plan.receiver else self._engine.expect_into_idle_memory
        incoming = expect(peer, command.transfer_id)
        incoming.offered.add_done_callback(partial(self._accept, command, plan, layout, incoming))
        return incoming

    def _accept(
        self,
        command: PullPrefix,
        plan: RankTransferPlan,
        layout: PeerLayout,
        incoming: Incoming,
        label: Future[bytes],
    ) -> None:
        try:
            answer = decode_pull_answer(label.result())
            request = command.request
            starts = list(request.starts)
            for group, pool in self._pools["device"].items():
                starts[group] = max(
                    starts[group], pool.spec.first_token_needed(answer.stop, request.block_size)
                )
            if not answer.fits(request, starts, command.stop):
                raise BadFrame("the source has offered other tokens than were asked for")
            spans = []
            for run in answer.runs:
                spans += self._spans(
                    run, "device", command.blocks[run.group], starts[run.group], plan, layout
                )
            incoming.accept(spans)
        except (TransferError, BadFrame) as error:
            incoming.cancel(str(error))

    def _spans(
        self,
        run: TokenRun,
        tier: Tier,
        blocks: list[int],
        first_token: int,
        plan: RankTransferPlan,
        layout: PeerLayout,
    ) -> list[Span]:
        """The spans of a run. `blocks` begin with the one that holds `first_token`."""
        pools = self._pools[tier]
        if run.group not in pools:  # the group has no layers
            return []
        pool = pools[run.group]
        # A span's block table begins at the sequence's first row. Its entries before the run are never read.
        first_row = pool.spec.rows_of(first_token, run.stop).start
        block_table = [0] * (first_row // pool.rows_per_block) + blocks
        return pool.spans(block_table, pool.spec.rows_of(run.start, run.stop), plan.heads, layout)
