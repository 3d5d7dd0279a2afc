"""The `p2pkv doctor` command."""

from typing import Annotated

import typer
from rich.console import Console
from rich.text import Text

from p2pkv.cli import process
from p2pkv.cli.flags import option
from p2pkv_proxy.app.config import ProxyConfig

app = typer.Typer()

_COLOURS = {"ok": "green", "warn": "yellow", "fail": "red"}


@app.command()
def doctor(
    device: Annotated[
        str, option("device", "auto (every GPU, if there is one), cpu, cuda or cuda:N.")
    ] = "auto",
    host: Annotated[str, option("host", "Address that the daemons will listen on.")] = ProxyConfig.host,
    port: Annotated[
        int, option("port", "The proxy's HTTP port. Any port that is set to 0 is not checked.")
    ] = ProxyConfig.port,
    control_port: Annotated[
        int, option("control_port", "The proxy's control port.")
    ] = ProxyConfig.control_port,
    kv_port: Annotated[int, option("kv_port", "A worker's port for transfer metadata.")] = 0,
    kv_data_port: Annotated[int, option("kv_data_port", "A worker's port for the tcp transport's data.")] = 0,
    metrics_port: Annotated[int, option("metrics_port", "A worker's port for metrics.")] = 0,
) -> None:
    """Check the GPU, CuPy, NCCL and the ports, and run a real transfer. Exits 1 if a check fails."""
    process.set_up_command("doctor")
    from p2pkv.doctor.run import run_checks

    all_ports = {
        "--port": port,
        "--control-port": control_port,
        "--kv-port": kv_port,
        "--kv-data-port": kv_data_port,
        "--metrics-port": metrics_port,
    }
    port_by_flag = {flag: number for flag, number in all_ports.items() if number != 0}
    console = Console(soft_wrap=True)
    num_failed = 0
    for finding in run_checks(device, host, port_by_flag):
        verdict = (f"{finding.verdict:<5}", _COLOURS[finding.verdict])
        console.print(Text.assemble(verdict, f"{finding.subject:<15} {finding.detail}"))
        if finding.fix:
            console.print(Text(f"{'':<21}{finding.fix}"))
        if finding.verdict == "fail":
            num_failed += 1
    if num_failed:
        console.print(Text(f"\n{num_failed} of the checks failed."))
        raise typer.Exit(1)
    console.print(Text("\nThis machine can run p2pkv."))
