"""The frames that a precision is chosen on and judged on: the user's, as they are, damaged and rescaled."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from usct_edge.export.criteria.base import STRONG, WEAK, Criteria, Frame
from usct_edge.runtime.core.errors import UsctError
from usct_edge.runtime.engines.engine import Engine
from usct_edge.runtime.readers.selection import Selection

HELD_OUT_SHARE = 1 / 3
VARIANTS = "with faults", "very weak", "very strong"


@dataclass(frozen=True)
class Cases:
    """Each is made again whenever it is needed, and the same each time, so memory does not grow with their number."""

    engine: Engine
    criteria: Criteria
    frames: Selection
    held_out: bool

    def __iter__(self) -> Iterator[tuple[str, Frame]]:
        """Calibration takes one variant of each frame, by turns, and the built-in frames. Judging takes all."""
        for number, (name, given) in enumerate(self.frames):
            frame = self.engine.within_range(self.engine.prepared(given))[0]
            yield name, frame
            for variant in (
                VARIANTS if self.held_out or len(self.frames) < len(VARIANTS) else [VARIANTS[number % len(VARIANTS)]]
            ):
                if variant == "with faults":
                    yield (
                        f"{name}, {variant}",
                        self.criteria.damaged(frame, np.random.default_rng([self.held_out, number])),
                    )
                else:
                    peak = max(float(frame.max()), -float(frame.min()))
                    yield f"{name}, {variant}", frame * np.float32((WEAK if variant == "very weak" else STRONG) / peak)
        if not self.held_out:
            yield from ((f"the built-in {name} frame", frame) for name, frame in self.criteria.trials())


def split(engine: Engine, criteria: Criteria, frames: Selection) -> tuple[Cases, Cases]:
    """The last frames are held out, as neighbours in a cine are nearly copies. Rejected frames are left out."""
    usable = [place for place, _ in frames.usable(engine, "Reading")]
    if len(usable) < 2:
        raise UsctError(
            f"{len(usable)} of the {len(frames)} frames can be used, and at least 2 are needed: some to calibrate on, "
            "and others to judge on. Pass more, of different scenes."
        )
    cut = len(usable) - max(1, round(HELD_OUT_SHARE * len(usable)))
    first, last = (Selection(frames.open, places) for places in (usable[:cut], usable[cut:]))
    return Cases(engine, criteria, first, False), Cases(engine, criteria, last, True)


Named = Iterable[tuple[str, Frame]]
