"""The commands."""

import errno
import logging
import sys
from typing import Annotated, Any, NoReturn

import typer

from p2pkv.cli import bench, doctor, logs, operate, process, streams
from p2pkv.cli.flags import build, option, with_flags
from p2pkv.cli.logs import LogConfig
from p2pkv.protocol.control import Role
from p2pkv.protocol.errors import SetupError
from p2pkv.worker.config import WorkerConfig
from p2pkv_proxy.app.config import ProxyConfig

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STORAGE_ERRORS = errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS
NO_TEMPORARY_FOLDER = "No usable temporary directory"  # how `tempfile` says that it could write to none

Model = Annotated[
    str, typer.Argument(envvar="P2PKV_MODEL", show_envvar=False, help="A hub name or a folder.")
]

app = typer.Typer(
    help="Serve language models with prefill and decode in separate daemons. "
    "Each flag of a daemon can also be set as a variable: --max-model-len is P2PKV_MAX_MODEL_LEN.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.command()
@with_flags(ProxyConfig, WorkerConfig, LogConfig)
def serve(
    model: Model = DEFAULT_MODEL,
    prefill: Annotated[
        int | None, option("prefill", "Prefill workers. Default: 1, or 0 beside colocated ones.", min=0)
    ] = None,
    decode: Annotated[
        int | None, option("decode", "Decode workers. Default: 1, or 0 beside colocated ones.", min=0)
    ] = None,
    colocated: Annotated[int, option("colocated", "Workers that do both phases.", min=0)] = 0,
    control_port: Annotated[
        int | None, option("control_port", "Port that workers connect to. Default: 30001 if it is free.")
    ] = None,
    **flags: Any,
) -> None:
    """Start a proxy and its workers on this machine."""
    log_config = build(LogConfig, flags)
    process.set_up_daemon("serve", log_config)
    from p2pkv.cli.serve import Deployment, usual_control_port

    pairs = int(not colocated or bool(prefill or decode))
    counts: dict[Role, int] = {
        "prefill": pairs if prefill is None else prefill,
        "decode": pairs if decode is None else decode,
        "colocated": colocated,
    }
    flags["control_port"] = usual_control_port() if control_port is None else control_port
    Deployment(model, counts, build(ProxyConfig, flags), build(WorkerConfig, flags), log_config).run()
    process.leave(0)


@app.command()
@with_flags(ProxyConfig, LogConfig)
def proxy(model: Model, **flags: Any) -> None:
    """Serve OpenAI's API, and route requests over the workers that register."""
    process.set_up_daemon("proxy", build(LogConfig, flags))
    config = build(ProxyConfig, flags)
    config.check_exposure()
    from p2pkv.models.checkpoint import locate, locate_tokenizer
    from p2pkv.models.families import describe_shape
    from p2pkv_proxy.app.server import run_proxy

    shape = describe_shape(locate(model, config.revision, weights=False))
    run_proxy(model, shape, locate_tokenizer(model, config.revision, config.tokenizer), config)
    process.leave(0)


def _add_worker_command(role: Role, text: str) -> None:
    @app.command(role, help=text)
    @with_flags(WorkerConfig, LogConfig)
    def worker(
        model: Model,
        proxy: Annotated[
            list[str], option("proxy", "A proxy's control port, as HOST:PORT; repeatable.")
        ] = operate.USUAL_PROXY,
        **flags: Any,
    ) -> None:
        process.set_up_daemon(role, build(LogConfig, flags))
        config = build(WorkerConfig, flags)
        from p2pkv.worker.daemon import Worker

        Worker(role, model, proxy, config).run()
        process.leave(0)


_add_worker_command(
    "prefill", "Run a worker that computes prompts and first tokens, then hands requests off."
)
_add_worker_command("decode", "Run a worker that continues the requests that prefill workers hand it.")
_add_worker_command("colocated", "Run a worker that does both phases itself.")
app.add_typer(operate.app)
app.add_typer(doctor.app)
app.add_typer(bench.app, name="bench")


def main() -> None:
    streams.guard()
    try:
        _run_command()
    except SetupError as error:
        _refuse(str(error))
    except Exception as error:
        if isinstance(error, OSError) and error.errno in STORAGE_ERRORS:  # a cache or a temporary file
            _refuse(f"cannot write {error.filename or 'a file'}: {error.strerror}")
        if isinstance(error, FileNotFoundError) and NO_TEMPORARY_FOLDER in str(error):
            _refuse(f"{error.strerror}; are their disks full? TMPDIR names another")
        process.crash(error)


def _run_command() -> None:
    try:
        app(prog_name="p2pkv")
    except SystemExit:  # which is how Typer ends every command
        streams.check_stdout()
        raise


def _refuse(message: str) -> NoReturn:
    if logs.is_json():
        logging.critical("%s", message)
    else:
        print(f"error: {message}", file=sys.stderr)
    process.leave(1)
