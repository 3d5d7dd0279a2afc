"""`p2pkv profile` and `p2pkv plan`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from p2pkv.bench.serve.config import MultiTurnConfig, PromptsConfig, TraceConfig
from p2pkv.cli import process
from p2pkv.cli.daemon_command import DaemonCommand, FileConfig
from p2pkv.cli.flags import MultiValueCommand, build_config, with_flags
from p2pkv.cli.logs import LogConfig
from p2pkv.planner.config import MAX_GPUS, PlanConfig
from p2pkv.protocol.errors import SetupError
from p2pkv.worker.config import WorkerConfig

app = typer.Typer()


@app.command(cls=DaemonCommand)
@with_flags(FileConfig, from_environment=False)
@with_flags(WorkerConfig, LogConfig)
def profile(
    model: Annotated[str, typer.Argument(help="A model's hub name or folder.")],
    output: Annotated[Path, typer.Option(dir_okay=False, help="The file to save the profile in.")],
    **flags: Any,
) -> None:
    """Measure a model's steps on this machine, for `p2pkv plan`. Give it its workers' flags."""
    config = build_config(WorkerConfig, flags)
    _require_folder("--output", output)
    from p2pkv.planner.profile import write_profile
    from p2pkv.planner.profiler import measure_profile

    write_profile(measure_profile(model, config), output)
    print(f"Saved {output}")
    process.exit_now(0)


@app.command(cls=MultiValueCommand)
@with_flags(PlanConfig, PromptsConfig, MultiTurnConfig, TraceConfig, from_environment=False)
def plan(
    profile: Annotated[
        str, typer.Option(help="A file from `p2pkv profile`, or the name of a shipped profile.")
    ],
    gpus: Annotated[int, typer.Option(min=1, max=MAX_GPUS, help="Number of GPUs to divide.")],
    json: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Also save the plan in this JSON file.")
    ] = None,
    plot: Annotated[
        Path | None,
        typer.Option(dir_okay=False, help="The PNG file to draw. Default: plan.png, or as --json."),
    ] = None,
    **flags: Any,
) -> None:
    """Simulate each layout of some GPUs on a workload, and give the command that starts the best."""
    process.set_up_command("plan")
    config = build_config(PlanConfig, flags)
    workload_flags = (
        build_config(PromptsConfig, flags),
        build_config(MultiTurnConfig, flags),
        build_config(TraceConfig, flags),
    )
    plot = plot or (json or Path("plan")).with_suffix(".png")
    if plot.suffix.lower() != ".png" or plot == json:
        raise SetupError(f"the plot needs a file of its own that ends in .png, unlike {plot}; see --plot")
    _require_folder("--json", json)
    _require_folder("--plot", plot)
    from p2pkv.planner.profile import read_profile

    measured = read_profile(profile)
    from p2pkv.planner.plan import make_plan

    result = make_plan(measured, gpus, config, *workload_flags)
    result.print()
    if json:
        result.save_json(json)
    result.save_plot(plot)
    print(f"Saved {f'{json} and ' if json else ''}{plot}")
    if result.best is None:
        raise typer.Exit(1)


def _require_folder(flag: str, path: Path | None) -> None:
    if path and not path.parent.is_dir():
        raise SetupError(f"{flag}: there is no folder {path.parent}")
