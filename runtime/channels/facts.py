"""The keys of the plain form, as a file or a user states them, and the pulse sequence that they describe."""

import math
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.channels import limits
from usct_edge.runtime.channels.sequence import PulseSequence, passband_hz
from usct_edge.runtime.channels.wavefronts import unfocusable

RANGES = {  # A value outside its range is in another unit.
    "sampling_hz": (1e4, 1e10),
    "centre_hz": (1e4, 1e9),
    "demodulation_hz": (0, 1e9),
    "sound_speed_m_s": (200, 20_000),
    "pitch_m": (5e-6, 0.02),
    "radius_m": (1e-3, 1),
    "element_x_m": (-0.5, 0.5),
    "element_z_m": (-0.5, 0.5),
    "angles_rad": (-0.8, 0.8),  # A steeper plane wave is far more often a small angle in degrees.
    "angles_deg": (-80, 80),
    "sources_m": (-100, 100),
    "tx_delays_s": (-1e-3, 1e-3),
    "start_time_s": (-1e-3, 1e-2),
}
# The keys in each group describe one thing. A source that states any of them replaces the whole group.
TRANSMITS = "tx_delays_s", "angles_rad", "angles_deg", "sources_m"
GROUPS = TRANSMITS, ("element_x_m", "element_z_m"), ("pitch_m",), ("radius_m",)
NARROWEST_SIDE = 0.1  # The samples must hold this share of the centre frequency on each side of it.


class Facts(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """What is stated about an acquisition. docs/channel-files.md defines each key. None is unstated."""

    sampling_hz: float | None = None
    centre_hz: float | None = None
    demodulation_hz: float | None = None
    sound_speed_m_s: float | None = None
    pitch_m: float | None = None
    radius_m: float | None = None
    element_x_m: list[float] | None = None
    element_z_m: list[float] | None = None
    angles_rad: list[float] | float | None = None
    angles_deg: list[float] | float | None = None
    sources_m: list[list[float]] | None = None
    tx_delays_s: list[list[float]] | None = None
    start_time_s: list[float] | float | None = None
    unused_elements: list[int] | None = None
    negate_q: bool | None = None

    @classmethod
    def of(cls, **values: Any) -> "Facts":
        """Build facts from numbers and arrays, in the shapes that the fields declare."""
        return cls(**{name: np.asarray(value).tolist() for name, value in values.items() if value is not None})

    @classmethod
    def describing(cls, sequence: PulseSequence) -> "Facts":
        """Return the facts from which `sequence_of` builds this sequence."""
        names = "sampling_hz", "centre_hz", "demodulation_hz", "sound_speed_m_s", "element_x_m", "element_z_m"
        same = {name: getattr(sequence, name) for name in (*names, "unused_elements")}
        return cls.of(**same, tx_delays_s=sequence.delays_s, start_time_s=sequence.start_times_s)

    def stated(self) -> dict[str, Any]:
        """Return the keys that are stated, with their values."""
        return {name: value for name, value in msgspec.structs.asdict(self).items() if value is not None}

    def overridden_by(self, other: "Facts") -> "Facts":
        """Return these facts, with whatever `other` states in their place."""
        new = other.stated()
        replaced = {name for group in GROUPS if new.keys() & group for name in group}
        if new.keys() & {"pitch_m", "element_x_m"}:
            replaced |= {"pitch_m", "element_x_m", "element_z_m"}
        return Facts(**{name: value for name, value in self.stated().items() if name not in replaced} | new)

    def missing(self, is_iq: bool) -> list[str]:
        """Return the keys that a sequence needs and these facts lack."""
        always = "sampling_hz", "centre_hz", "sound_speed_m_s", "start_time_s"
        needed: dict[str, tuple[str, ...]] = {name: (name,) for name in always}
        needed |= {"pitch_m": ("pitch_m", "element_x_m"), "angles_rad or tx_delays_s": TRANSMITS}
        if is_iq:
            needed["demodulation_hz"] = ("demodulation_hz",)
        return [name for name, keys in needed.items() if not self.stated().keys() & keys]


def sequence_of(facts: Facts, shape: tuple[int, int, int], is_iq: bool) -> PulseSequence:
    """Return the sequence of frames of `shape`, (transmit, sample, element), from facts of which none is `missing`.

    Raises ValueError if they contradict each other or the frames, or describe a scan that cannot be beamformed.
    """
    require_within_limits(shape)
    transmits, samples, elements = shape
    stated = {name: np.array(value, float) for name, value in facts.stated().items()}
    _require_units(stated)
    if not is_iq and facts.demodulation_hz:
        raise ValueError("it is real, but demodulation_hz says that it is IQ; save IQ as complex values")
    positions_m = _positions_m(stated, elements)
    delays_s = _delays_s(stated, positions_m, transmits)
    start_times_s = stated["start_time_s"].ravel()
    if start_times_s.size > 1:
        _require_shape("start_time_s", start_times_s, (transmits,), "one for each transmit")
    unused = np.unique(stated.get("unused_elements", []))
    if not np.isin(unused, np.arange(elements)).all() or len(unused) > elements - limits.MIN_ELEMENTS:
        raise ValueError(f"unused_elements must be numbers from 0 to {elements - 1}, and leave {limits.MIN_ELEMENTS}")
    sequence = PulseSequence(
        element_x_m=tuple(positions_m[:, 0].tolist()),
        element_z_m=tuple(positions_m[:, 1].tolist()),
        tx_delays_s=tuple(tuple(None if math.isnan(each) else each for each in row) for row in delays_s.tolist()),
        start_times_s=tuple(np.broadcast_to(start_times_s, transmits).tolist()),
        samples=samples,
        sampling_hz=float(stated["sampling_hz"]),
        centre_hz=float(stated["centre_hz"]),
        sound_speed_m_s=float(stated["sound_speed_m_s"]),
        demodulation_hz=float(stated["demodulation_hz"]) if is_iq else None,
        unused_elements=tuple(unused.astype(int).tolist()),
    )
    low_hz, high_hz = passband_hz(sequence, 1)
    if min(sequence.centre_hz - low_hz, high_hz - sequence.centre_hz) < NARROWEST_SIDE * sequence.centre_hz:
        raise ValueError(
            f"samples at {sequence.sampling_hz / 1e6:g} MHz cannot hold a band around {sequence.centre_hz / 1e6:g} "
            "MHz; check sampling_hz and centre_hz, and save interleaved I and Q as complex values"
        )
    if sequence.depths_m[1] < 8 * sequence.wavelength_m:
        raise ValueError("its samples end before any echo can return; check start_time_s and the transmit delays")
    if problem := unfocusable(sequence):
        raise ValueError(problem)
    return sequence


def require_within_limits(shape: tuple[int, int, int]) -> None:
    """Raise ValueError unless a frame of (transmit, sample, element) is within the limits."""
    transmits, samples, elements = shape
    fits = 1 <= transmits <= limits.MAX_TRANSMITS and limits.MIN_ELEMENTS <= elements <= limits.MAX_ELEMENTS
    if not fits or samples < limits.MIN_SAMPLES or transmits * samples * elements > limits.MAX_FRAME_SAMPLES:
        raise ValueError(
            f"a frame has {transmits:,} transmits of {samples:,} samples from {elements:,} elements, where the limits "
            f"are {limits.MAX_TRANSMITS:,} transmits, at least {limits.MIN_SAMPLES} samples, {limits.MIN_ELEMENTS} to "
            f"{limits.MAX_ELEMENTS:,} elements and {limits.MAX_FRAME_SAMPLES:,} values in all; if its axes are in "
            "another order, pass --axes"
        )


def _require_units(stated: dict[str, NDArray[np.float64]]) -> None:
    for name in stated.keys() & RANGES.keys():
        least, most = RANGES[name]
        values = stated[name].ravel()
        if name == "tx_delays_s":
            values = values[~np.isnan(values)]
        if (wrong := values[~((least <= values) & (values <= most))]).size:
            raise ValueError(f"{name} has the value {wrong[0]:g}, outside {least:g} to {most:g}; check its unit")


def _require_shape(name: str, values: NDArray[np.float64], shape: tuple[int, ...], meaning: str) -> None:
    if values.shape != shape:
        raise ValueError(
            f"{name} has the shape {values.shape}, where {shape} is needed: {meaning}; if the channels' axes are not "
            "(frame, transmit, sample, element), pass --axes"
        )


def _positions_m(stated: dict[str, NDArray[np.float64]], elements: int) -> NDArray[np.float64]:
    """Return the (element, 2) positions. The middle of a curved array is at the origin."""
    if "element_x_m" in stated:
        x_m = stated["element_x_m"]
        z_m = stated.get("element_z_m", np.zeros_like(x_m))
        for name, values in (("element_x_m", x_m), ("element_z_m", z_m)):
            _require_shape(name, values, (elements,), "one for each element")
    else:
        x_m = (np.arange(elements) - (elements - 1) / 2) * stated["pitch_m"]
        z_m = np.zeros(elements)
        if (radius_m := stated.get("radius_m")) is not None:
            x_m, z_m = radius_m * np.sin(x_m / radius_m), radius_m * (np.cos(x_m / radius_m) - 1)
    if not ((np.diff(x_m) > 0).all() or (np.diff(x_m) < 0).all()):
        raise ValueError("its elements do not lie in one row in order of x, as those of a linear or curved array do")
    return np.stack([x_m, z_m], 1)


def _delays_s(
    stated: dict[str, NDArray[np.float64]], positions_m: NDArray[np.float64], transmits: int
) -> NDArray[np.float64]:
    """Return the (transmit, element) delays. Those that follow from angles or sources start at 0."""
    if "tx_delays_s" in stated:
        delays_s = stated["tx_delays_s"]
        _require_shape("tx_delays_s", delays_s, (transmits, len(positions_m)), "(transmit, element)")
        if (silent := np.flatnonzero(np.isnan(delays_s).all(1))).size:
            raise ValueError(f"no element fires in transmit {silent[0]}")
        return delays_s
    if len(given := sorted(stated.keys() & TRANSMITS)) > 1:
        raise ValueError(f"both {' and '.join(given)} describe its transmits; keep one")
    (name,) = given
    if name == "sources_m":
        sources_m = stated[name]
        _require_shape(name, sources_m, (transmits, 2), "x and z for each transmit")
        paths_m = np.linalg.norm(positions_m - sources_m[:, None], axis=2)
        paths_m[sources_m[:, 1] > 0] *= -1  # A source in front of the array is a focus.
    else:
        _require_shape(name, angles := stated[name].ravel(), (transmits,), "one for each transmit")
        angles_rad = np.radians(angles) if name == "angles_deg" else angles
        paths_m = np.stack([np.sin(angles_rad), np.cos(angles_rad)], 1) @ positions_m.T
    return (paths_m - paths_m.min(1, keepdims=True)) / stated["sound_speed_m_s"]
