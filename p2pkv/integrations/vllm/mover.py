"""The worker's half: owns the transfer engine, carries out the scheduler's plans and reports what ended."""

import logging
import threading
import time
import uuid
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

import zmq
from torch import Tensor

from p2pkv.integrations.vllm.holder import Holder
from p2pkv.integrations.vllm.loader import Loader
from p2pkv.integrations.vllm.pages import Pages
from p2pkv.integrations.vllm.peers import Peers
from p2pkv.integrations.vllm.planner import Plan
from p2pkv.integrations.vllm.settings import Settings
from p2pkv.integrations.vllm.tickets import Claim, Endpoint
from p2pkv.net import sockets
from p2pkv.net.addresses import join_address
from p2pkv.net.keys import derive
from p2pkv.protocol.codec import Decoder
from p2pkv.transfer import SetupError, TransferEngine

log = logging.getLogger(__name__)

TICK_S = 0.1


class Outcomes(NamedTuple):
    """By request id."""

    holds: dict[str, str]
    loads: dict[str, str]


class Mover:
    """Times are the monotonic clock's."""

    def __init__(self, settings: Settings, layers: Collection[Tensor], num_blocks: int) -> None:
        options, hosts, keys = settings.options, settings.hosts, derive(settings.cluster_key)
        self.engine = engine = TransferEngine(
            f"vllm-{uuid.uuid4().hex}",
            device=next(iter(layers)).device,
            host=hosts.listening,
            advertise_host=hosts.advertised,
            port=settings.port,
            data_port=options.data_port,
            transport=options.transport,
            verify=options.verify_kv,
            timeout=options.transfer_timeout,
            queue_timeout=options.hold_timeout + options.transfer_timeout,
            cluster_key=settings.cluster_key,
        )
        # An engine hears only the peers that it has added, so a decode server introduces itself here.
        self._claims, claims_address = None, None
        try:
            pages = Pages(engine, layers, num_blocks)
            if settings.sends:
                self._claims, port = sockets.bind(
                    zmq.PULL, hosts.listening, options.claim_port, "claims (claim_port)", keys
                )
                claims_address = join_address(hosts.advertised, port)
        except (SetupError, ValueError):
            engine.close()
            raise
        self.endpoint = Endpoint(
            name=engine.name, address=engine.address, claims=claims_address, started_at=time.time()
        )
        self.peers = Peers(engine, keys)
        self.holder = Holder(engine, pages, self.peers, options.hold_timeout)
        self.loader = Loader(engine, pages, self.peers, self.endpoint, options.transfer_timeout)
        self._counts: Counter[str] = Counter()
        self._counted = engine.stats()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="p2pkv-claims", daemon=True)
        self._thread.start()

    def start(self, plan: Plan, now: float) -> None:
        for request_id, number in plan.holds.items():
            self.holder.hold(request_id, number, now)
        for request_id, load in plan.loads.items():
            self.loader.load(request_id, load, now)
        for request_id in plan.refusals:
            self.loader.refuse(request_id)
        for ticket in plan.releases:
            self.loader.release(ticket)

    def poll(self, now: float) -> Outcomes:
        ended = Outcomes(self.holder.poll(now), self.loader.poll(now))
        self._counts.update(f"holds_{outcome}" for outcome in ended.holds.values())
        self._counts.update(f"loads_{outcome}" for outcome in ended.loads.values())
        return ended

    def take_counts(self) -> dict[str, int]:
        """What has happened since the last call. Empty until a hold or a load has ended."""
        counts, self._counts = self._counts, Counter()
        if counts:
            before, self._counted = self._counted, self.engine.stats()
            counts["bytes_sent"] = self._counted.bytes_sent - before.bytes_sent
            counts["bytes_received"] = self._counted.bytes_received - before.bytes_received
        return dict(counts)

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        self.peers.close()
        self.engine.close()

    def _run(self) -> None:
        """Off the step loop, where a claim would wait for other prompts' prefill."""
        reader = sockets.Reader[Claim](self._claims, Decoder(Claim)) if self._claims else None
        while not self._closed.wait(0 if reader else TICK_S):
            try:
                for _, claim in reader.drain(TICK_S) if reader else ():
                    if isinstance(claim, Claim):
                        self._serve(claim)
                self.peers.sweep(time.monotonic())
            except Exception:
                log.exception("could not read claims or check on peers")
                self._closed.wait(TICK_S)  # the fault may last, and this thread must not spin
        if self._claims:
            sockets.unlisten(self._claims)

    def _serve(self, claim: Claim) -> None:
        try:
            self.holder.serve(claim)
        except Exception:  # one claim's fault must not leave the others unserved
            log.exception("could not serve a claim")
