"""A worker with the real step loop, scheduler and membership. Its steps take the time that a profile says."""

from collections.abc import Callable

from p2pkv.models.model import OnWritten
from p2pkv.planner.profile import Profile
from p2pkv.planner.simulation.clock import Clock
from p2pkv.planner.simulation.network import Network
from p2pkv.planner.simulation.sizes import scheduler_config, worker_info
from p2pkv.protocol.control import HEARTBEAT_INTERVAL_S, Heartbeat, LinkStatus, Report, Role, ToWorker
from p2pkv.protocol.costs import CostModel, StepShape
from p2pkv.protocol.membership import Membership, Peers, Results
from p2pkv.scheduling.reuse.commands import ReuseCommand
from p2pkv.scheduling.runner_io import Chunk, ForwardInput, RunnerOutput, SampleParams, SamplingInput
from p2pkv.scheduling.scheduler import Scheduler
from p2pkv.scheduling.transfers import TransferCommand
from p2pkv.worker.kv_transfer.messages import RankTransferEnded, RankTransferWithdrawn
from p2pkv.worker.loop import Event, Inbox, StepLoop, with_hashes

PROXY = "proxy"
OUTPUT_TOKEN = 0  # every sample is this one
LINK_OPENING_S = 0.5


class _Device:
    """The loop's runner and its costs. It owns the time on the worker's main thread.

    A call that would block moves that time on instead. So the worker runs ahead of the clock by up to a step,
    just while a real one would be deaf to its inbox.
    """

    def __init__(self, model: CostModel, is_gpu: bool) -> None:
        self.model = model
        self.thread_time = 0.0
        self._is_gpu = is_gpu
        self._forward_ends_at = 0.0
        self._output_at = 0.0
        self._num_samples = 0

    def forward(
        self, forward_input: ForwardInput, samples: list[SampleParams], on_written: OnWritten | None = None
    ) -> None:
        shape = StepShape.of_chunks((chunk.start, chunk.stop) for chunk in forward_input.chunks)
        self._forward_ends_at = max(self.thread_time, self._forward_ends_at) + self.model.step_s(shape)
        if not self._is_gpu:
            self.thread_time = self._forward_ends_at

    def sample(self, sampling: SamplingInput) -> None:
        self._output_at = self._forward_ends_at
        self._num_samples = len(sampling.rows)

    def output_is_ready(self) -> bool:
        return self._output_at <= self.thread_time

    def read_output(self) -> RunnerOutput:
        self.thread_time = max(self.thread_time, self._output_at)
        return RunnerOutput([OUTPUT_TOKEN] * self._num_samples)

    def add_step(self, shape: StepShape, seconds: float) -> None:
        """There is nothing to learn, since the steps take just what the model says."""


class SimulatedWorker:
    """Owns one worker's parts, and is its loop's coordinator. Only the clock's actions call it."""

    def __init__(
        self,
        worker_id: str,
        role: Role,
        profile: Profile,
        max_num_batched_tokens: int,
        clock: Clock,
        network: Network,
        to_proxy: Callable[[Heartbeat | Report], None],
    ) -> None:
        config = scheduler_config(profile, max_num_batched_tokens)
        self.membership = Membership(worker_id, role, [PROXY], drain_timeout_s=60)
        self.scheduler = Scheduler(config)
        self._clock = clock
        self._network = network
        self._to_proxy = to_proxy
        self._info = worker_info(worker_id, role, profile, config)
        self._device = _Device(profile.costs.model(), profile.is_gpu)
        self._inbox = Inbox()
        self._loop = StepLoop(
            self.scheduler,
            self._device,
            self._inbox,
            self._report,
            coordinator=self,
            costs=self._device,
            clock=lambda: self._device.thread_time,
        )
        self._is_stepping = False
        self._links_open_at: dict[str, float] = {}

    def on_message(self, message: ToWorker) -> None:
        self.membership.on_message(PROXY, message, self._clock.now)
        for event in self.membership.events:
            self.post(with_hashes(event, self.scheduler.config))
        self.membership.events.clear()

    def post(self, event: Event) -> None:
        self._inbox.put(event)
        self._wake()

    def beat(self) -> None:
        """Send a heartbeat now, and from now on at every interval."""
        now = self._clock.now
        self._clock.at(now + HEARTBEAT_INTERVAL_S, self.beat)
        if self.scheduler.prefixes.transfers.next_deadline() <= now:
            self._wake()
        links = [
            LinkStatus(peer, "open" if at <= now else "opening", "", bytes_per_s=self._network.bytes_per_s)
            for peer, at in self._links_open_at.items()
        ]
        stats = self.scheduler.stats()
        self.membership.tick(now, stats.is_idle)
        for _, heartbeat in self.membership.heartbeats(
            Heartbeat(self._info, stats, links, costs=self._device.model)
        ):
            self._to_proxy(heartbeat)

    def _wake(self) -> None:
        if not self._is_stepping:
            self._is_stepping = True
            self._clock.at(max(self._clock.now, self._device.thread_time), self._step)

    def _step(self) -> None:
        self._device.thread_time = self._clock.now
        self._is_stepping = self._loop.step() or not self._inbox.empty()
        if self._is_stepping:
            self._clock.at(self._device.thread_time, self._step)

    def _report(self, results: Results) -> None:
        """Reports are numbered as they leave, or a heartbeat would count one that is still to come."""
        self._clock.at(self._device.thread_time, self._send_reports, results)

    def _send_reports(self, results: Results) -> None:
        for _, report in self.membership.reports(results):
            self._to_proxy(report)

    # The coordinator.

    def set_peers(self, peers: Peers) -> None:
        open_at = self._clock.now + LINK_OPENING_S
        self._links_open_at = {
            peer: self._links_open_at.get(peer, open_at) for peer in sorted(peers.receivers)
        }

    def run(self, command: TransferCommand | ReuseCommand) -> None:
        self._clock.at(self._device.thread_time, self._network.run, self._info.id, command)

    def stream_callback(self, chunks: list[Chunk]) -> None:
        """The network takes the layers' early start into account by itself."""

    def on_rank_event(self, event: RankTransferWithdrawn | RankTransferEnded) -> None:
        raise AssertionError("the network reports whole transfers")
