"""The known-answer test that every engine passes before it serves, and the tolerances that define agreement."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.geometry import Geometry

Outputs = Mapping[str, NDArray[np.float32]]
MOST_STORED = 8192  # values of each output


class Tolerance(NamedTuple):
    mean: float
    worst: float
    unit: str


def tolerance(name: str) -> Tolerance:
    """For single precision. Other outputs, such as attention, are judged against their largest value."""
    if name == "sos":
        return Tolerance(0.05, 5.0, "m/s")
    if name.endswith("_db"):
        return Tolerance(0.02, 0.2, "dB")
    return Tolerance(1e-3, 1e-2, "of full scale")


def mismatches(expected: Outputs, got: Outputs) -> list[str]:
    found = []
    for name, reference in expected.items():
        if name not in got or got[name].shape != reference.shape:
            found.append(f"{name} is missing or has another shape")
            continue
        allowed = tolerance(name)
        error = abs(got[name] - reference)
        if allowed.unit == "of full scale":
            error = error / abs(reference).max()
        if not (error.mean() <= allowed.mean and error.max() <= allowed.worst):
            found.append(
                f"{name} is off by {error.mean():.3g} {allowed.unit} on average and {error.max():.3g} at worst "
                f"(allowed: {allowed.mean:g} and {allowed.worst:g})"
            )
    return found


def record(outputs: Outputs) -> dict[str, bytes]:
    return {name: values.astype("<f4").tobytes() for name, values in _thinned(outputs).items()}


def failures(recorded: Mapping[str, bytes], outputs: Outputs) -> list[str]:
    return mismatches({name: np.frombuffer(values, "<f4") for name, values in recorded.items()}, _thinned(outputs))


def _thinned(outputs: Outputs) -> Outputs:
    return {name: values.ravel()[:: 1 + values.size // MOST_STORED] for name, values in outputs.items()}


def synthetic_frame(geometry: Geometry) -> NDArray[np.float32]:
    """(path, source, time, receiver): direct waves, four point echoes a probe, and dead elements to leave out.

    Stored answers belong to exactly this frame, so changing it needs a new format version.
    """
    frame = np.zeros(geometry.frame_shape, np.float32)
    paths, sources, samples, receivers = frame.shape
    path, source, receiver = np.ogrid[:paths, :sources, :receivers]
    reach = round(1.5 * geometry.rate_mhz / geometry.pulse_mhz)

    def add(time_us: NDArray[np.float64], amplitude: NDArray[Any]) -> None:
        sample = np.floor(time_us * geometry.rate_mhz + 1e-6).astype(int)[..., None] + np.arange(-reach, reach + 1)
        phase = (np.pi * geometry.pulse_mhz * (sample / geometry.rate_mhz - time_us[..., None])).astype(np.float32) ** 2
        pulse = amplitude[..., None] * (1 - 2 * phase) * np.exp(-phase) * ((sample >= 0) & (sample < samples))
        frame[path[..., None], source[..., None], sample % samples, receiver[..., None]] += pulse

    wavelengths = geometry.distance_mm / geometry.wavelength_mm
    ripple = 1 + 0.01 * np.sin(3 * source / sources + 5 * receiver / receivers + path)
    start_us = geometry.arrival_us(np.inf)
    add(start_us + (geometry.arrival_us(1500) - start_us) * ripple, 0.1 / np.sqrt(wavelengths + 0.1))
    for depth, across in ((0.1, 0.3), (0.2, 0.7), (0.3, 0.45), (0.4, 0.6)):
        z_mm, x_mm = geometry.depth_mm * (depth + 0.01 * path), geometry.width_mm * across
        flight_mm = np.hypot(z_mm, geometry.source_x_mm[source] - x_mm) + np.hypot(z_mm, geometry.receiver_x_mm - x_mm)
        add(start_us + flight_mm / 1.5, 2e-4 * np.isin(path, geometry.echo_paths))
    fires, listens = np.array(geometry.path_probes).T
    frame[fires == 0, sources // 2] = 0
    frame[listens == 1, :, :, receivers // 3] = 0
    return frame
