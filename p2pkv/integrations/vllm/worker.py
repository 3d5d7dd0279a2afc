"""The connector's worker side. It starts the transfers that a step's metadata names, and polls them."""

import logging
import threading
import time
import uuid
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

import zmq
from torch import Tensor

from p2pkv.integrations.vllm.kv_cache import KVCacheView
from p2pkv.integrations.vllm.metadata import Claim, ConnectorMetadata, ServerInfo
from p2pkv.integrations.vllm.peers import PeerConnections
from p2pkv.integrations.vllm.receiver import KVReceiver, LoadOutcome
from p2pkv.integrations.vllm.sender import KVSender, SendOutcome
from p2pkv.integrations.vllm.settings import Settings
from p2pkv.net import sockets
from p2pkv.net.addresses import join_address
from p2pkv.net.keys import derive
from p2pkv.protocol.codec import Decoder
from p2pkv.transfer import SetupError, TransferEngine

log = logging.getLogger(__name__)

POLL_INTERVAL_S = 0.1


class FinishedRequests(NamedTuple):
    """The outcomes of transfers, by request id."""

    sending: dict[str, SendOutcome]
    recving: dict[str, LoadOutcome]


class ConnectorWorker:
    """Owns the transfer engine, the claims socket and the claims thread. Only vLLM's worker may call it.

    The claims thread serves the claims of decode servers and watches for dead peers. On vLLM's own thread, a
    claim would wait for the prefill of other prompts. `now` is the monotonic clock.
    """

    def __init__(self, settings: Settings, layers: Collection[Tensor], num_blocks: int) -> None:
        options = settings.options
        hosts = settings.hosts
        keys = derive(settings.cluster_key)
        self.engine = TransferEngine(
            f"vllm-{uuid.uuid4().hex}",
            device=next(iter(layers)).device,
            host=hosts.listening,
            advertise_host=hosts.advertised,
            port=settings.kv_port,
            data_port=options.data_port,
            transport=options.transport,
            verify=options.verify_kv,
            timeout=options.transfer_timeout,
            queue_timeout=options.hold_timeout + options.transfer_timeout,
            cluster_key=settings.cluster_key,
        )
        # Claims need a socket of their own, because an engine ignores a peer that it has not yet added.
        self._claim_socket = None
        claim_address = None
        try:
            kv_cache = KVCacheView(self.engine, layers, num_blocks)
            if settings.is_kv_producer:
                self._claim_socket, claim_port = sockets.bind(
                    zmq.PULL, hosts.listening, options.claim_port, "claims (claim_port)", keys
                )
                claim_address = join_address(hosts.advertised, claim_port)
        except (SetupError, ValueError):
            self.engine.close()
            raise
        self.server = ServerInfo(
            name=self.engine.name,
            address=self.engine.address,
            claim_address=claim_address,
            started_at=time.time(),
        )
        self.peers = PeerConnections(self.engine, keys)
        self.sender = KVSender(self.engine, kv_cache, self.peers, options.hold_timeout)
        self._receiver = KVReceiver(self.engine, kv_cache, self.peers, self.server, options.transfer_timeout)
        self._outcome_counts: Counter[str] = Counter()
        self._last_engine_stats = self.engine.stats()
        self._is_shut_down = threading.Event()
        self._claims_thread = threading.Thread(
            target=self._run_claims_thread, name="p2pkv-claims", daemon=True
        )
        self._claims_thread.start()

    def start_load_kv(self, metadata: ConnectorMetadata, now: float) -> None:
        for request_id, ticket_number in metadata.reqs_to_send.items():
            self.sender.add_request(request_id, ticket_number, now)
        for request_id, recv in metadata.reqs_to_recv.items():
            self._receiver.start_load(request_id, recv, now)
        for request_id in metadata.reqs_to_refuse:
            self._receiver.refuse(request_id)
        for ticket in metadata.tickets_to_release:
            self._receiver.release(ticket)

    def get_finished(self, now: float) -> FinishedRequests:
        finished = FinishedRequests(self.sender.get_finished(now), self._receiver.get_finished(now))
        self._outcome_counts.update(f"holds_{outcome}" for outcome in finished.sending.values())
        self._outcome_counts.update(f"loads_{outcome}" for outcome in finished.recving.values())
        return finished

    def take_stats(self) -> dict[str, int]:
        """The counts since the last call that returned any. They are empty until a request has finished."""
        stats = dict(self._outcome_counts)
        if stats:
            self._outcome_counts.clear()
            engine_stats = self.engine.stats()
            stats["bytes_sent"] = engine_stats.bytes_sent - self._last_engine_stats.bytes_sent
            stats["bytes_received"] = engine_stats.bytes_received - self._last_engine_stats.bytes_received
            self._last_engine_stats = engine_stats
        return stats

    def shutdown(self) -> None:
        self._is_shut_down.set()
        self._claims_thread.join()
        self.peers.close()
        self.engine.close()

    # On the claims thread.

    def _run_claims_thread(self) -> None:
        reader = sockets.Reader[Claim](self._claim_socket, Decoder(Claim)) if self._claim_socket else None
        while not self._is_shut_down.is_set():
            try:
                if reader:
                    self._serve_claims(reader)
                else:
                    self._is_shut_down.wait(POLL_INTERVAL_S)
                self.peers.remove_dead(time.monotonic())
            except Exception:
                log.exception("could not read claims or check on peers")
                self._is_shut_down.wait(POLL_INTERVAL_S)  # the fault may last, and this thread must not spin
        if self._claim_socket:
            sockets.unlisten(self._claim_socket)

    def _serve_claims(self, reader: sockets.Reader[Claim]) -> None:
        for _, claim in reader.drain(POLL_INTERVAL_S):
            if not isinstance(claim, Claim):
                continue
            try:
                self.sender.on_claim(claim)
            except Exception:  # a fault in one claim must not leave the others unserved
                log.exception("could not serve a claim")
