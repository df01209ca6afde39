"""`offloadctl bench`."""

import typer

app = typer.Typer(help="Measure what NVMe saves against CPU offloading, on this machine.")
