"""The grid, F-number and sub-apertures that suit a pulse sequence."""

import math

import msgspec
import numpy as np

from usct_edge.runtime.channels import limits
from usct_edge.runtime.channels.beamforming import Beamforming
from usct_edge.runtime.channels.grouping import group_count
from usct_edge.runtime.channels.options import ChannelOptions
from usct_edge.runtime.channels.sequence import PulseSequence
from usct_edge.runtime.channels.wavefronts import widest_ray_rad
from usct_edge.runtime.core.grid import Grid

# Lengths are in wavelengths.
ROW_STEP = 0.4  # This samples the whole band that the demodulator passes.
COLUMN_STEP = 0.5
TOP = 4  # The transmit pulse itself fills the image above this depth.
BOTTOM_SHARE = 0.98  # Below this share of the recorded depth, the aperture's ends have no samples.
PHASED_PITCH = 0.75
PHASED_DEPTH = 2.5  # A phased array sees at least this many times as deep as it is wide.
SECTOR_RAY_RAD = math.radians(15)  # Transmits that reach this angle light a sector.
SECTOR_HALF_RAD = math.radians(45)
CURVED_RAD = math.radians(5)  # A curved array's end elements face at least this far apart.
LINEAR_F_NUMBER, CURVED_F_NUMBER = 1.5, 1.0
RECEIVE_APERTURES = 2  # for a single transmit


def beamforming_of(
    sequence: PulseSequence, options: ChannelOptions, stated_grid: Grid | None = None, negate_q: bool = False
) -> Beamforming:
    """Return the beamformer's settings: those of `options`, else the file's `stated_grid`, else the defaults.

    Raises ValueError if they are out of range.
    """
    if options.sound_speed_m_s is not None:
        sequence = msgspec.structs.replace(sequence, sound_speed_m_s=float(options.sound_speed_m_s))
    transmits, _, elements = sequence.shape
    grid = options.grid or stated_grid or default_grid(sequence)
    f_number = _default_f_number(sequence, grid) if options.f_number is None else float(options.f_number)
    if not 0 <= f_number <= limits.MAX_F_NUMBER:
        raise ValueError(f"the F-number {f_number:g} is outside 0 to {limits.MAX_F_NUMBER:g}")
    apertures = options.sub_apertures or (RECEIVE_APERTURES if transmits == 1 else group_count(transmits))
    choices = [n for n in range(limits.MIN_APERTURES, limits.MAX_APERTURES + 1) if n <= transmits or n % transmits == 0]
    if apertures not in choices:
        raise ValueError(f"{transmits} transmits cannot form {apertures} sub-apertures; choose from {choices}")
    pixels = len(grid.rows_m) * len(grid.columns)
    most = min(limits.MAX_DELAYS // transmits, limits.MAX_WEIGHTS // elements, limits.MAX_IMAGE_SAMPLES // apertures)
    if pixels > most:
        raise ValueError(f"its grid has {pixels:,} pixels, where the limit is {most:,}; pass a smaller --grid")
    if unrecorded_share(grid, sequence) == 1:
        first_m, last_m = sequence.depths_m
        raise ValueError(
            f"its samples hold the depths from {1e3 * max(0, first_m):.1f} to {1e3 * last_m:.1f} mm, and no pixel of "
            "the grid lies there; check the grid and start_time_s"
        )
    return Beamforming(sequence, grid, f_number, apertures, negate_q and sequence.is_iq)


def default_grid(sequence: PulseSequence) -> Grid:
    """Return a grid over the recorded depths: a sector for a curved or phased array, or else the array's width."""
    wavelength_m = sequence.wavelength_m
    first_m, last_m = sequence.depths_m
    depths_m = np.arange(
        max(first_m, TOP * wavelength_m), last_m - (1 - BOTTOM_SHARE) * (last_m - first_m), ROW_STEP * wavelength_m
    )
    positions_m, normals = sequence.positions_m, sequence.normals
    if _is_curved(sequence):
        # The centre of curvature lies on every element's normal.
        tangents = normals[:, ::-1] * [1, -1]
        apex_m = np.linalg.lstsq(tangents, (tangents * positions_m).sum(1), None)[0]
        offsets_m = positions_m - apex_m
        radius_m = float(np.linalg.norm(offsets_m, axis=1).mean())
        angles = np.arctan2(*offsets_m.T)
        step = COLUMN_STEP * wavelength_m / radius_m
        return Grid.of(radius_m + depths_m, _spanning(angles.min(), angles.max(), step), tuple(apex_m.tolist()))
    centre_x_m, centre_z_m = positions_m.mean(0).tolist()
    if _is_phased(sequence) and widest_ray_rad(sequence) > SECTOR_RAY_RAD:
        step = wavelength_m / (3 * np.ptp(positions_m[:, 0]))
        return Grid.of(depths_m, _spanning(-SECTOR_HALF_RAD, SECTOR_HALF_RAD, step), (centre_x_m, centre_z_m))
    x_m = positions_m[:, 0]
    return Grid.of(centre_z_m + depths_m, _spanning(x_m.min(), x_m.max(), COLUMN_STEP * wavelength_m))


def _spanning(low: float, high: float, step: float) -> np.ndarray[tuple[int], np.dtype[np.float64]]:
    """Return values that are `step` apart, and centred between `low` and `high`."""
    count = int((high - low) / step + 1e-3) + 1
    return (low + high) / 2 + (np.arange(count) - (count - 1) / 2) * step


def _is_curved(sequence: PulseSequence) -> bool:
    """Return whether the array is convex."""
    angles = np.arctan2(*sequence.normals[np.argsort(sequence.element_x_m)].T)
    return bool(angles[-1] - angles[0] > CURVED_RAD)


def _is_phased(sequence: PulseSequence) -> bool:
    is_narrow = PHASED_DEPTH * np.ptp(sequence.element_x_m) < sequence.depths_m[1]
    return bool(is_narrow and sequence.pitch_m <= PHASED_PITCH * sequence.wavelength_m)


def _default_f_number(sequence: PulseSequence, grid: Grid) -> float:
    if _is_curved(sequence):
        return CURVED_F_NUMBER
    return 0.0 if _is_phased(sequence) or grid.apex_m is not None else LINEAR_F_NUMBER


def unrecorded_share(grid: Grid, sequence: PulseSequence) -> float:
    """Return the share of the grid that lies behind the array, or outside the recorded depths of every element."""
    rows_m, columns = (axis[:: 1 + len(axis) // 32] for axis in (grid.rows_m, grid.columns))
    x_m, z_m = (at[..., None] for at in Grid(rows_m, columns, grid.apex_m).positions_m())
    x_m, z_m = x_m - sequence.element_x_m, z_m - sequence.element_z_m
    first_m, last_m = sequence.depths_m
    distances_m = np.hypot(x_m, z_m)
    return 1 - float(((first_m <= distances_m) & (distances_m <= last_m) & (z_m > 0)).any(2).mean())
