"""Matplotlib figures of B-mode images."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from numpy.typing import NDArray

from usct_edge.runtime.core.display import Display
from usct_edge.runtime.core.grid import Grid
from usct_edge.runtime.models.a2a.limits import DYNAMIC_RANGE_DB

OUTLINES = "#e69f00", "#56b4e9", "#009e73", "#cc79a7"  # a colour-blind-safe palette


def side_by_side(
    rows: list[dict[str, NDArray[Any]]],
    grids: list[Grid | None],
    inches: float = 3.4,
    dynamic_range_db: float = DYNAMIC_RANGE_DB,
    regions: Mapping[str, NDArray[np.bool_]] | None = None,
) -> Figure:
    """Return a figure with rows of B-mode images. Each row maps titles to complex (H, W) compounds.

    A row uses the scale of its first image, so that any dimming is visible. `regions` are outlined on that image.
    """
    figure = Figure((inches * len(rows[0]) + 1.2, (inches + 0.8) * len(rows)), layout="compressed")
    panels = figure.subplots(len(rows), len(rows[0]), squeeze=False, sharex="row", sharey="row")
    outlined = list(zip((regions or {}).items(), OUTLINES, strict=False))
    for row_axes, images, grid in zip(panels, rows, grids, strict=True):
        first = next(iter(images.values()))
        display = Display(grid, first.shape)
        peak = abs(first).max()
        down, across = display.down, display.across
        extent = across.start, across.end, down.end, down.start
        for axes, (title, compound) in zip(row_axes, images.items(), strict=True):
            decibels = display((20 * np.log10((abs(compound) / peak).clip(1e-6))).astype(np.float32), -dynamic_range_db)
            image = axes.imshow(decibels, "gray", vmin=-dynamic_range_db, vmax=0, extent=extent)
            axes.set_title(title, fontsize=10, parse_math=False)
            axes.set_xlabel(across.label)
        row_axes[0].set_ylabel(down.label)
        for (_, mask), colour in outlined:
            shown = display(mask.astype(np.float32), 0)
            row_axes[0].contour(shown, [0.5], colors=colour, linewidths=1, extent=extent, origin="upper")
    if outlined:
        keys = [Line2D([], [], color=colour, label=name) for (name, _), colour in outlined]
        figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)
    figure.colorbar(image, ax=panels, label="dB", aspect=25 * len(rows))
    return figure
