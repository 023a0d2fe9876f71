"""Matplotlib figures of speed-of-sound maps and of the model's attention."""

from typing import IO

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.image import AxesImage

from usct_edge.runtime.core.image import Image
from usct_edge.runtime.engines.outcome import Served
from usct_edge.runtime.models.mux.geometry import Geometry
from usct_edge.runtime.models.mux.result import Result


def show_map(axes: Axes, image: Image, geometry: Geometry, title: str) -> AxesImage:
    """Draw a map on the axes, hatched where its uncertainty is high, and return the drawn image."""
    colours = np.frombuffer(image.scale.colours, np.uint8).reshape(-1, 3) / 255
    shades = ListedColormap(colours[:-1]).with_extremes(over=tuple(colours[-1]))
    axes.set_title(title, fontsize=10, parse_math=False)
    axes.set_xlabel("x (mm)")
    low, high = image.scale.low, image.scale.high
    shown = axes.imshow(image.values, shades, vmin=low, vmax=high, extent=_extent(geometry), interpolation="nearest")
    if (guesses := image.guesses) is not None and guesses.values.any():
        x_mm, z_mm = (np.arange(size) * geometry.pixel_mm for size in (geometry.columns, geometry.rows))
        axes.contourf(x_mm, z_mm, guesses.values, [0.5, 1.5], colors="none", hatches=["/////"])
    return shown


def side_by_side(rows: list[dict[str, Image]], geometry: Geometry) -> Figure:
    """Return a figure with rows of maps. Each row is a dict from title to image."""
    height = 1.7 * min(3, geometry.rows / geometry.columns) + 0.7
    figure = Figure((1.9 * len(rows[0]) + 1.3, height * len(rows)), layout="constrained")
    grid = figure.subplots(len(rows), len(rows[0]), squeeze=False, sharex=True, sharey=True)
    with rc_context({"hatch.linewidth": 0.4}):
        for row_axes, maps in zip(grid, rows, strict=True):
            shown = [
                show_map(axes, each, geometry, title)
                for axes, (title, each) in zip(row_axes, maps.items(), strict=True)
            ]
            row_axes[0].set_ylabel("z (mm)")
    figure.colorbar(shown[0], ax=grid, label="speed of sound (m/s)", extend="max", aspect=30 * len(rows))
    figure.supxlabel(max(image.guess_legend for image in rows[0].values()), fontsize=9)
    return figure


def write_attention(stream: IO[bytes], served: Served) -> None:
    """Write a PNG of one result: the attention over transmitters, the map, and each path's share of the map."""
    result = served.result
    assert isinstance(result, Result)
    geometry = result.geometry
    figure = Figure((11, 7.5), layout="constrained")
    halves = figure.add_gridspec(2, 1, height_ratios=(1, 2.2))
    upper, lower = figure.add_subfigure(halves[0]), figure.add_subfigure(halves[1])
    names = [f"{path.source} to {path.receiver}" for path in geometry.paths]
    sources = result.attention.shape[1]

    axes = upper.subplots()
    image = axes.imshow(result.attention, "Blues", vmin=0, aspect="auto")
    for (row, source), weight in np.ndenumerate(result.attention):
        probe = geometry.path_probes[row][0]
        text = f"{weight:.2f}" if result.health.transmitters.live[probe, source] else "failed"
        colour = "white" if weight > 0.6 * result.attention.max() else "black"
        axes.text(source, row, text, ha="center", va="center", color=colour, fontsize=min(10, 140 / sources))
    axes.set_yticks(range(len(names)), names, parse_math=False)
    axes.set(xticks=range(sources), xlabel="source on the firing probe", title="Attention over transmitters")
    upper.colorbar(image, ax=axes, label="weight")

    panels = lower.subplots(1, len(names) + 1, sharey=True)
    lower.colorbar(show_map(panels[0], result.image(), geometry, "map"), ax=panels[0], label="m/s", extend="max")
    panels[0].set_ylabel("z (mm)")
    for axes, name, share in zip(panels[1:], names, result.routing.sum(1), strict=True):
        image = axes.imshow(share, "magma", vmin=0, vmax=1, extent=_extent(geometry))
        axes.set_title(name, fontsize=10, parse_math=False)
        axes.set_xlabel("x (mm)")
    lower.colorbar(image, ax=panels[1:], label="share of each place drawn from the path")
    figure.savefig(stream, format="png", dpi=90)


def _extent(geometry: Geometry) -> tuple[float, float, float, float]:
    half = geometry.pixel_mm / 2
    return -half, geometry.width_mm + half, geometry.depth_mm + half, -half
