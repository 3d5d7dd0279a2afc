"""`p2pkv status`, `drain` and `role`. They use a proxy's control port, so they need the cluster key."""

import json
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from typing import Annotated, Literal

import typer
import zmq
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.text import Text

from p2pkv.cli import streams
from p2pkv.cli.flags import option
from p2pkv.cli.fleet_table import balancing_lines, fleet_table
from p2pkv.net import keys, sockets
from p2pkv.net.addresses import join_address
from p2pkv.protocol.codec import WrongVersion
from p2pkv.protocol.control import (
    HEARTBEAT_INTERVAL_S,
    Command,
    FleetStatus,
    Heartbeat,
    Role,
    decode_to_operator,
)
from p2pkv.protocol.errors import SetupError
from p2pkv_proxy.app.config import ProxyConfig

ANSWER_TIMEOUT_S = 5
# Rates are averaged over this many polls. A poll's counters can be one heartbeat old, so a rate over a
# single second would jump about.
RATE_WINDOW = 5
DEFAULT_PROXIES = [join_address(ProxyConfig.host, ProxyConfig.control_port)]

app = typer.Typer()

Proxies = Annotated[
    list[str],
    option("proxy", "A proxy's control port, as HOST:PORT; repeatable. The first that answers is used."),
]
WorkerId = Annotated[str, typer.Argument(help="The worker's id, as `p2pkv status` shows it.")]
Heartbeats = dict[str, Heartbeat]  # by worker id


class ControlClient:
    """Sends commands to the first proxy that answers, and tries that proxy first from then on.

    It is for one thread.
    """

    def __init__(self, proxies: list[str], timeout_s: float = ANSWER_TIMEOUT_S) -> None:
        self._proxies = list(proxies)
        self._timeout_s = timeout_s
        self.status = FleetStatus([], [])  # the last answer

    def send(self, command: Command) -> Heartbeats:
        """Return each worker's latest heartbeat. An empty command asks only for those."""
        for proxy in self._proxies:
            with sockets.connect(zmq.DEALER, proxy, keys.derive(keys.cluster_key())) as socket:
                sockets.send(socket, command)
                for _, answer in sockets.Reader(socket, decode_to_operator).drain(self._timeout_s):
                    if isinstance(answer, WrongVersion):
                        raise SetupError(str(answer))
                    if not isinstance(answer, FleetStatus):
                        raise SetupError(answer.reason)
                    self._proxies.remove(proxy)
                    self._proxies.insert(0, proxy)
                    self.status = answer
                    return {heartbeat.info.id: heartbeat for heartbeat in answer.workers}
        raise SetupError(
            f"no proxy answers at {' or '.join(self._proxies)}. --proxy names its control port, "
            f"and {keys.VARIABLE} must be the same as the proxy's."
        )

    def drain(
        self, worker: str, new_role: Role | None, is_done: Callable[[Heartbeat], bool]
    ) -> Heartbeat | None:
        """Start a drain and print its progress. Return the heartbeat that `is_done`, or None if it left."""
        _check_id(worker)
        self.send(Command())
        if warning := last_of_role_warning(self.status, worker, new_role):
            print(f"warning: {warning}", file=sys.stderr, flush=True)
        heartbeat: Heartbeat | None = self.send(Command(worker, new_role))[worker]
        ordered_at = time.monotonic()
        last_printed = None
        while heartbeat and not is_done(heartbeat):
            if heartbeat.drain:
                num_requests = heartbeat.stats.running + heartbeat.stats.waiting
                if num_requests != last_printed:
                    noun = "request" if num_requests == 1 else "requests"
                    print(f"draining: {num_requests} {noun} left", flush=True)
                    last_printed = num_requests
            elif time.monotonic() - ordered_at > 2 * ANSWER_TIMEOUT_S:
                raise SetupError(f"{worker} is not draining; another order may have overruled this one")
            time.sleep(HEARTBEAT_INTERVAL_S)
            heartbeat = self.send(Command()).get(worker)
        return heartbeat


def _check_id(worker: str) -> None:
    if not 0 < len(worker) <= 256:
        raise SetupError(f"{worker[:64]!r} is no worker's id")


def last_of_role_warning(status: FleetStatus, worker: str, new_role: Role | None) -> str | None:
    roles = {each.info.id: each.info.role for each in status.workers if not each.drain}
    old_role = roles.pop(worker, None)
    remaining = [*roles.values(), *filter(None, [new_role])]
    if old_role is None or old_role in remaining:
        return None
    can_split = "prefill" in remaining and "decode" in remaining
    if can_split or set(remaining) == {"colocated"}:
        return None
    consequence = "new requests will get a 503"
    if remaining and status.has_role_fallback:
        consequence = "the remaining workers will do both phases"
    elif "colocated" in remaining:
        consequence = "only the colocated workers will get requests"
    return f"{worker} is the last {old_role} worker, so {consequence}"


@app.command()
def status(
    proxy: Proxies = DEFAULT_PROXIES,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print JSON with all that the proxy's /status route reports.")
    ] = False,
    watch: Annotated[
        bool, typer.Option("--watch", help="Update every second and show rates, until Ctrl-C.")
    ] = False,
) -> None:
    """List the fleet's workers."""
    client = ControlClient(proxy)
    console = Console()
    if not console.is_terminal:
        console.width = 200
    heartbeats = client.send(Command())
    if watch:
        _watch(client, heartbeats, as_json, console)
    elif as_json:
        print(json.dumps(client.status.describe(), indent=2))
    else:
        console.print(Group(fleet_table(console.width, heartbeats), *balancing_lines(client.status)))


@app.command()
def drain(worker: WorkerId, proxy: Proxies = DEFAULT_PROXIES) -> None:
    """Migrate a worker's requests to its peers, and wait until it has left the fleet."""
    client = ControlClient(proxy)
    client.drain(worker, new_role=None, is_done=lambda _: False)
    if worker not in client.status.drained:
        raise SetupError(f"the proxy lost {worker} in mid-drain; its process may still be there")
    print(f"{worker} has left")


@app.command()
def role(
    worker: WorkerId,
    role: Annotated[
        Literal["prefill", "decode", "colocated", "auto"],
        typer.Argument(help="The worker's new role, which no balancer changes. auto gives it back to them."),
    ],
    proxy: Proxies = DEFAULT_PROXIES,
) -> None:
    """Drain a worker and give it another role, without loading its weights again."""
    if role == "auto":
        _check_id(worker)
        ControlClient(proxy).send(Command(worker, role))
        print(f"a balancer may change the role of {worker}")
        return

    def has_new_role(heartbeat: Heartbeat) -> bool:
        return heartbeat.info.role == role and heartbeat.role_state.is_pinned and not heartbeat.drain

    if ControlClient(proxy).drain(worker, role, has_new_role) is None:
        raise SetupError(f"{worker} has left the fleet")
    print(f"{worker} is a {role} worker")


def _watch(client: ControlClient, heartbeats: Heartbeats, as_json: bool, console: Console) -> None:
    """Redraw the table in place on a terminal. Anywhere else, print each update below the last."""
    screen = Live(console=console, auto_refresh=False) if console.is_terminal and not as_json else None
    with suppress(KeyboardInterrupt), screen or nullcontext():
        for update in _updates(client, heartbeats, as_json, console):
            if screen:
                screen.update(update, refresh=True)
            elif as_json:
                print(update, flush=True)
            else:
                console.print(update)
            streams.check_stdout()


def _updates(
    client: ControlClient, heartbeats: Heartbeats, as_json: bool, console: Console
) -> Iterator[RenderableType]:
    """Yield an update every second, without end. While no proxy answers, the update is that error."""
    history = deque([(time.monotonic(), heartbeats)], maxlen=RATE_WINDOW)
    while True:
        oldest_at, oldest = history[0]
        newest_at, newest = history[-1]
        elapsed_s = newest_at - oldest_at
        if as_json:
            yield json.dumps(client.status.describe())
        else:
            table = fleet_table(console.width, newest, oldest if elapsed_s > 0 else {}, elapsed_s)
            yield Group(table, *balancing_lines(client.status))
        while True:
            time.sleep(1)
            try:
                heartbeats = client.send(Command())
                break
            except SetupError as error:
                yield json.dumps({"error": str(error)}) if as_json else Text(str(error), "red")
        history.append((time.monotonic(), heartbeats))
