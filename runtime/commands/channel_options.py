"""The options that describe channel data and set the beamformer, for every command that reads frames."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import click

from usct_edge.runtime.channels import limits
from usct_edge.runtime.commands import options
from usct_edge.runtime.core.errors import UsctError

if TYPE_CHECKING:
    from usct_edge.runtime.channels.options import ChannelOptions
    from usct_edge.runtime.core.grid import Grid

Axis = tuple[float, float, float]  # first, last and step
MAX_AXIS_PIXELS = 1 << 16


def _parse_axes(context: click.Context, option: click.Parameter, text: str | None) -> tuple[Axis, Axis] | None:
    if text is None:
        return None
    axis = ":".join([r"\s*([-+]?\d*\.?\d+)\s*"] * 3)
    if not (found := re.fullmatch(f"{axis},{axis}", text.replace("\N{MINUS SIGN}", "-"))):
        raise click.BadParameter("give first:last:step for the rows and then the columns, such as 5:40:0.1,-12:12:0.15")
    numbers = [float(number) for number in found.groups()]
    rows, columns = ((numbers[n], numbers[n + 1], numbers[n + 2]) for n in (0, 3))
    for first, last, step in (rows, columns):
        if not 0 < step <= last - first < step * MAX_AXIS_PIXELS:
            raise click.BadParameter(
                f"{first:g}:{last:g}:{step:g} is not first:last:step with 2 to {MAX_AXIS_PIXELS:,} pixels"
            )
    return rows, columns


class ChannelArguments(NamedTuple):
    """The options for channel data, as they were typed."""

    sequence: Path | None
    sound_speed: float | None
    f_number: float | None
    sub_apertures: int | None
    grid: tuple[Axis, Axis] | None
    sector: tuple[Axis, Axis] | None

    def checked(self, like: Path | None = None, key: str | None = None, axes: str | None = None) -> "ChannelOptions":
        """Return the options. With `like`, they are applied to that scan, whose beamformer then serves every frame."""
        from usct_edge.runtime.channels.facts import Facts
        from usct_edge.runtime.channels.options import ChannelOptions, read_facts

        facts = read_facts(self.sequence) if self.sequence else Facts()
        chosen = ChannelOptions(facts, self._grid(), self.f_number, self.sub_apertures, self.sound_speed)
        if like is None:
            return chosen
        from usct_edge.runtime.channels.files import open_channels

        with open_channels(like, key, axes, chosen) as frames:
            return ChannelOptions(facts, like=frames.beamforming)

    def _grid(self) -> "Grid | None":
        import numpy as np

        from usct_edge.runtime.core.grid import Grid

        if self.grid and self.sector:
            raise UsctError("--grid and --sector each give the whole grid. Pass one of them.")
        if (axes := self.grid or self.sector) is None:
            return None
        rows, columns = (first + step * np.arange(int((last - first) / step + 1e-6) + 1) for first, last, step in axes)
        try:
            return (
                Grid.of(rows / 1e3, columns / 1e3)
                if self.grid
                else Grid.of(rows / 1e3, np.radians(columns), (0.0, 0.0))
            )
        except ValueError as error:
            raise UsctError(f"The grid cannot be used: {error}. Give lengths in mm, and angles in degrees.") from error


channels = options.group(
    "channels",
    ChannelArguments,
    click.option(
        "--sequence", type=options.FILE, help="Channel data: a TOML file of what its file lacks or has wrong."
    ),
    click.option(
        "--sound-speed",
        type=options.Number(200, 20_000),
        metavar="M_S",
        help="Channel data: the speed of sound to focus at.  [default: the file's]",
    ),
    click.option(
        "--f-number",
        type=options.Number(0, limits.MAX_F_NUMBER),
        help="Channel data: the receive F-number, or 0 for every element.  [default: by the array]",
    ),
    click.option(
        "--sub-apertures",
        type=click.IntRange(limits.MIN_APERTURES, limits.MAX_APERTURES),
        help="Channel data: how many images to form.  [default: by the transmits]",
    ),
    click.option(
        "--grid",
        metavar="Z0:Z1:DZ,X0:X1:DX",
        callback=_parse_axes,
        help="Channel data: a rectangular grid, in mm.  [default: the file's, or by the array]",
    ),
    click.option(
        "--sector",
        metavar="R0:R1:DR,A0:A1:DA",
        callback=_parse_axes,
        help="Channel data: a sector from the origin, in mm and degrees.",
    ),
)
