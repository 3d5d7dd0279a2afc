"""The `p2pkv bench` commands."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from p2pkv.bench.serve.config import (
    LoadConfig,
    LoadTestConfig,
    MultiTurnConfig,
    PromptsConfig,
    RequestConfig,
    ResultConfig,
    ServerConfig,
    TraceConfig,
)
from p2pkv.cli import process
from p2pkv.cli.flags import MultiValueCommand, build_config, with_flags
from p2pkv.planner.config import MAX_GPUS, MAX_PROMPTS
from p2pkv.protocol.errors import SetupError

if TYPE_CHECKING:
    import torch

    from p2pkv.bench.report import Row

app = typer.Typer(
    help="Load-test a server, or compare p2pkv's speed with the hardware's limits.", no_args_is_help=True
)

Device = Annotated[str, typer.Option(help="auto (a GPU if there is one), cpu, cuda or cuda:N.")]
JsonPath = Annotated[
    Path | None, typer.Option("--json", dir_okay=False, help="Also save the figures in this JSON file.")
]
ProfileName = Annotated[
    str, typer.Option(help="A file from `p2pkv profile`, or the name of a shipped profile.")
]
Repeats = Annotated[int, typer.Option(min=1, help="Number of timed runs that each median is taken from.")]


def _require_folder(json_path: Path | None) -> None:
    if json_path and not json_path.parent.is_dir():
        raise SetupError(f"--json: there is no folder {json_path.parent}")


def _run_and_publish(
    device_name: str, json_path: Path | None, run: "Callable[[torch.device], list[Row]]"
) -> None:
    from p2pkv.bench.report import publish
    from p2pkv.worker.devices import choose_devices

    _require_folder(json_path)
    device = choose_devices(device_name)[0]
    publish(run(device), device, json_path)


@app.callback()
def _set_up() -> None:
    process.set_up_command("bench")


# These flags are not read from P2PKV_* variables, because those configure the daemons. P2PKV_INSECURE, for
# example, has nothing to do with this command's --insecure.
@app.command(cls=MultiValueCommand)
@with_flags(
    ServerConfig,
    PromptsConfig,
    MultiTurnConfig,
    TraceConfig,
    RequestConfig,
    LoadConfig,
    ResultConfig,
    from_environment=False,
)
def serve(**flags: Any) -> None:
    """Load-test any OpenAI-compatible server. Exits 1 if a request fails or a canary is garbled."""
    import uvloop

    from p2pkv.bench.serve.run import run

    config = LoadTestConfig(
        server=build_config(ServerConfig, flags),
        prompts=build_config(PromptsConfig, flags),
        turns=build_config(MultiTurnConfig, flags),
        trace=build_config(TraceConfig, flags),
        request=build_config(RequestConfig, flags),
        load=build_config(LoadConfig, flags),
        result=build_config(ResultConfig, flags),
    )
    passed = uvloop.run(run(config))
    if not passed:
        raise typer.Exit(1)


@app.command()
def transfer(
    transport: Annotated[
        list[str] | None,
        typer.Option(help="cuda-ipc, nccl or tcp; repeatable. Default: all that the device supports."),
    ] = None,
    tokens: Annotated[
        list[int] | None,
        typer.Option(min=1, help="The request's length in tokens; repeatable. Default: 1024 and 8192."),
    ] = None,
    device: Device = "auto",
    repeats: Repeats = 15,
    json: JsonPath = None,
) -> None:
    """Time the transfer of one Llama-3.1-8B request's KV between two processes, and NIXL's if installed."""
    from p2pkv.bench.transfer.run import run

    _run_and_publish(
        device, json, lambda chosen: run(chosen, transport or [], tokens or [1024, 8192], repeats)
    )


@app.command()
def handoff(
    tokens: Annotated[int, typer.Option(min=1, max=16000, help="The prompt's length in tokens.")] = 8192,
    device: Device = "auto",
    repeats: Repeats = 9,
    json: JsonPath = None,
) -> None:
    """Time a request's first two tokens on one device, with a handoff and on a colocated worker."""
    from p2pkv.bench.handoff import run

    _run_and_publish(device, json, lambda chosen: run(chosen, tokens, repeats))


@app.command()
def failover(device: Device = "auto", repeats: Repeats = 3, json: JsonPath = None) -> None:
    """Time the pause in a stream whose decode worker is killed, frozen or drained."""
    from p2pkv.bench.failover import run

    _run_and_publish(device, json, lambda chosen: run(chosen, repeats))


@app.command()
def isolation(
    only: Annotated[
        list[str] | None,
        typer.Option(help="Run only this case, named as in the results; repeatable. Default: all."),
    ] = None,
    device: Device = "auto",
    json: JsonPath = None,
) -> None:
    """Time the pause in a stream while another client sends the most expensive requests known."""
    from p2pkv.bench.isolation.run import run

    _run_and_publish(device, json, lambda chosen: run(chosen, only or []))


@app.command()
def engine(
    only: Annotated[
        list[str] | None,
        typer.Option(
            help="Run only this part: steps, shapes, http, hybrid, experts, fp8, mxfp4, delta-net, latent, "
            "saturated, windows, loading, proxy, agents, routing, cpu or memory; repeatable. Default: all "
            "that suit the device, except those from experts to saturated, and loading."
        ),
    ] = None,
    device: Device = "auto",
    json: JsonPath = None,
) -> None:
    """Time prefill, decode and the proxy, each beside a baseline that is measured in the same run."""
    from p2pkv.bench.engine.run import run

    _run_and_publish(device, json, lambda chosen: run(chosen, only or []))


@app.command()
def quality(
    model: Annotated[str, typer.Argument(help="Hub name or folder of the model.")],
    text: Annotated[
        Path | None, typer.Option(help="A file of UTF-8 to score. Default: Python's language reference.")
    ] = None,
    windows: Annotated[int, typer.Option(min=1, help="Number of passages of 1,024 tokens to score.")] = 16,
    device: Device = "auto",
    json: JsonPath = None,
) -> None:
    """Measure a model's perplexity with --quantization fp8 and with --kv-cache-dtype fp8, and without."""
    from p2pkv.bench.quality import run

    _run_and_publish(device, json, lambda chosen: run(chosen, model, text, windows))


@app.command()
def fleet_size(
    workers: Annotated[int, typer.Option(min=2, max=1024, help="The size of the large fleet.")] = 256,
    json: JsonPath = None,
) -> None:
    """Time the proxy's control plane for each request in a large simulated fleet, and in one of 16."""
    from p2pkv.planner.proxy_cost import run

    _run_and_publish("cpu", json, lambda _: run(small=16, large=workers))


@app.command()
def plan(
    profile: ProfileName,
    seconds: Annotated[
        int, typer.Option(min=1, max=3600, help="About how long the requests of each run keep arriving.")
    ] = 4,
    json: JsonPath = None,
) -> None:
    """Compare a plan's predictions with real daemons. Run it on the machine that the profile is from."""
    from p2pkv.planner.profile import read_profile

    _require_folder(json)
    measured = read_profile(profile)
    from p2pkv.bench.report import hardware, publish_as_they_come
    from p2pkv.planner.accuracy import mean_errors, run
    from p2pkv.worker.devices import choose_devices

    device = choose_devices("cuda" if measured.is_gpu else "cpu")[0]
    publish_as_they_come(run(measured, device, seconds), hardware(device), json, mean_errors)


@app.command(cls=MultiValueCommand)
def balancing(
    profile: ProfileName,
    gpus: Annotated[int, typer.Option(min=2, max=MAX_GPUS, help="Number of GPUs to divide.")] = 8,
    azure_trace: Annotated[
        list[Path] | None,
        typer.Option(exists=True, dir_okay=False, help="A trace in Azure's CSV format; repeatable."),
    ] = None,
    mooncake_trace: Annotated[
        list[Path] | None,
        typer.Option(exists=True, dir_okay=False, help="A trace in Mooncake's format; repeatable."),
    ] = None,
    only: Annotated[
        list[str] | None,
        typer.Option(
            help="Run only this load: agents, shifting, or a trace's file name without its suffix; "
            "repeatable. Default: all."
        ),
    ] = None,
    goodput: Annotated[
        list[str] | None,
        typer.Option(
            help="The limits, as for `p2pkv plan`. Default: by the profile and each load's prompts."
        ),
    ] = None,
    num_prompts: Annotated[
        int, typer.Option(min=24, max=MAX_PROMPTS, help="Number of requests in each load.")
    ] = 2000,
    json: JsonPath = None,
) -> None:
    """Simulate the balanced fleet, the best split and the best colocated workers on several loads."""
    from p2pkv.planner.profile import read_profile

    _require_folder(json)
    measured = read_profile(profile)
    from p2pkv.bench.report import publish_as_they_come
    from p2pkv.planner.comparison import Loads, run

    loads = Loads(measured, num_prompts, azure_trace or [], mooncake_trace or [])
    heading = f"Simulated: {measured.model} on {gpus} x {measured.hardware}"
    publish_as_they_come(run(measured, gpus, loads, only or [], goodput), heading, json)


@app.command()
def reuse(
    only: Annotated[
        list[str] | None,
        typer.Option(
            help="Run only this part: conversations, answers, host-tier or failover; repeatable. "
            "Default: all that suit the device."
        ),
    ] = None,
    device: Device = "auto",
    json: JsonPath = None,
) -> None:
    """Measure how much KV the fleet reuses in conversations and failovers, beside the best possible."""
    from p2pkv.bench.reuse.run import run

    _run_and_publish(device, json, lambda chosen: run(chosen, only or []))
