"""The `channel_data` of USTB's UFF files.

Time 0 of a wave is when it crosses the origin. The samples' clock, on which `initial_time` is given, starts the wave's
`delay` after that.
"""

import math
import re
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.channels.facts import Facts
from usct_edge.runtime.channels.forms import waves
from usct_edge.runtime.channels.forms.elements import firing_delays, plane_paths_m, positions_of, with_positions
from usct_edge.runtime.channels.forms.recording import Arrays, Recording
from usct_edge.runtime.channels.forms.settings import Settings, gap_of

NAME = re.compile(r"(.+)/data(/real)?")
PLANE, PHOTOACOUSTIC = 0, 2  # values of uff.wavefront
STA_WINDOW = 7  # the value of uff.window with which one element fires
ROUNDING = 1e-6  # Angles are saved in single precision, so a source at z = 0 is only this close to it.
ON_ELEMENT_PITCHES = 0.51  # A source that is this near to an element is that element.


def find(arrays: Arrays) -> list[str]:
    """Return the groups that hold channel data. Beamformed data has no initial time."""
    groups = [found[1] for name in arrays if (found := NAME.fullmatch(name))]
    return [group for group in groups if f"{group}/initial_time" in arrays and _has_uff_parts(arrays, group)]


def _has_uff_parts(arrays: Arrays, group: str) -> bool:
    return any(name.startswith((f"{group}/probe/", f"{group}/sequence/")) for name in arrays)


def read(arrays: Arrays, name: str) -> Recording:
    """Describe the channel data in the group `name`."""
    settings = Settings(arrays, f"{name}/")
    if f"{name}/data" in arrays:
        real, imaginary = arrays[f"{name}/data"], None
    else:
        real, imaginary = arrays[f"{name}/data/real"], arrays[f"{name}/data/imag"]
    transmits, _, _ = waves.frame_shape(real)
    positions_m = positions_of(settings.array("probe/geometry"), "probe/geometry")
    speed_m_s, initial_time_s = settings.number("sound_speed"), settings.number("initial_time")
    sequence = _sequence(settings)
    if sequence and len(sequence) != transmits:
        raise ValueError(f"its sequence has {len(sequence)} waves, but its data has {transmits}")
    speeds_m_s = [speed for wave in sequence if (speed := wave.number("sound_speed") or speed_m_s)]
    delays_s = None
    if positions_m is not None and len(speeds_m_s) == transmits:
        delays_s = [_delays_s(wave, positions_m, speed) for wave, speed in zip(sequence, speeds_m_s, strict=True)]
    modulation_hz = settings.number("modulation_frequency")
    facts = Facts.of(
        sampling_hz=settings.number("sampling_frequency"),
        centre_hz=modulation_hz or settings.number("pulse/center_frequency") or None,
        demodulation_hz=modulation_hz,
        sound_speed_m_s=speed_m_s,
        negate_q=False,
        **waves.timing(delays_s, initial_time_s),
    )
    absent = settings.absent("sampling_frequency", "sound_speed", "probe/geometry")
    if imaginary is not None:
        absent += settings.absent("modulation_frequency")
    if facts.centre_hz is None:
        absent.append(f"{name}/pulse/center_frequency")
    if not sequence:
        absent.append(f"{name}/sequence")
    recording = waves.recording_of(real, imaginary, facts, initial_time_s)
    return with_positions(replace(recording, gap=gap_of(absent)), positions_m)


def _sequence(settings: Settings) -> list[Settings]:
    """Return each wave's settings. USTB saves a sequence of one wave without a numbered group."""
    pattern = re.compile(re.escape(settings.prefix) + r"(sequence/(?:sequence_\d+/)?)source/")
    groups = {found[1] for name in settings.arrays if (found := pattern.match(name))}
    return [settings.under(group) for group in sorted(groups)]


def _delays_s(wave: Settings, positions_m: NDArray[np.float64], speed_m_s: float) -> NDArray[np.float64]:
    """Return when each element fires in one wave, on the samples' clock."""
    wavefront = wave.number("wavefront")
    if wavefront == PHOTOACOUSTIC:
        raise ValueError("it is a photoacoustic scan, and only pulse-echo scans are beamformed")
    if abs(wave.number("source/elevation") or 0) > ROUNDING:
        raise ValueError("a wave is steered in elevation, and only waves in the plane of the array are beamformed")
    apodization = wave.shaped("apodization/apodization_vector", len(positions_m))
    if apodization is None and wave.number("apodization/window") == STA_WINDOW:
        distances_m = _distances_m(wave.under("apodization/origin/"), positions_m)
        apodization = (distances_m == distances_m.min()).astype(float)
    source_m, azimuth_rad = wave.number("source/distance") or 0.0, wave.number("source/azimuth") or 0.0
    if wavefront == PLANE or math.isinf(source_m):
        paths_m = plane_paths_m(positions_m, azimuth_rad)
    else:
        distances_m = _distances_m(wave.under("source/"), positions_m)
        is_behind = source_m * math.cos(azimuth_rad) < -ROUNDING * abs(source_m)
        paths_m = distances_m - abs(source_m) if is_behind else abs(source_m) - distances_m
        pitch_m = np.median(np.linalg.norm(np.diff(positions_m, axis=0), axis=1))
        if distances_m.min() < ON_ELEMENT_PITCHES * pitch_m and (apodization is None or apodization.all()):
            apodization = (np.arange(len(positions_m)) == distances_m.argmin()).astype(float)
    return firing_delays(paths_m / speed_m_s - (wave.number("delay") or 0), apodization)


def _distances_m(point: Settings, positions_m: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the distance to each element from a UFF point in the plane of the array."""
    distance_m, azimuth_rad = point.number("distance") or 0.0, point.number("azimuth") or 0.0
    x_m, z_m = distance_m * math.sin(azimuth_rad), distance_m * math.cos(azimuth_rad)
    return np.hypot(positions_m[:, 0] - x_m, positions_m[:, 2] - z_m)
