"""Curves of error against the level of each fault, for one model or several."""

import math
from collections.abc import Mapping

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, ScalarFormatter

from usct_edge.training.mux.simulation.faults import CLEAN, Case

MEANINGS = {"S1": "failed sources", "S2": "noise under the frame", "S3": "weak sources", "S4": "several faults"}


def curves(errors: Mapping[str, Mapping[Case, float]], label: str) -> Figure:
    """Plot each model's error against the fault level, with one panel per scenario, starting at the clean case.

    `errors` maps each model's name to its error in each case. `label` is the title of the y axis.
    """
    cases = list(next(iter(errors.values())))
    names = list(dict.fromkeys(name for name, _ in cases if name != CLEAN[0])) or [CLEAN[0]]
    columns = min(4, len(names))
    rows = math.ceil(len(names) / columns)
    figure = Figure((max(6, 3.4 * columns), 3.1 * rows + 0.6), layout="constrained")
    grid = figure.subplots(rows, columns, squeeze=False, sharey=True)
    for axes, name in zip(grid.flat, names, strict=False):
        shown = [case for case in cases if case[0] in (CLEAN[0], name)]
        for model, error in errors.items():
            axes.plot(
                [level or "clean" for _, level in shown], [error[case] for case in shown], "o-", label=model, ms=4
            )
        axes.set_title(f"{name}: {MEANINGS[name]}" if name in MEANINGS else name, size=10)
        axes.tick_params("x", labelsize=8)
        axes.grid(alpha=0.3)
    for axes in grid.flat[len(names) :]:
        axes.remove()
    for axes in grid[:, 0]:
        axes.set_ylabel(label)
    values = [value for error in errors.values() for value in error.values()]
    if max(values) > 5 * min(values):
        grid[0, 0].set_yscale("log")
        grid[0, 0].yaxis.set(
            major_locator=LogLocator(subs=(1, 2, 5)), major_formatter=ScalarFormatter(), minor_formatter=NullFormatter()
        )
    else:
        grid[0, 0].set_ylim(0, 1.1 * max(values))
    if len(errors) > 1:
        figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=len(errors))
    return figure
