"""The `p2pkv bench` commands."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from p2pkv.bench.serve.config import LoadConfig, PromptsConfig, RequestConfig, ResultConfig, ServerConfig
from p2pkv.cli import process
from p2pkv.cli.flags import Greedy, build, with_flags
from p2pkv.protocol.errors import SetupError

if TYPE_CHECKING:
    import torch

    from p2pkv.bench.report import Row

app = typer.Typer(
    help="Load-test a server, or measure p2pkv beside the hardware's limits.", no_args_is_help=True
)

Device = Annotated[str, typer.Option(help="auto (a GPU if there is one), cpu, cuda or cuda:N.")]
JsonPath = Annotated[Path | None, typer.Option("--json", dir_okay=False, help="Also save the figures here.")]
Repeats = Annotated[int, typer.Option(min=1, help="Timed runs behind each median.")]


def _measure(device: str, json: Path | None, run: "Callable[[torch.device], list[Row]]") -> None:
    from p2pkv.bench.report import publish
    from p2pkv.worker.devices import choose_devices

    if json and not json.parent.is_dir():
        raise SetupError(f"--json: there is no folder {json.parent}")
    chosen = choose_devices(device)[0]
    publish(run(chosen), chosen, json)


@app.callback()
def _set_up() -> None:
    process.set_up("bench")


# A daemon's variables are no flags here: P2PKV_INSECURE, for one, means something else.
@app.command(cls=Greedy)
@with_flags(ServerConfig, PromptsConfig, RequestConfig, LoadConfig, ResultConfig, from_environment=False)
def serve(**flags: Any) -> None:
    """Load-test any OpenAI-compatible server. Exits 1 if a request fails or a canary is garbled."""
    import uvloop

    from p2pkv.bench.serve.run import run

    target, dataset = build(ServerConfig, flags), build(PromptsConfig, flags)
    request, load = build(RequestConfig, flags), build(LoadConfig, flags)
    if not uvloop.run(run(target, dataset, request, load, build(ResultConfig, flags))):
        raise typer.Exit(1)


@app.command()
def transfer(
    transport: Annotated[
        list[str] | None,
        typer.Option(help="cuda-ipc, nccl or tcp; repeatable. Default: all that the device has."),
    ] = None,
    tokens: Annotated[
        list[int] | None, typer.Option(min=1, help="A request's length; repeatable. Default: 1024 and 8192.")
    ] = None,
    device: Device = "auto",
    repeats: Repeats = 15,
    json: JsonPath = None,
) -> None:
    """Move one request's KV (Llama-3.1-8B's shape) between two processes, and through NIXL if installed."""
    from p2pkv.bench.transfer.run import run

    _measure(device, json, lambda chosen: run(chosen, transport or [], tokens or [1024, 8192], repeats))


@app.command()
def handoff(
    tokens: Annotated[int, typer.Option(min=1, max=16000, help="The prompt's length.")] = 8192,
    device: Device = "auto",
    repeats: Repeats = 9,
    json: JsonPath = None,
) -> None:
    """Time the first two tokens through real daemons on one device, split and colocated."""
    from p2pkv.bench.handoff import run

    _measure(device, json, lambda chosen: run(chosen, tokens, repeats))


@app.command()
def failover(device: Device = "auto", repeats: Repeats = 3, json: JsonPath = None) -> None:
    """Time the pause in a stream whose decode worker is killed, frozen or drained."""
    from p2pkv.bench.failover import run

    _measure(device, json, lambda chosen: run(chosen, repeats))


@app.command()
def isolation(
    only: Annotated[
        list[str] | None, typer.Option(help="A case's name, as in the table; repeatable. Default: all.")
    ] = None,
    device: Device = "auto",
    json: JsonPath = None,
) -> None:
    """Time the pause in a stream while another client sends the worst requests that we know."""
    from p2pkv.bench.isolation.run import run

    _measure(device, json, lambda chosen: run(chosen, only or []))


@app.command()
def engine(
    only: Annotated[
        list[str] | None,
        typer.Option(
            help="steps, http, hybrid, proxy, cpu or memory; repeatable. Default: all that suit the device."
        ),
    ] = None,
    device: Device = "auto",
    json: JsonPath = None,
) -> None:
    """Time prefill, decode and the proxy against their floors."""
    from p2pkv.bench.engine.run import run

    _measure(device, json, lambda chosen: run(chosen, only or []))
