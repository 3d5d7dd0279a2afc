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
    port: Annotated[int, option("port", "The proxy's HTTP port. 0 leaves a port out.")] = ProxyConfig.port,
    control_port: Annotated[int, option("control_port", "Its control port.")] = ProxyConfig.control_port,
    kv_port: Annotated[int, option("kv_port", "A worker's port for transfer metadata.")] = 0,
    kv_data_port: Annotated[int, option("kv_data_port", "Its port for the tcp transport.")] = 0,
    metrics_port: Annotated[int, option("metrics_port", "Its port for metrics.")] = 0,
) -> None:
    """Check the GPU, CuPy, NCCL and the ports, and run a real transfer. Exits 1 if a check fails."""
    process.set_up("doctor")
    from p2pkv.doctor.run import examine

    ports = {"--port": port, "--control-port": control_port, "--kv-port": kv_port}
    ports |= {"--kv-data-port": kv_data_port, "--metrics-port": metrics_port}
    console, failed = Console(soft_wrap=True), 0
    for finding in examine(device, host, {flag: each for flag, each in ports.items() if each}):
        verdict = f"{finding.verdict:<5}", _COLOURS[finding.verdict]
        console.print(Text.assemble(verdict, f"{finding.subject:<15} {finding.fact}"))
        if finding.fix:
            console.print(Text(f"{'':<21}{finding.fix}"))
        failed += finding.verdict == "fail"
    console.print(Text(f"\n{failed} of the checks failed." if failed else "\nThis machine can run p2pkv."))
    raise typer.Exit(int(failed > 0))
