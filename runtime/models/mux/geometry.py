"""The acquisition geometry: two linear probes that face each other across the map. The defaults are OpenPros's."""

from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.core.errors import reading
from usct_edge.runtime.core.files import read_toml

SLOWEST_M_S, FASTEST_M_S = 1300.0, 3600.0
TISSUE_M_S = 1520.0  # midway between fat and muscle
SOFT_TISSUE_BELOW_M_S = 1750.0

# No scanner has a value outside these ranges, so such a value is in another unit.
RANGES = {
    "pixel_mm": (0.005, 20, "mm"),
    "rate_mhz": (0.05, 1000, "MHz"),
    "pulse_mhz": (0.01, 50, "MHz"),
    "pulse_peak_us": (0, 500, "microseconds"),
}
MIN_PEAK_PERIODS = 0.1  # A pulse needs about a period to rise to its peak.
MIN_PIXEL_WAVELENGTHS = 1 / 30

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
    pixel_mm: float = 0.375
    samples: Size = 1000
    rate_mhz: float = 10.0
    pulse_mhz: float = 1.0
    pulse_peak_us: float = 1.1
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
        for name, (least, most, unit) in RANGES.items():
            if not least < (value := getattr(self, name)) <= most:
                raise ValueError(f"{name} is {value:g}, but must be in {unit}, above {least:g} and at most {most:g}")
        pairs = sorted((source, receiver) for source in self.probes for receiver in self.probes)
        if len(set(self.probes)) != 2 or sorted((path.source, path.receiver) for path in self.paths) != pairs:
            raise ValueError(f"paths must hold each pairing of the two probes {self.probes} once")
        if self.top_probe not in self.probes:
            raise ValueError(f"top_probe is {self.top_probe!r}, but the probes are {self.probes}")
        for name, x_mm in (("sources", self.source_x_mm), ("receivers", self.receiver_x_mm)):
            if not (np.all(np.diff(x_mm) > 0) and x_mm[0] >= 0 and x_mm[-1] <= self.width_mm + 1e-6):
                raise ValueError(
                    f"{name} must rise from left to right, in mm from the map's first column, within the 0 to "
                    f"{self.width_mm:g} mm that columns and pixel_mm give"
                )
            if np.diff(x_mm).min() < self.wavelength_mm / 50:
                raise ValueError(
                    f"some {name} are only {np.diff(x_mm).min():g} mm apart: positions are in mm, as is pixel_mm"
                )
        if self.rate_mhz < 4 * self.pulse_mhz:
            raise ValueError(f"rate_mhz must be at least 4 times pulse_mhz, {4 * self.pulse_mhz:g}")
        for path in self.paths:
            due_us = self.pulse_peak_us + (path.source != path.receiver) * self.depth_mm * 1e3 / TISSUE_M_S
            if not path.start_us < due_us < path.start_us + self.duration_us:
                raise ValueError(
                    f"the first wave from {path.source} reaches {path.receiver} after {due_us:.1f} us, but that path "
                    f"records from {path.start_us:g} to {path.start_us + self.duration_us:g} us: set its start_us, in "
                    f"microseconds, or check pulse_peak_us and the depth of {self.depth_mm:g} mm that rows and "
                    "pixel_mm give"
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
    if path is None:
        return Geometry()
    name, remedy = "a geometry", "docs/geometry.md lists the keys."
    geometry = read_toml(path, Geometry, name, remedy)
    with reading(path, name, remedy):
        _require_plausible_units(geometry)
    return geometry


def _require_plausible_units(geometry: Geometry) -> None:
    """Raise ValueError if a value is so small beside the others that it must be in a larger unit.

    Only files are checked, because a geometry that was fitted, or that a stored model has, must still open.
    """
    if geometry.pulse_peak_us * geometry.pulse_mhz < MIN_PEAK_PERIODS:
        raise ValueError(
            f"pulse_peak_us is {geometry.pulse_peak_us:g}, but a pulse of {geometry.pulse_mhz:g} MHz needs about "
            f"{1 / geometry.pulse_mhz:g} us to peak: times are in microseconds"
        )
    for path in geometry.paths:
        if 0 < path.start_us < 1 / geometry.rate_mhz:
            raise ValueError(
                f"start_us from {path.source} to {path.receiver} is {path.start_us:g}, which is less than one sample: "
                "give it in microseconds, or as 0"
            )
    if geometry.pixel_mm < MIN_PIXEL_WAVELENGTHS * geometry.wavelength_mm:
        raise ValueError(
            f"pixel_mm is {geometry.pixel_mm:g}, which is far too fine for a wavelength of "
            f"{geometry.wavelength_mm:g} mm: lengths are in mm, and pulse_mhz is in MHz"
        )
    for name, x_mm in (("sources", geometry.source_x_mm), ("receivers", geometry.receiver_x_mm)):
        if 10 * x_mm[-1] <= geometry.width_mm + 1e-6:  # Positions in cm always lie in the map's first tenth.
            raise ValueError(
                f"all {name} lie in the first {x_mm[-1]:g} mm of a map that is {geometry.width_mm:g} mm wide: "
                "positions are in mm, not cm"
            )
