"""Checks that IQ was not clipped, wrapped around or partly replaced by zeros. The denoiser would hide such damage."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.core.faults import Code, Fault

# A few saturated pixels, such as a needle's, leave the image usable. Damage must reach both of these limits.
MIN_DAMAGED_SHARE = 1e-3
MIN_DAMAGED_VALUES = 32
SAME_LEVEL = 1e-5  # Magnitudes that were clipped to one level differ by no more than this share, from rounding.
PILE_UP = 4  # Clipping makes the highest level this many times as common as the next. Repeated pixels do not.
INT16_FULL_SCALE = 1 << 15
NEAR_FULL_SCALE = 0.97  # Speckle that fits the range has almost no values above this share of its peak.
MIN_LINE_PIXELS = 32  # A shorter row or column of faint integers can be zero by chance.
MIN_FILL_INSIDE, MIN_FILL_AT_END = 0.5, 0.9  # the share of non-zero pixels in a line beside a gap


def find_damage(frame: NDArray[Any], some_rows: NDArray[Any], live: list[int]) -> Fault | None:
    """Return the damage to a finite (N, H, W, 2) frame, or None.

    `some_rows` is a few of the frame's rows, in the same layout. `live` lists the sub-apertures that have signal.
    """
    return _saturation(frame, some_rows) or _gap(frame, live, "row") or _gap(frame.swapaxes(1, 2), live, "column")


def _saturation(frame: NDArray[Any], some_rows: NDArray[Any]) -> Fault | None:
    """Return a fault if I and Q, or the magnitude, pile up at their peak, or if they fill int16's range to its end."""
    peak = float(frame.max())
    share = _clipped_share(frame, peak)
    if not share:
        magnitudes = np.sqrt(np.square(some_rows[..., 0], dtype=float) + np.square(some_rows[..., 1], dtype=float))
        share = _clipped_share(magnitudes, magnitudes.max())
    if share:
        problem = f"The frame is clipped: {share:.1%} of its values lie at its peak."
        return Fault(Code.CLIPPED, problem, "Lower the gain, or save the IQ in a type that holds its range.")
    near_full_scale = NEAR_FULL_SCALE * INT16_FULL_SCALE
    if near_full_scale < peak < INT16_FULL_SCALE and _is_many(np.count_nonzero(frame > near_full_scale), frame):
        problem = "The frame's values fill the range of int16 up to its end, so the strongest ones wrapped around."
        return Fault(Code.OVERFLOW, problem, "Scale the IQ to fit before it is converted, or save it as floats.")
    return None


def _clipped_share(values: NDArray[Any], peak: float) -> float:
    """Return the share of the values that were clipped to `peak`, or 0 if they do not pile up there."""
    count = np.count_nonzero(at_peak := values >= peak * (1 - SAME_LEVEL))
    if peak <= 0 or not _is_many(count, values):
        return 0.0
    lower = values[~at_peak]
    next_count = np.count_nonzero(lower >= float(lower.max(initial=0)) * (1 - SAME_LEVEL)) if lower.any() else 0
    return float(count / values.size) if count > PILE_UP * next_count else 0.0


def _is_many(count: int | np.intp, values: NDArray[Any]) -> bool:
    return bool(count >= max(MIN_DAMAGED_VALUES, MIN_DAMAGED_SHARE * values.size))


def _gap(frame: NDArray[Any], live: list[int], line: str) -> Fault | None:
    """Return a fault if whole lines of zeros interrupt a live sub-aperture of an (N, line, pixel, 2) frame.

    Zeros around the image, as outside a sector or in a larger buffer, are no gap. A file that was not written to its
    end is told from them by the rows that the other sub-apertures have.
    """
    _, lines, pixels, _ = frame.shape
    middle = frame[:, :, pixels // 2]
    if pixels < MIN_LINE_PIXELS or not (empty := (middle[..., 0] == 0) & (middle[..., 1] == 0)).any():
        return None
    empty[empty] = ~frame[empty].any((1, 2))
    for aperture in live:
        for start, end in np.flatnonzero(np.diff(empty[aperture], prepend=False, append=False)).reshape(-1, 2).tolist():
            if start > 0 and end < lines:
                least_fill = MIN_FILL_INSIDE
            elif line == "row" and end == lines and not empty[live, start:end].all():
                least_fill = MIN_FILL_AT_END
            else:
                continue
            # The line next to a gap may be partly lost. An image's own edge tapers, and leaves the next line sparse.
            beside = frame[aperture, [n for n in (start - 2, end + 1) if 0 <= n < lines]]
            if (beside.any(2).mean(1) > least_fill).any():
                problem = f"The frame has lost {line}s {start} to {end - 1} of sub-aperture {aperture}: they are zero."
                return Fault(Code.LOST_SAMPLES, problem, "Check the transfer from the scanner, or save it again.")
    return None
