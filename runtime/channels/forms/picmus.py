"""The plane-wave files of the PICMUS challenge. Time 0 is when a wave crosses the origin."""

import math
import re
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.channels.facts import Facts
from usct_edge.runtime.channels.forms import waves
from usct_edge.runtime.channels.forms.elements import plane_paths_m, positions_of, with_positions
from usct_edge.runtime.channels.forms.recording import Arrays, Recording
from usct_edge.runtime.channels.forms.settings import Settings, gap_of

NAME = re.compile(r"(US/US_DATASET\d+)/data/real")
# The challenge's own RF is from one probe, and has four samples in each period of its centre frequency.
CHALLENGE_SAMPLING_HZ, CHALLENGE_ELEMENTS, CHALLENGE_PITCH_M = 20.832e6, 128, 0.3e-3


def find(arrays: Arrays) -> list[str]:
    """Return the data sets that describe a probe. Those that hold images describe none."""
    groups = [found[1] for name in arrays if (found := NAME.fullmatch(name))]
    return [group for group in groups if f"{group}/probe_geometry" in arrays]


def read(arrays: Arrays, name: str) -> Recording:
    """Describe the data set `name`."""
    settings = Settings(arrays, f"{name}/")
    real, imaginary = arrays[f"{name}/data/real"], arrays.get(f"{name}/data/imag")
    transmits, _, _ = waves.frame_shape(real)
    # RF is saved with an imaginary part of zeros.
    if imaginary is not None and not (math.prod(real.shape) and np.any(imaginary[0 if len(real.shape) > 2 else ...])):
        imaginary = None
    positions_m = positions_of(settings.array("probe_geometry"), "probe_geometry")
    angles_rad, speed_m_s = settings.shaped("angles", transmits), settings.number("sound_speed")
    delays_s = None
    if positions_m is not None and angles_rad is not None and speed_m_s:
        delays_s = plane_paths_m(positions_m, angles_rad) / speed_m_s
    sampling_hz, initial_time_s = settings.number("sampling_frequency"), settings.number("initial_time")
    modulation_hz = settings.number("modulation_frequency") or None
    facts = Facts.of(
        sampling_hz=sampling_hz,
        centre_hz=modulation_hz or _challenge_centre_hz(sampling_hz, positions_m),
        demodulation_hz=None if imaginary is None else modulation_hz,
        sound_speed_m_s=speed_m_s,
        negate_q=False,
        **waves.timing(delays_s, initial_time_s),
    )
    gap = gap_of(settings.absent("sampling_frequency", "sound_speed", "angles", "initial_time"))
    gap = gap or "A PICMUS file states its centre frequency only as the modulation_frequency of IQ. Use the IQ file."
    return with_positions(replace(waves.recording_of(real, imaginary, facts, initial_time_s), gap=gap), positions_m)


def _challenge_centre_hz(sampling_hz: float | None, positions_m: NDArray[np.float64] | None) -> float | None:
    """Return the centre frequency if the probe and the sampling rate are those of the challenge, or else None."""
    if sampling_hz is None or positions_m is None or len(positions_m) != CHALLENGE_ELEMENTS:
        return None
    pitch_m = np.ptp(positions_m[:, 0]) / (CHALLENGE_ELEMENTS - 1)
    is_same = np.allclose([sampling_hz, pitch_m], [CHALLENGE_SAMPLING_HZ, CHALLENGE_PITCH_M], 1e-3, 0)
    return sampling_hz / 4 if is_same else None
