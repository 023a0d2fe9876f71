"""Why a frame has no result. Programs read the code, and people read the two sentences."""

from enum import Enum
from typing import NamedTuple


class Code(str, Enum):
    """The values are what `frames.jsonl` holds under `fault`."""

    UNREADABLE = "unreadable"  # The file or the stream is damaged, or holds no frame.
    BAD_REQUEST = "bad-request"  # A name, a spacing or a format that came with the frame is wrong.
    WRONG_TYPE = "wrong-type"
    WRONG_SHAPE = "wrong-shape"
    TOO_LARGE = "too-large"
    NOT_FINITE = "not-finite"
    SILENT = "silent"
    OUT_OF_RANGE = "out-of-range"
    NOT_RAW = "not-raw"  # It was rectified, compounded, padded or given a gain that varies.
    CLIPPED = "clipped"
    TOO_FEW_BITS = "too-few-bits"
    WRONG_GEOMETRY = "wrong-geometry"
    WRONG_POLARITY = "wrong-polarity"
    WRONG_PROBE = "wrong-probe"
    TOO_FEW_ELEMENTS = "too-few-elements"
    TOO_NOISY = "too-noisy"
    NO_CONTACT = "no-contact"
    ENGINE_FAILED = "engine-failed"
    # A frame with one of these was dropped, through no fault of its own.
    OVERTAKEN = "overtaken"
    BUSY = "busy"
    RUN_STOPPED = "run-stopped"


class Fault(NamedTuple):
    code: Code
    problem: str
    remedy: str = ""

    @property
    def reason(self) -> str:
        """The problem and its remedy, as a message."""
        return f"{self.problem} {self.remedy}".strip()

    @property
    def is_drop(self) -> bool:
        """Whether the frame was passed over, and not judged."""
        return self.code in (Code.OVERTAKEN, Code.BUSY, Code.RUN_STOPPED)
