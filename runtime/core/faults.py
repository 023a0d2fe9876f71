"""Faults, which say why a frame has no result: a code for programs, and a problem and a remedy for people."""

from enum import Enum
from typing import NamedTuple


class Code(str, Enum):
    """The fault codes. `frames.jsonl` holds their values under `fault`."""

    UNREADABLE = "unreadable"  # The file or the stream is damaged, or holds no frame.
    BAD_REQUEST = "bad-request"  # A name, a spacing or a format that came with the frame is wrong.
    WRONG_TYPE = "wrong-type"
    WRONG_SHAPE = "wrong-shape"
    TOO_LARGE = "too-large"
    NOT_FINITE = "not-finite"
    SILENT = "silent"
    OUT_OF_RANGE = "out-of-range"
    NOT_RAW = "not-raw"  # The frame was rectified, compounded, padded or given a varying gain.
    CLIPPED = "clipped"
    OVERFLOW = "overflow"  # Integer samples wrapped around.
    LOST_SAMPLES = "lost-samples"  # A part of the frame was replaced by zeros.
    TOO_FEW_BITS = "too-few-bits"
    WRONG_GEOMETRY = "wrong-geometry"
    WRONG_POLARITY = "wrong-polarity"
    WRONG_PROBE = "wrong-probe"
    TOO_FEW_ELEMENTS = "too-few-elements"
    TOO_NOISY = "too-noisy"
    NO_CONTACT = "no-contact"
    ENGINE_FAILED = "engine-failed"
    # These codes mark a dropped frame. They do not mean that the frame itself is bad.
    OVERTAKEN = "overtaken"
    BUSY = "busy"
    RUN_STOPPED = "run-stopped"


class Fault(NamedTuple):
    """The reason why a frame has no result, and what the user can do about it."""

    code: Code
    problem: str
    remedy: str = ""

    @property
    def reason(self) -> str:
        """The problem and its remedy, as a message."""
        return f"{self.problem} {self.remedy}".strip()

    @property
    def is_drop(self) -> bool:
        """Whether the frame was dropped without being checked, as opposed to rejected."""
        return self.code in (Code.OVERTAKEN, Code.BUSY, Code.RUN_STOPPED)
