"""`usct-edge demo`: run both bundled models on the bundled scans."""

from pathlib import Path

import click

from usct_edge.runtime.commands import options


@click.command()
@click.option("--output", type=options.FOLDER, help="The folder for results.  [default: demo-output, or -2 and so on]")
@click.option("--live", is_flag=True, help="Serve both consoles until stopped: elements fail, and the denoiser adapts.")
@options.device
@options.overwrite
def command(output: Path | None, live: bool, device: str, overwrite: bool) -> None:
    """Run both bundled models on simulated scans, and draw the results beside the truth."""
    output = output or options.unused("demo-output")
    if live:
        from usct_edge.runtime.commands.demos.live import show
    else:
        from usct_edge.runtime.commands.demos.still import show
    show(output, device, overwrite)
