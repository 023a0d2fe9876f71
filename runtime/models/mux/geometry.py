"""The acquisition geometry: two linear probes that face each other across the map. The defaults are OpenPros's."""

from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.core.files import read_toml

SLOWEST_M_S, FASTEST_M_S = 1300.0, 3600.0
TISSUE_M_S = 1520.0  # midway between fat and muscle
SOFT_TISSUE_BELOW_M_S = 1750.0

Positive = Annotated[float, msgspec.Meta(gt=0, le=1e6)]
Size = Annotated[int, msgspec.Meta(ge=16, le=16384)]
Elements = (
    Annotated[int, msgspec.Meta(ge=2, le=1024)]
    | Annotated[tuple[float, ...], msgspec.Meta(min_length=2, max_length=1024)]
)


class AcousticPath(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A transmitting probe and a receiving probe. Recording starts `start_us` after each shot."""

    source: str
    receiver: str
    start_us: Annotated[float, msgspec.Meta(ge=0, le=1e6)] = 0.0


class Geometry(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The map's grid, the sampling, the pulse, and the layout of the two probes.

    `sources` and `receivers` apply to both probes. Each is a count of elements spread evenly over the map's width, or
    their positions in mm.
    """

    rows: Size = 401
    columns: Size = 161
    pixel_mm: Positive = 0.375
    samples: Size = 1000
    rate_mhz: Positive = 10.0
    pulse_mhz: Positive = 1.0
    pulse_peak_us: Positive = 1.1
    sources: Elements = 10
    receivers: Elements = 161
    probes: tuple[str, str] = ("body", "rectal")
    top_probe: str = "rectal"
    paths: tuple[AcousticPath, ...] = (
        AcousticPath("body", "body"),
        AcousticPath("body", "rectal", 50.0),
        AcousticPath("rectal", "rectal"),
        AcousticPath("rectal", "body", 50.0),
    )

    def __post_init__(self) -> None:
        pairs = sorted((source, receiver) for source in self.probes for receiver in self.probes)
        if len(set(self.probes)) != 2 or sorted((path.source, path.receiver) for path in self.paths) != pairs:
            raise ValueError(f"paths must hold each pairing of the two probes {self.probes} once")
        if self.top_probe not in self.probes:
            raise ValueError(f"top_probe is {self.top_probe!r}, but the probes are {self.probes}")
        for name, x_mm in (("sources", self.source_x_mm), ("receivers", self.receiver_x_mm)):
            if not (np.all(np.diff(x_mm) > 0) and x_mm[0] >= 0 and x_mm[-1] <= self.width_mm + 1e-6):
                raise ValueError(f"{name} must rise from left to right, within the map's 0 to {self.width_mm:g} mm")
            if np.diff(x_mm).min() < self.wavelength_mm / 50:
                raise ValueError(f"some {name} are only {np.diff(x_mm).min():g} mm apart: positions are in mm")
        if self.rate_mhz < 4 * self.pulse_mhz:
            raise ValueError(f"rate_mhz must be at least 4 times pulse_mhz, {4 * self.pulse_mhz:g}")
        for path in self.paths:
            due_us = self.pulse_peak_us + (path.source != path.receiver) * self.depth_mm * 1e3 / TISSUE_M_S
            if not path.start_us < due_us < path.start_us + self.duration_us:
                raise ValueError(
                    f"the first wave from {path.source} reaches {path.receiver} after {due_us:.1f} us, but that path "
                    f"records from {path.start_us:g} to {path.start_us + self.duration_us:g} us: set its start_us"
                )

    @property
    def depth_mm(self) -> float:
        """The distance between the map's first and last rows, which is also the distance between the probes."""
        return (self.rows - 1) * self.pixel_mm

    @property
    def width_mm(self) -> float:
        """The distance between the map's first and last columns."""
        return (self.columns - 1) * self.pixel_mm

    @property
    def duration_us(self) -> float:
        """The length of each recorded trace."""
        return self.samples / self.rate_mhz

    @property
    def wavelength_mm(self) -> float:
        """The wavelength in soft tissue at the pulse's centre frequency."""
        return TISSUE_M_S * 1e-3 / self.pulse_mhz

    @property
    def source_x_mm(self) -> NDArray[np.float64]:
        """The lateral position of each source on a probe, from the map's first column."""
        return self._positions(self.sources)

    @property
    def receiver_x_mm(self) -> NDArray[np.float64]:
        """The lateral position of each receiver on a probe, from the map's first column."""
        return self._positions(self.receivers)

    @property
    def frame_shape(self) -> tuple[int, int, int, int]:
        """The shape of one frame, as (path, source, time, receiver)."""
        sources, receivers = (n if isinstance(n, int) else len(n) for n in (self.sources, self.receivers))
        return len(self.paths), sources, self.samples, receivers

    @property
    def path_probes(self) -> list[tuple[int, int]]:
        """For each path, the indices of the transmitting probe and the receiving probe."""
        return [(self.probes.index(path.source), self.probes.index(path.receiver)) for path in self.paths]

    @property
    def fires(self) -> NDArray[np.int_]:
        """For each path, the index of the transmitting probe."""
        return np.array(self.path_probes)[:, 0]

    @property
    def listens(self) -> NDArray[np.int_]:
        """For each path, the index of the receiving probe."""
        return np.array(self.path_probes)[:, 1]

    @property
    def echo_paths(self) -> list[int]:
        """For each probe, the index of its pulse-echo path, on which it both transmits and receives."""
        return [self.path_probes.index((probe, probe)) for probe in (0, 1)]

    @property
    def through_paths(self) -> list[int]:
        """For each probe, the index of its transmission path, on which the other probe receives."""
        return [self.path_probes.index((probe, 1 - probe)) for probe in (0, 1)]

    @property
    def offset_mm(self) -> NDArray[np.float64]:
        """The lateral offset of each receiver to the right of each source, of shape (source, receiver)."""
        return self.receiver_x_mm - self.source_x_mm[:, None]

    @property
    def distance_mm(self) -> NDArray[np.float64]:
        """The length of each straight ray, of shape (path, source, receiver)."""
        return np.stack([np.hypot(self.offset_mm, self.depth_mm * (a != b)) for a, b in self.path_probes])

    def arrival_us(self, speed_m_s: float) -> NDArray[np.float64]:
        """Return the time of the pulse's peak in each trace, as (path, source, receiver), for straight rays."""
        start_us = np.array([path.start_us for path in self.paths])
        return self.distance_mm * 1e3 / speed_m_s + self.pulse_peak_us - start_us[:, None, None]

    def _positions(self, elements: int | tuple[float, ...]) -> NDArray[np.float64]:
        return np.linspace(0, self.width_mm, elements) if isinstance(elements, int) else np.array(elements, float)


def read_geometry(path: Path | None) -> Geometry:
    """Read a geometry from a TOML file. Missing keys keep OpenPros's values, and None gives all of those values."""
    return Geometry() if path is None else read_toml(path, Geometry, "a geometry", "docs/geometry.md lists the keys.")
