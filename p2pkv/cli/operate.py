"""`p2pkv status`, `drain` and `role`. They go to a proxy's control port, so the cluster key guards them."""

import json
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from typing import Annotated

import typer
import zmq
from rich.console import Console, RenderableType
from rich.live import Live
from rich.text import Text

from p2pkv.cli import streams
from p2pkv.cli.flags import option
from p2pkv.cli.fleet_table import fleet_table
from p2pkv.net import keys, sockets
from p2pkv.net.addresses import join_address
from p2pkv.protocol.codec import WrongVersion
from p2pkv.protocol.control import HEARTBEAT_INTERVAL_S, Command, Heartbeat, Role, Survey, decode_to_operator
from p2pkv.protocol.errors import SetupError
from p2pkv_proxy.app.config import ProxyConfig

ANSWER_TIMEOUT_S = 5
RATE_WINDOW = 5  # surveys; each is up to a heartbeat old, which would make a one-second rate jump

app = typer.Typer()

Proxy = Annotated[
    list[str], option("proxy", "A proxy's control port, as HOST:PORT. Of several, the first that answers.")
]
WorkerId = Annotated[str, typer.Argument(help="The worker's id, as `p2pkv status` shows it.")]
USUAL_PROXY = [join_address(ProxyConfig.host, ProxyConfig.control_port)]


class _Line:
    def __init__(self, proxies: list[str]) -> None:
        self._proxies = list(proxies)
        self.drained: list[str] = []

    def ask(self, command: Command) -> dict[str, Heartbeat]:
        for proxy in self._proxies:
            with sockets.connect(zmq.DEALER, proxy, keys.derive(keys.cluster_key())) as socket:
                sockets.send(socket, command)
                for _, answer in sockets.Reader(socket, decode_to_operator).drain(ANSWER_TIMEOUT_S):
                    if not isinstance(answer, Survey):
                        raise SetupError(str(answer) if isinstance(answer, WrongVersion) else answer.reason)
                    self._proxies.sort(key=proxy.__ne__)
                    self.drained = answer.drained
                    return {beat.info.id: beat for beat in answer.workers}
        raise SetupError(
            f"no proxy answers at {' or '.join(self._proxies)}. --proxy names its control port, "
            f"and {keys.VARIABLE} must be the same as the proxy's."
        )

    def drain(self, worker: str, role: Role | None, done: Callable[[Heartbeat], bool]) -> Heartbeat | None:
        """Order a drain and follow it, until the worker is `done` or gone."""
        if not 0 < len(worker) <= 256:
            raise SetupError(f"{worker[:64]!r} is no worker's id")
        beat: Heartbeat | None = self.ask(Command(worker, role))[worker]
        shown, ordered_at = None, time.monotonic()
        while beat and not done(beat):
            if beat.drain and shown != (shown := beat.stats.running + beat.stats.waiting):
                print(f"draining: {shown} requests left", flush=True)
            if not beat.drain and time.monotonic() - ordered_at > 2 * ANSWER_TIMEOUT_S:
                raise SetupError(f"{worker} is not draining; another order may have overruled this one")
            time.sleep(HEARTBEAT_INTERVAL_S)
            beat = self.ask(Command()).get(worker)
        return beat


@app.command()
def status(
    proxy: Proxy = USUAL_PROXY,
    as_json: Annotated[bool, typer.Option("--json", help="Print all that /status gives.")] = False,
    watch: Annotated[
        bool, typer.Option("--watch", help="Update each second, with rates, until Ctrl-C.")
    ] = False,
) -> None:
    """List the fleet's workers."""
    line, console = _Line(proxy), Console()
    if not console.is_terminal:
        console.width = 200
    beats = line.ask(Command())
    if not watch:
        if as_json:
            print(_as_json(beats, indent=2))
        else:
            console.print(fleet_table(console.width, beats))
        return
    screen = Live(console=console, auto_refresh=False) if console.is_terminal and not as_json else None
    with suppress(KeyboardInterrupt), screen or nullcontext():
        for view in _views(line, beats, as_json, console):
            if screen:
                screen.update(view, refresh=True)
            elif as_json:
                print(view, flush=True)
            else:
                console.print(view)
            streams.check_stdout()


def _views(
    line: _Line, beats: dict[str, Heartbeat], as_json: bool, console: Console
) -> Iterator[RenderableType]:
    """One a second, for ever. A proxy that restarts does not end them."""
    history = deque([(time.monotonic(), beats)], RATE_WINDOW)
    while True:
        (then, before), (now, beats) = history[0], history[-1]
        before = before if now > then else {}
        yield _as_json(beats) if as_json else fleet_table(console.width, beats, before, now - then)
        while True:
            time.sleep(1)
            try:
                beats = line.ask(Command())
                break
            except SetupError as error:
                yield json.dumps({"error": str(error)}) if as_json else Text(str(error), "red")
        history.append((time.monotonic(), beats))


def _as_json(beats: dict[str, Heartbeat], indent: int | None = None) -> str:
    return json.dumps({"workers": [beat.describe() for beat in beats.values()]}, indent=indent)


@app.command()
def drain(worker: WorkerId, proxy: Proxy = USUAL_PROXY) -> None:
    """Move a worker's requests to its peers, and wait until it has left."""
    (line := _Line(proxy)).drain(worker, None, lambda _: False)
    if worker not in line.drained:
        raise SetupError(f"the proxy lost {worker} in mid-drain; its process may still be there")
    print(f"{worker} has left")


@app.command()
def role(
    worker: WorkerId,
    role: Annotated[Role, typer.Argument(help="What it is to do.")],
    proxy: Proxy = USUAL_PROXY,
) -> None:
    """Drain a worker and give it another role, without loading its weights again."""
    if not _Line(proxy).drain(worker, role, lambda beat: beat.info.role == role and not beat.drain):
        raise SetupError(f"{worker} has left the fleet")
    print(f"{worker} is a {role} worker")
