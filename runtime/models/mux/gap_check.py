"""The check for stretches of a shot that were replaced by zeros, as when a transfer loses data.

Zeros alone prove nothing, because a noise-free frame is silent before an arrival and may be silent after it. A wave
rises from silence and fades into it gradually. A gap has an edge at which the signal or the noise is at full strength.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.core.faults import Code
from usct_edge.runtime.models.mux.geometry import FASTEST_M_S, Geometry
from usct_edge.runtime.models.mux.health import Diagnosis

QUICK_RECEIVERS = 8  # These few neighbours rule out most times, and share a cache line.
MIN_CHANGES = 0.25  # the share of receivers that differ from their neighbour at an edge; a faint wave has few
MIN_EDGE_POWER = 0.25  # relative to the mean power of the two periods beside the gap
MIN_EDGE_PEAK = 1e-6  # relative to the shot's peak. Anything fainter is a solver's rounding error.
MAX_ONSET_POWER = 0.01  # before a shot's first arrival, relative to its strongest time
MIN_LOST_CHANGES = 64  # Noise that makes this many changes between receivers does not round to zero by chance.


class GapCheck:
    """The search for times at which every receiver of a shot is zero, precomputed for one geometry.

    One time in each period of the pulse is tested, from the earliest time at which a wave can reach a receiver.
    """

    def __init__(self, geometry: Geometry) -> None:
        self.geometry = geometry
        self.period = round(geometry.rate_mhz / geometry.pulse_mhz)  # in samples
        earliest = geometry.arrival_us(FASTEST_M_S).min(2) * geometry.rate_mhz
        self.is_due = np.arange(0, geometry.samples, self.period) >= earliest[..., None]  # (path, source, tested time)

    def diagnose(self, frame: NDArray[Any], firing: NDArray[np.bool_]) -> Diagnosis | None:
        """Return the first gap in a (path, source, time, receiver) frame, or None.

        `firing` is a (path, source) mask of the shots that the map uses.
        """
        tested = frame[:, :, :: self.period]
        due = self.is_due & firing[..., None]
        middle = frame.shape[3] // 2
        silent = due & _is_zero(tested[..., middle : middle + QUICK_RECEIVERS])
        silent[silent] = _is_zero(tested[silent])
        edges = np.argwhere((silent[..., 1:] != silent[..., :-1]) & due[..., :-1])
        for path, source, number in edges.tolist():
            shot = frame[path, source]
            is_start = silent[path, source, number + 1]
            time = (number + 1 if is_start else number) * self.period
            if is_start:
                is_gap = self._ends_abruptly(shot[::-1], len(shot) - 1 - time)
            else:
                is_gap = self._ends_abruptly(shot, time)
            if is_gap and not _precedes_first_arrival(shot, time):
                return self._diagnosis(shot, time, path, source)
        return None

    def _ends_abruptly(self, shot: NDArray[Any], time: int) -> bool:
        """Return whether the silence at `time` of a (time, receiver) shot gives way to a signal at full strength."""
        end = time + int(_is_zero(shot[time : time + self.period + 1]).argmin())
        after = shot[end + 1 : end + 1 + 2 * self.period]  # The row at `end` may be partly lost.
        if (changes := np.count_nonzero(after[:1, 1:] != after[:1, :-1])) < MIN_CHANGES * shot.shape[1]:
            return False
        after = after.astype(float)
        if np.vdot(after[0], after[0]) * len(after) < MIN_EDGE_POWER * np.vdot(after, after):
            return False
        start = end - math.ceil(MIN_LOST_CHANGES / changes)
        is_long = start >= 0 and not shot[start:end].any()
        return is_long and abs(after[0]).max() > MIN_EDGE_PEAK * float(shot.max())

    def _diagnosis(self, shot: NDArray[Any], time: int, path: int, source: int) -> Diagnosis:
        recorded = np.flatnonzero(~_is_zero(shot))
        first = recorded[recorded < time].max(initial=-1) + 1
        last = recorded[recorded > time].min(initial=len(shot)) - 1
        return Diagnosis(
            Code.LOST_SAMPLES,
            f"samples {first} to {last} of source {source} on path {path} are zero on every receiver, so they were "
            "lost, muted or never recorded",
            "check the transfer from the scanner, and record the whole trace",
        )


def _precedes_first_arrival(shot: NDArray[Any], time: int) -> bool:
    """Return whether all the strong waves of a (time, receiver) shot come after the silence at `time` has ended.

    Such a silence may end abruptly, as at the edge of a .lowband file's block, but no wave is lost in it.
    """
    values = shot.astype(np.float32, copy=False)
    power = np.einsum("tr,tr->t", values, values)
    end = time + int((power[time:] > 0).argmax())
    return bool(power[: end + 2].max() < MAX_ONSET_POWER * power.max())


def _is_zero(rows: NDArray[Any]) -> NDArray[np.bool_]:
    """Return whether each row along the last axis holds only zeros."""
    if rows.dtype == np.float16:  # NumPy compares half precision slowly, so this tests all the bits but the sign.
        rows = rows.view(np.uint16) << 1
    # A product with a vector is much faster than a reduction along a short axis.
    return (rows != 0).astype(np.float32) @ np.ones(rows.shape[-1], np.float32) == 0
