"""Options and output that several commands share."""

import json
from itertools import count
from pathlib import Path
from typing import Any

import click

PATH = click.Path(path_type=Path)
FILE = click.Path(path_type=Path, dir_okay=False)
FOLDER = click.Path(path_type=Path, file_okay=False)

engine = click.option("--engine", required=True, help="A .plan or .onnx file, or mux for the bundled model.")
device = click.option("--device", type=click.Choice(["auto", "cpu", "cuda"]), default="auto", help="Where to compute.")
binding = click.option(
    "--cuda-binding",
    "binding",
    type=click.Choice(["auto", "cuda-bindings", "pycuda"]),
    default="auto",
    help="What a plan reaches CUDA through.",
)
key = click.option("--key", help="The array to read, where a file holds several sets of waveforms.")
overwrite = click.option("--overwrite", is_flag=True, help="Replace earlier output.")
as_json = click.option("--json", "as_json", is_flag=True, help="Report as JSON.")


def report(as_json: bool, facts: dict[str, Any], text: str) -> None:
    click.echo(json.dumps(facts, indent=2, default=str) if as_json else text)


def unused(name: str) -> Path:
    """`name`, or else the first of name-2, name-3... that does not exist."""
    return next(path for n in count(1) if not (path := Path(name if n == 1 else f"{name}-{n}")).exists())
