from pkgutil import resolve_name

import click

from usct_edge.runtime.models import MODELS

trainers = [resolve_name(trainer) for model in MODELS.values() for trainer in model.trainers]
command = click.Group("train", trainers, help="Fit a model.")
