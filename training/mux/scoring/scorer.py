"""The scorer that `eval` uses for MUX-USCT."""

from typing import Any

import click
import msgspec
import torch

from usct_edge.runtime.core.files import refuse_existing
from usct_edge.runtime.models.mux.engine import MuxEngine
from usct_edge.runtime.models.mux.image import checked_colour_range, map_grid
from usct_edge.runtime.readers.regions import chosen_regions
from usct_edge.training.mux.data import first_arrivals
from usct_edge.training.mux.data.batches import Batches
from usct_edge.training.mux.data.dataset import open_dataset
from usct_edge.training.mux.data.stated_geometry import require_geometry
from usct_edge.training.mux.models.checkpoint import MuxCheckpoint
from usct_edge.training.mux.scoring import report
from usct_edge.training.mux.scoring.sweep import EnginePredictor, sweep
from usct_edge.training.mux.simulation import faults
from usct_edge.training.shared.scorer import Request, Scorer
from usct_edge.training.shared.torch_backend import TorchBackend


def score(engine: MuxEngine, request: Request, facts: dict[str, Any]) -> str:
    """Score a model on a data set, clean and with faults. Add the scores to the `facts`, and return them as a table."""
    if request.output is not None:
        refuse_existing(*(request.output / name for name in report.FILES), overwrite=request.overwrite)
    geometry = engine.geometry
    colours = checked_colour_range(request.colour_range)
    masks = chosen_regions((geometry.rows, geometry.columns), map_grid(geometry), request.regions, request.disc)
    cases = faults.chosen_scenarios(request.scenarios, geometry)
    if not request.fit_geometry:
        require_geometry(request.data, geometry)
    dataset = open_dataset(request.data, geometry, request.split)
    if request.fit_geometry:
        dataset = dataset.under(first_arrivals.fit(dataset))
        click.echo(first_arrivals.changes(geometry, dataset.geometry), err=True)
        refitted = MuxCheckpoint.load(request.model, geometry=msgspec.to_builtins(dataset.geometry))
        engine = MuxEngine(TorchBackend(refitted, request.model, request.device))
    first_arrivals.check(dataset)

    predictor = EnginePredictor(engine, masks)
    batches = Batches(dataset.spread(request.frames or len(dataset)), torch.device("cpu"))
    scores = sweep(predictor, batches, cases, request.seed)
    facts["cases"] = report.rows(scores, predictor)
    if masks:
        facts["regions"] = report.regions(predictor)
    if request.output is not None:
        report.write(request.output, facts, scores, predictor, colours)
    return "\n".join([report.table(facts["cases"]), *report.region_lines(predictor)])


SCORER = Scorer(score, ("split", "scenarios", "fit_geometry", "colour_range"))
