"""`usct-edge train`, which has a subcommand for each way to fit a model."""

import click

from usct_edge.training.commands import train_a2a, train_mux

command = click.Group("train", [train_mux.mux, train_a2a.a2a, train_a2a.a2a_start], help="Fit a model.")
