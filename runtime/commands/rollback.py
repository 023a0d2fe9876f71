"""`usct-edge rollback`: restore a probe's previous weights in a running service, or resume its updates."""

from pathlib import Path

import click

from usct_edge.runtime.commands import options


@click.command()
@click.option("--probe", help="The probe's name.  [default: the one in use]")
@click.option("--resume", is_flag=True, help="Do not roll back, but take the trainer's updates again.")
@options.url
@options.token
@options.certificate
@options.as_json
def command(
    probe: str | None, resume: bool, url: str, token_file: Path | None, certificate: Path | None, as_json: bool
) -> None:
    """Restore a probe's previous weights in a running service, and hold further updates."""
    from usct_edge.runtime.service.access import read_token
    from usct_edge.runtime.service.client import Client

    client = Client(url, read_token(token_file), certificate)
    status = client.resume(probe) if resume else client.roll_back(probe)
    weights = "the engine's own weights" if status["built_in"] else f"the weights {status['active'][:12]}"
    updates = "Updates are held until: usct-edge rollback --resume" if status["held"] else "It takes updates again."
    options.report(
        as_json,
        {name: status[name] for name in ("probe", "active", "built_in", "held", "history")},
        f"The probe {status['probe']!r} is on {weights}. {updates}",
    )
