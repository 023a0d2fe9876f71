"""The options that several of the training commands share."""

import click

from usct_edge.runtime.commands import options

data = click.option(
    "--data", type=options.PATH, required=True, help="A folder of waveforms and maps, or one such file."
)
split = click.option("--split", type=options.FILE, help="A list of file-name prefixes to use, one a line.")
preset = click.option(
    "--preset", type=click.Choice(["edge", "paper"]), help="The network.  [default: edge, or that of --continue-from]"
)
checkpoint = click.option(
    "--output", type=options.FILE, required=True, callback=options.ending_in(".pt"), help="The checkpoint to write."
)
keep_anyway = click.option(
    "--keep-anyway", is_flag=True, help="Write even a model that fails its test on held-out data, to study it."
)
