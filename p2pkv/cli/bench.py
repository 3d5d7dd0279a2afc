"""The `p2pkv bench` commands."""

import typer

app = typer.Typer(help="Measure p2pkv beside the hardware's limits.", no_args_is_help=True)
