"""A frame of waveforms made from the geometry alone, for the self-test."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.models.mux.geometry import Geometry


def synthetic_frame(geometry: Geometry) -> NDArray[np.float32]:
    """Return a (path, source, time, receiver) frame with direct waves, four point echoes per probe, and dead elements.

    Stored answers belong to exactly this frame, so changing it needs a new format version.
    """
    frame = np.zeros(geometry.frame_shape, np.float32)
    paths, sources, samples, receivers = frame.shape
    path, source, receiver = np.ogrid[:paths, :sources, :receivers]
    trace_starts = (path * sources + source) * samples * receivers + receiver
    half_width = round(1.5 * geometry.rate_mhz / geometry.pulse_mhz)

    def add_pulses(time_us: NDArray[np.float64], amplitude: NDArray[Any], on: Any = slice(None)) -> None:
        time_us, amplitude = time_us[on], amplitude[on]
        sample = np.floor(time_us * geometry.rate_mhz + 1e-6).astype(int)[..., None] + np.arange(
            -half_width, half_width + 1
        )
        phase = (np.pi * geometry.pulse_mhz * (sample / geometry.rate_mhz - time_us[..., None])).astype(np.float32) ** 2
        pulse = amplitude[..., None] * (1 - 2 * phase) * np.exp(-phase) * ((sample >= 0) & (sample < samples))
        frame.reshape(-1)[trace_starts[on][..., None] + sample % samples * receivers] += pulse

    wavelengths = geometry.distance_mm / geometry.wavelength_mm
    ripple = 1 + 0.01 * np.sin(3 * source / sources + 5 * receiver / receivers + path)
    start_us = geometry.arrival_us(np.inf)
    add_pulses(start_us + (geometry.arrival_us(1500) - start_us) * ripple, 0.1 / np.sqrt(wavelengths + 0.1))
    for depth, across in ((0.1, 0.3), (0.2, 0.7), (0.3, 0.45), (0.4, 0.6)):
        z_mm, x_mm = geometry.depth_mm * (depth + 0.01 * path), geometry.width_mm * across
        flight_mm = np.hypot(z_mm, geometry.source_x_mm[source] - x_mm) + np.hypot(z_mm, geometry.receiver_x_mm - x_mm)
        add_pulses(start_us + flight_mm / 1.5, np.full(path.shape, 2e-4), list(geometry.echo_paths))
    frame[geometry.fires == 0, sources // 2] = 0
    frame[geometry.listens == 1, :, :, receivers // 3] = 0
    return frame
