"""`usct-edge adapt`, which runs the test-time trainer for a running service."""

import os
import signal
import sys
from pathlib import Path

import click

from usct_edge.runtime.bundled import model_path
from usct_edge.runtime.commands import options
from usct_edge.runtime.core.errors import UsctError

NICENESS = 5  # On a busy cart, this gives imaging three times as much CPU time as the trainer.


@click.command()
@options.url
@options.token
@options.certificate
@click.option("--checkpoint", default="a2a", help="Any edge denoiser with the same starting weights as the engine.")
@click.option("--rest", type=options.Number(0, 1e6), default=20, help="Seconds between two fits of one probe.")
@click.option("--once", is_flag=True, help="Fit once and stop. Exits with 1 unless new weights were put in service.")
@options.seed
@options.device
@options.as_json
def command(
    url: str,
    token_file: Path | None,
    certificate: Path | None,
    checkpoint: str,
    rest: float,
    once: bool,
    seed: int,
    device: str,
    as_json: bool,
) -> None:
    """Keep fitting a running denoiser to its probe's latest frames, and send it any weights that do better."""
    import torch

    from usct_edge.runtime.core.threads import threads
    from usct_edge.runtime.service.access import read_token
    from usct_edge.runtime.service.client import Client
    from usct_edge.training.a2a.fitting.adapter import Adapter
    from usct_edge.training.a2a.models.checkpoint import A2ACheckpoint
    from usct_edge.training.shared.devices import choose_device

    base = A2ACheckpoint.load(model_path(checkpoint, ".pt"))
    adapter = Adapter(Client(url, read_token(token_file), certificate), base, choose_device(device), seed)
    torch.set_num_threads(max(1, threads() // 2))
    if hasattr(os, "nice"):
        os.nice(NICENESS)
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: sys.exit(0))  # The trainer has no state to save.
    previous = None
    for result in adapter.rounds(rest):
        if once and result.outcome == "unreachable":
            raise UsctError(result.message)
        if result != previous:
            options.report(
                as_json, result._asdict(), f"{result.probe}: {result.message}" if result.probe else result.message, None
            )
        if once:
            sys.exit(0 if result.outcome == "accepted" else 1)
        previous = result
