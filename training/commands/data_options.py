"""The options with which `train` and `eval` name their data."""

import click

from usct_edge.runtime.commands import options

data = click.option(
    "--data", type=options.PATH, required=True, help="A folder of waveforms and maps, or one such file."
)
split = click.option("--split", type=options.FILE, help="A list of file-name prefixes to use, one a line.")
