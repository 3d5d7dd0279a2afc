"""The entry point, and the commands that start daemons."""

import errno
import logging
import sys
from typing import Annotated, Any, NoReturn

import typer

from p2pkv.cli import bench, doctor, logs, operate, plan, process, streams
from p2pkv.cli.daemon_command import DaemonCommand, FileConfig
from p2pkv.cli.flags import build_config, option, with_flags
from p2pkv.cli.logs import LogConfig
from p2pkv.protocol.control import Role
from p2pkv.protocol.errors import SetupError
from p2pkv.worker.config import WorkerConfig
from p2pkv_proxy.app.config import ProxyConfig

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STORAGE_ERRORS = errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS
NO_TEMPORARY_FOLDER = "No usable temporary directory"  # from the error that `tempfile` raises

Model = Annotated[
    str, typer.Argument(envvar="P2PKV_MODEL", show_envvar=False, help="A model's hub name or folder.")
]

app = typer.Typer(
    help="Serve language models with prefill and decode in separate daemons. "
    "Each flag of a daemon but --config can also be set as an environment variable: "
    "--max-model-len is P2PKV_MAX_MODEL_LEN.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _print_version(is_requested: bool) -> None:
    """The version is written only in pyproject.toml, and reaches us through the package's metadata."""
    if not is_requested:
        return
    from importlib import metadata

    try:
        print(f"p2pkv {metadata.version('p2pkv')}")
    except metadata.PackageNotFoundError as error:
        raise SetupError("p2pkv is not installed, so its version is unknown; run `pip install .`") from error
    raise typer.Exit


@app.callback()
def _global_flags(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit."),
    ] = False,
) -> None:
    """Declares the flags that come before a command."""


@app.command(cls=DaemonCommand)
@with_flags(FileConfig, from_environment=False)
@with_flags(ProxyConfig, WorkerConfig, LogConfig)
def serve(
    model: Model = DEFAULT_MODEL,
    prefill: Annotated[
        int | None,
        option("prefill", "Number of prefill workers. Default: 1, or 0 if only --colocated is given.", min=0),
    ] = None,
    decode: Annotated[
        int | None,
        option("decode", "Number of decode workers. Default: 1, or 0 if only --colocated is given.", min=0),
    ] = None,
    colocated: Annotated[
        int, option("colocated", "Number of workers that do both prefill and decode.", min=0)
    ] = 0,
    control_port: Annotated[
        int | None,
        option(
            "control_port", "Port that workers connect to. Default: 30001, or a free port if that is taken."
        ),
    ] = None,
    **flags: Any,
) -> None:
    """Start a proxy and its workers on this machine."""
    log_config = build_config(LogConfig, flags)
    from p2pkv.cli.serve import Deployment, default_control_port

    is_colocated_only = colocated and not prefill and not decode
    default_count = 0 if is_colocated_only else 1
    worker_counts: dict[Role, int] = {
        "prefill": default_count if prefill is None else prefill,
        "decode": default_count if decode is None else decode,
        "colocated": colocated,
    }
    flags["control_port"] = default_control_port() if control_port is None else control_port
    proxy_config = build_config(ProxyConfig, flags)
    worker_config = build_config(WorkerConfig, flags)
    Deployment(model, worker_counts, proxy_config, worker_config, log_config).run()
    process.exit_now(0)


@app.command(cls=DaemonCommand)
@with_flags(FileConfig, from_environment=False)
@with_flags(ProxyConfig, LogConfig)
def proxy(model: Model, **flags: Any) -> None:
    """Serve OpenAI's API, and route requests to the workers that register with this proxy."""
    config = build_config(ProxyConfig, flags)
    config.check_exposure()
    from p2pkv.models.checkpoint import locate, locate_tokenizer
    from p2pkv.models.config import register_model_type
    from p2pkv.models.families import describe_shape
    from p2pkv_proxy.app.server import run_proxy

    model_folder = locate(model, config.revision, weights=False, download_dir=config.download_dir)
    shape = describe_shape(model_folder, config.hf_overrides)
    register_model_type(model_folder)
    tokenizer_folder = locate_tokenizer(model, config.revision, config.tokenizer, config.download_dir)
    run_proxy(model, shape, model_folder, tokenizer_folder, config)
    process.exit_now(0)


def _add_worker_command(role: Role, help_text: str) -> None:
    @app.command(role, help=help_text, cls=DaemonCommand)
    @with_flags(FileConfig, from_environment=False)
    @with_flags(WorkerConfig, LogConfig)
    def worker(
        model: Model,
        proxy: Annotated[
            list[str], option("proxy", "A proxy's control port, as HOST:PORT; repeatable.")
        ] = operate.DEFAULT_PROXIES,
        **flags: Any,
    ) -> None:
        config = build_config(WorkerConfig, flags)
        from p2pkv.worker.daemon import Worker

        Worker(role, model, proxy, config).run()
        process.exit_now(0)


_add_worker_command(
    "prefill", "Run a worker that computes prompts and first tokens, then hands requests off."
)
_add_worker_command("decode", "Run a worker that continues the requests that prefill workers hand off.")
_add_worker_command("colocated", "Run a worker that does both prefill and decode.")
app.add_typer(operate.app)
app.add_typer(plan.app)
app.add_typer(doctor.app)
app.add_typer(bench.app, name="bench")


def main() -> None:
    streams.install_direct_outputs()
    try:
        _run_command()
    except SetupError as error:
        _exit_with_error(str(error))
    except Exception as error:
        if isinstance(error, OSError) and error.errno in STORAGE_ERRORS:  # a cache or a temporary file
            _exit_with_error(f"cannot write {error.filename or 'a file'}: {error.strerror}")
        if isinstance(error, FileNotFoundError) and NO_TEMPORARY_FOLDER in str(error):
            _exit_with_error(f"{error.strerror}; are their disks full? TMPDIR names another")
        process.crash(error)


def _run_command() -> None:
    try:
        app(prog_name="p2pkv")
    except SystemExit:  # typer ends every command with this, even one that succeeds
        streams.check_stdout()
        raise


def _exit_with_error(message: str) -> NoReturn:
    if logs.is_json():
        logging.critical("%s", message)
    else:
        print(f"error: {message}", file=sys.stderr)
    process.exit_now(1)
