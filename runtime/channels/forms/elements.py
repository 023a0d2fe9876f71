"""The elements of a probe: their positions, their order, and which of them fire and receive."""

from dataclasses import replace

import msgspec
import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.channels.facts import Facts
from usct_edge.runtime.channels.forms.recording import Recording

MAX_ELEVATION_SHARE = 1e-3  # The elements of one row differ in y by less than this share of the array's width.
MAX_SLOPE = 10  # of z against x between neighbours. The ends of the most curved probes have a slope of about 4.


def positions_of(geometry: NDArray[np.float64] | None, name: str) -> NDArray[np.float64] | None:
    """Return (element, 3) positions from a table that starts with x, y and z, and has more elements than columns."""
    if geometry is None:
        return None
    if geometry.ndim != 2 or min(geometry.shape) < 3:
        raise ValueError(f"{name} has the shape {geometry.shape}, and not x, y and z for each element")
    return (geometry if len(geometry) >= geometry.shape[1] else geometry.T)[:, :3]


def require_one_row(positions: NDArray[np.float64], note: str = "") -> None:
    """Raise ValueError unless (element, 3) positions, in any unit, form one row. `note` is added to the message."""
    x, y, z = positions[np.argsort(positions[:, 0])].T
    if not np.isfinite(positions).all():
        raise ValueError("the positions of its elements are not all finite")
    if np.ptp(y) > MAX_ELEVATION_SHARE * np.ptp(x):
        kind = f"a matrix array, with {len(x)} elements that are spread in both x and y"
    elif (abs(np.diff(z)) >= MAX_SLOPE * np.diff(x)).any():
        kind = "a ring or another array whose elements do not form one row along x"
    else:
        return
    raise ValueError(f"its probe is {kind}, and only linear, phased and curved arrays are beamformed{note}")


def firing_delays(delays: NDArray[np.float64], apodization: NDArray[np.float64] | None) -> NDArray[np.float64]:
    """Return (..., element) delays with NaN where the apodization is zero. With no apodization, all elements fire."""
    if apodization is None:
        return delays
    if ((apodization > 0).any(-1) & (apodization < 0).any(-1)).any():
        raise ValueError(
            "a transmit fires elements with opposite polarities; decode such a coded scan before saving it"
        )
    return np.where(apodization != 0, delays, np.nan)


def with_positions(recording: Recording, positions_m: NDArray[np.float64] | None) -> Recording:
    """Return a recording with its (element, 3) positions stated, and its elements in order of x."""
    if positions_m is None:
        return recording
    if len(positions_m) != recording.shape[2]:
        raise ValueError(f"its probe has {len(positions_m)} elements, but its data has {recording.shape[2]} channels")
    require_one_row(positions_m)
    order = np.argsort(positions_m[:, 0])
    delays_s, unused = recording.facts.tx_delays_s, recording.facts.unused_elements
    by_element = Facts.of(
        element_x_m=positions_m[order, 0],
        element_z_m=positions_m[order, 2],
        tx_delays_s=None if delays_s is None else np.array(delays_s)[:, order],
        unused_elements=np.flatnonzero(np.isin(order, unused)) if unused else None,
    )
    facts = msgspec.structs.replace(recording.facts, **by_element.stated())
    if (np.diff(order) > 0).all():
        return replace(recording, facts=facts)
    return replace(recording, facts=facts, read=lambda index: recording.read(index)[..., order])


def plane_paths_m(positions_m: NDArray[np.float64], angles_rad: NDArray[np.float64] | float) -> NDArray[np.float64]:
    """Return how far plane waves travel from the origin to each element, as (..., element)."""
    angles = np.asarray(angles_rad)[..., None]
    return np.sin(angles) * positions_m[:, 0] + np.cos(angles) * positions_m[:, 2]
