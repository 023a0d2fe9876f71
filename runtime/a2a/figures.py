"""Matplotlib figures of B-mode images."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from usct_edge.runtime.a2a.limits import DYNAMIC_RANGE_DB
from usct_edge.runtime.display import Display
from usct_edge.runtime.grid import Grid


def side_by_side(rows: list[dict[str, NDArray[Any]]], grids: list[Grid | None], inches: float = 3.4) -> Figure:
    """Each row is compounds (H, W) by their titles, all on the scale of its first, so that any dimming shows."""
    figure = Figure((inches * len(rows[0]) + 1.2, (inches + 0.8) * len(rows)), layout="compressed")
    panels = figure.subplots(len(rows), len(rows[0]), squeeze=False, sharex="row", sharey="row")
    for line, images, grid in zip(panels, rows, grids, strict=True):
        first = next(iter(images.values()))
        display, peak = Display(grid, first.shape), abs(first).max()
        down, across = display.down, display.across
        for axes, (title, compound) in zip(line, images.items(), strict=True):
            decibels = display((20 * np.log10((abs(compound) / peak).clip(1e-6))).astype(np.float32), -DYNAMIC_RANGE_DB)
            extent = across.start, across.end, down.end, down.start
            image = axes.imshow(decibels, "gray", vmin=-DYNAMIC_RANGE_DB, vmax=0, extent=extent)
            axes.set_title(title, fontsize=10, parse_math=False)
            axes.set_xlabel(across.label)
        line[0].set_ylabel(down.label)
    figure.colorbar(image, ax=panels, label="dB", aspect=25 * len(rows))
    return figure
