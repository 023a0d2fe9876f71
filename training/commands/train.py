import click

from usct_edge.training.commands.train_a2a import a2a, a2a_start
from usct_edge.training.commands.train_mux import mux

command = click.Group("train", [mux, a2a, a2a_start], help="Fit a model.")
