"""Checks that a frame is sub-aperture IQ, and detection of its dead sub-apertures."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from usct_edge.runtime.channels.beamforming import Channels
from usct_edge.runtime.channels.grouping import group_count, transmit_groups
from usct_edge.runtime.channels.imaging import beamform
from usct_edge.runtime.channels.screening import ChannelHealth
from usct_edge.runtime.core.errors import FrameError
from usct_edge.runtime.core.faults import Code, Fault
from usct_edge.runtime.engines.engine import as_array
from usct_edge.runtime.models.a2a.axes import COMPOUNDED, most_transmits
from usct_edge.runtime.models.a2a.damage_checks import find_damage
from usct_edge.runtime.models.a2a.limits import MAX_APERTURES, MAX_SAMPLES, MIN_APERTURES
from usct_edge.runtime.models.a2a.motion import MAX_CANCELLED_SHARE, cancelled_share

SAMPLE_AXES = "aperture, row, column, part"
QUICK_CHECK_ROWS = 8
DEAD_DB = -30.0  # power relative to the strongest sub-aperture
MIN_NONZERO_PIXELS = 32  # With fewer, a valid frame could fail the checks by chance.


@dataclass(frozen=True)
class Health:
    """The health of one frame: its dead sub-apertures, what motion has cancelled, and its channels if it had any."""

    dead_apertures: list[int]
    apertures: int  # how many the frame has
    cancelled_share: float = 0.0  # of the bright tissue
    channels: ChannelHealth | None = None

    @property
    def verdict(self) -> str:
        """The verdict: degraded if something has failed or motion has cancelled tissue, or else ok."""
        return "degraded" if self.action else "ok"

    @property
    def action(self) -> str | None:
        """What the operator should do, or None if all is well."""
        channels = self.channels
        if self.dead_apertures or (channels and channels.dead_transmits):
            return "check the connector, and that every transmit fires"
        if self.cancelled_share > MAX_CANCELLED_SHARE:
            return "fire faster or compound fewer transmits, because motion cancels tissue in their sum"
        if channels and (channels.dead_channels or channels.noisy_channels):
            return "check the probe's contact and its connector, and test it if the same channels keep failing"
        return None

    def as_json(self) -> dict[str, Any]:
        """Return the `health` entry of the frame's log line."""
        entries: dict[str, Any] = {
            "verdict": self.verdict,
            "action": self.action,
            "dead_apertures": self.dead_apertures,
        }
        entries |= {"cancelled_by_motion": round(self.cancelled_share, 2)}
        return entries | self.channels.as_json() if self.channels else entries


def shape_fault(shape: tuple[int, ...]) -> Fault | None:
    """Return the fault of a frame shape (N, H, W), or None if it is valid. The caller adds the message's subject."""
    if 0 in shape:
        return Fault(Code.WRONG_SHAPE, "is empty.", "Save it again.")
    if shape[0] < MIN_APERTURES:
        return Fault(Code.NOT_RAW, "has one image a frame, so it is already compounded.", f"{COMPOUNDED}.")
    if shape[0] > (most := most_transmits(*shape[1:3])):
        problem = f"has {shape[0]} sub-apertures, and the limit for images of this size is {most}."
        return Fault(Code.WRONG_SHAPE, problem, "Sum neighbours into fewer groups.")
    if math.prod(shape) > MAX_SAMPLES:
        problem = f"has {math.prod(shape):,} samples a frame, and the limit is {MAX_SAMPLES:,}."
        return Fault(Code.TOO_LARGE, problem, "Crop or decimate it.")
    return None


def as_iq(frame: ArrayLike) -> tuple[NDArray[Any], ChannelHealth | None]:
    """Return any frame as (N, H, W, 2) IQ. `Channels` are beamformed, and come with their health."""
    iq, health = beamform(frame) if isinstance(frame, Channels) else (frame, None)
    return as_pairs(iq), health


def as_pairs(frame: ArrayLike) -> NDArray[Any]:
    """Return a complex (N, H, W) or real (N, H, W, 2) frame as (N, H, W, 2), with N at most MAX_APERTURES.

    More transmits are grouped so that the mean over N stays the same. Any other contiguous frame is not copied.
    """
    frame = as_array(frame)
    if frame.dtype.kind == "c":
        frame = np.ascontiguousarray(frame)[..., None].view(frame.real.dtype)
    elif frame.dtype.kind not in "fiu" or frame.shape[-1:] != (2,):
        raise FrameError(
            Code.WRONG_TYPE,
            f"The frame holds {frame.dtype} values.",
            "A2A needs IQ, with its phase: pass complex (N, H, W), or I and Q as (N, H, W, 2). "
            "For channel data, pass --channels-like.",
        )
    if frame.ndim != 4:
        remedy = "Pass one frame at a time." if frame.ndim > 4 else f"{COMPOUNDED}."
        raise FrameError(Code.WRONG_SHAPE, f"The frame's shape is {frame.shape[:-1]}, but A2A takes (N, H, W).", remedy)
    if fault := shape_fault(frame.shape[:3]):
        remedy = fault.remedy
        if MIN_APERTURES <= frame.shape[2] <= MAX_APERTURES:
            remedy = f"{remedy.rstrip('.')}, or put the apertures first."
        raise FrameError(fault.code, f"The frame, of shape {frame.shape[:3]}, {fault.problem}", remedy)
    if (transmits := len(frame)) <= MAX_APERTURES:
        return frame
    groups = group_count(transmits)
    weights = (transmit_groups(transmits, groups) == np.arange(groups)[:, None]) * np.float32(groups / transmits)
    return np.tensordot(weights.astype(np.float32), frame, 1)


def examine(frame: NDArray[Any], channels: ChannelHealth | None = None) -> Health:
    """Return the health of a finite (N, H, W, 2) frame. Raise FrameError if it is not intact sub-aperture IQ.

    The sub-apertures are compared on a few rows, and on the whole frame only if those show a fault or a dead one.
    """
    some_rows = frame[:, frame.shape[1] // (2 * QUICK_CHECK_ROWS) :: max(1, frame.shape[1] // QUICK_CHECK_ROWS)]
    fault, dead = _fault_and_dead_apertures(some_rows)
    if fault or dead:
        fault, dead = _fault_and_dead_apertures(frame)
    if fault:
        raise FrameError(fault.code, f"The frame is not sub-aperture IQ: {fault.problem}", fault.remedy)
    # Channel data was checked as it came. Its image has zeros wherever no good element receives.
    if channels is None and (fault := find_damage(frame, some_rows, [n for n in range(len(frame)) if n not in dead])):
        raise FrameError(*fault)
    return Health(dead, len(frame), cancelled_share(frame), channels)


def _fault_and_dead_apertures(frame: NDArray[Any]) -> tuple[Fault | None, list[int]]:
    values = frame.reshape(len(frame), -1, 2).astype(np.result_type(frame, np.float32))
    if not (peak := abs(values).max()):
        return Fault(Code.SILENT, "it is all zeros."), []
    iq = (values / peak).astype(np.float32, copy=False).view(np.complex64)[..., 0]
    covariance = iq @ iq.conj().T
    power = covariance.diagonal().real
    live = power > power.max() * 10 ** (DEAD_DB / 10)
    dead = np.flatnonzero(~live).tolist()
    fault = None
    if np.count_nonzero(strongest := iq[power.argmax()]) < MIN_NONZERO_PIXELS:
        return None, dead
    parts = iq.real, iq.imag
    if any(part.min() >= 0 for part in parts) and all(np.ptp(part) for part in parts):
        problem = "I or Q is never negative, as in envelopes, magnitude and phase, or unsigned samples."
        fault = Fault(Code.NOT_RAW, problem, "Pass signed I and Q.")
    elif abs(strongest @ strongest) > 0.999 * power.max():
        problem = "its phase never changes, as in an envelope, or where Q is zero or a copy of I."
        fault = Fault(Code.NOT_RAW, problem, "A2A needs both I and Q.")
    elif live.sum() > 1 and (abs(covariance) ** 2 > (1 - 1e-5) * np.outer(power, power))[live][:, live].all():
        fault = Fault(Code.NOT_RAW, "its sub-apertures are copies of one image.", f"{COMPOUNDED}.")
    return fault, dead
