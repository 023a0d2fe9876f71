"""Whether a frame is sub-aperture IQ at all, and which of its sub-apertures are silent."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from usct_edge.runtime.core.errors import FrameError
from usct_edge.runtime.core.faults import Code, Fault
from usct_edge.runtime.engines.engine import as_array
from usct_edge.runtime.models.a2a.axes import COMPOUNDED
from usct_edge.runtime.models.a2a.limits import FEWEST_APERTURES, MOST_APERTURES, MOST_SAMPLES

SAMPLE_AXES = "aperture, row, column, part"
GLANCE_ROWS = 8
DEAD_DB = -30.0  # against the strongest sub-aperture
FEWEST_JUDGED = 32  # pixels, under which chance alone could make a frame look wrong


@dataclass(frozen=True)
class Health:
    dead_apertures: list[int]
    apertures: int

    @property
    def verdict(self) -> str:
        return "degraded" if self.dead_apertures else "ok"

    @property
    def action(self) -> str | None:
        return "check the connector, and that every transmit fires" if self.dead_apertures else None

    def as_json(self) -> dict[str, Any]:
        return {"verdict": self.verdict, "action": self.action, "dead_apertures": self.dead_apertures}


def shape_fault(shape: tuple[int, ...]) -> Fault | None:
    """Return why frames of (N, H, W) cannot be taken, or None if they can. The problem lacks its subject."""
    if 0 in shape:
        return Fault(Code.WRONG_SHAPE, "is empty.", "Save it again.")
    if shape[0] < FEWEST_APERTURES:
        return Fault(Code.NOT_RAW, "has one image a frame, so it is already compounded.", f"{COMPOUNDED}.")
    if shape[0] > MOST_APERTURES:
        problem = f"has {shape[0]} sub-apertures, and the limit is {MOST_APERTURES}."
        return Fault(Code.WRONG_SHAPE, problem, "Sum neighbours into fewer groups.")
    if math.prod(shape) > MOST_SAMPLES:
        problem = f"has {math.prod(shape):,} samples a frame, and the limit is {MOST_SAMPLES:,}."
        return Fault(Code.TOO_LARGE, problem, "Crop or decimate it.")
    return None


def as_pairs(frame: ArrayLike) -> NDArray[Any]:
    """Return a complex (N, H, W) or real (N, H, W, 2) frame in the second form. A contiguous one is not copied."""
    frame = as_array(frame)
    if frame.dtype.kind == "c":
        frame = np.ascontiguousarray(frame)[..., None].view(frame.real.dtype)
    elif frame.dtype.kind not in "fiu" or frame.shape[-1:] != (2,):
        raise FrameError(
            Code.WRONG_TYPE,
            f"The frame holds {frame.dtype} values.",
            "A2A needs IQ, with its phase: pass complex (N, H, W), or I and Q as (N, H, W, 2).",
        )
    if frame.ndim != 4:
        remedy = "Pass one frame at a time." if frame.ndim > 4 else f"{COMPOUNDED}."
        raise FrameError(Code.WRONG_SHAPE, f"The frame's shape is {frame.shape[:-1]}, but A2A takes (N, H, W).", remedy)
    if fault := shape_fault(frame.shape[:3]):
        remedy = fault.remedy
        if FEWEST_APERTURES <= frame.shape[2] <= MOST_APERTURES:
            remedy = f"{remedy.rstrip('.')}, or put the apertures first."
        raise FrameError(fault.code, f"The frame, of shape {frame.shape[:3]}, {fault.problem}", remedy)
    return frame


def examine(frame: NDArray[Any]) -> Health:
    """For finite (N, H, W, 2). A few rows clear a good frame; only what they cast doubt on is read whole."""
    glance = frame[:, frame.shape[1] // (2 * GLANCE_ROWS) :: max(1, frame.shape[1] // GLANCE_ROWS)]
    fault, dead = _findings(glance)
    if fault or dead:
        fault, dead = _findings(frame)
    if fault:
        raise FrameError(fault.code, f"The frame is not sub-aperture IQ: {fault.problem}", fault.remedy)
    return Health(dead, len(frame))


def _findings(frame: NDArray[Any]) -> tuple[Fault | None, list[int]]:
    values = frame.reshape(len(frame), -1, 2).astype(np.result_type(frame, np.float32))
    if not (peak := abs(values).max()):
        return Fault(Code.SILENT, "it is all zeros."), []
    iq = (values / peak).astype(np.float32, copy=False).view(np.complex64)[..., 0]
    between = iq @ iq.conj().T
    power = between.diagonal().real
    live = power > power.max() * 10 ** (DEAD_DB / 10)
    dead, fault = np.flatnonzero(~live).tolist(), None
    if np.count_nonzero(strongest := iq[power.argmax()]) < FEWEST_JUDGED:
        return None, dead
    parts = iq.real, iq.imag
    if any(part.min() >= 0 for part in parts) and all(np.ptp(part) for part in parts):
        problem = "I or Q is never negative, as in envelopes, magnitude and phase, or unsigned samples."
        fault = Fault(Code.NOT_RAW, problem, "Pass signed I and Q.")
    elif abs(strongest @ strongest) > 0.999 * power.max():
        problem = "its phase never changes, as in an envelope, or where Q is zero or a copy of I."
        fault = Fault(Code.NOT_RAW, problem, "A2A needs both I and Q.")
    elif live.sum() > 1 and (abs(between) ** 2 > (1 - 1e-5) * np.outer(power, power))[live][:, live].all():
        fault = Fault(Code.NOT_RAW, "its sub-apertures are copies of one image.", f"{COMPOUNDED}.")
    return fault, dead
