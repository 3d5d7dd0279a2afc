"""`p2pkv status`, `drain` and `role`. They go to a proxy's control port, so the cluster key guards them."""

import json
import time
from collections.abc import Callable
from typing import Annotated

import typer
import zmq
from rich.console import Console
from rich.markup import escape
from rich.table import Table

from p2pkv.cli.flags import option
from p2pkv.net import keys, sockets
from p2pkv.protocol.codec import WrongVersion
from p2pkv.protocol.control import HEARTBEAT_INTERVAL_S, Command, Heartbeat, Role, Survey, decode_to_operator
from p2pkv.protocol.errors import SetupError

ANSWER_TIMEOUT_S = 5

app = typer.Typer()

Proxy = Annotated[
    list[str], option("proxy", "A proxy's control port, as HOST:PORT. Of several, the first that answers.")
]
WorkerId = Annotated[str, typer.Argument(help="The worker's id, as `p2pkv status` shows it.")]
USUAL_PROXY = ["127.0.0.1:30001"]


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
) -> None:
    """List the fleet's workers."""
    beats = _Line(proxy).ask(Command()).values()
    if as_json:
        print(json.dumps({"workers": [beat.describe() for beat in beats]}, indent=2))
        return
    table = Table("id", "role", "state", "pid", "device", "running", "waiting", "blocks", "links", box=None)
    for beat in beats:
        row = beat.describe()
        row["blocks"] = f"{row['blocks_in_use']}/{row['blocks_total']}"
        row["links"] = " ".join(link.transport or link.state for link in beat.links)
        table.add_row(*(escape(str(row[str(column.header)])) for column in table.columns))
    Console(width=200).print(table)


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
