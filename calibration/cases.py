"""The calibration and held-out test cases: the user's frames, plus copies with faults and with extreme gains."""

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
    """An iterable of (name, frame) cases, with each frame in the layout that the back end takes.

    Every iteration generates the same cases again, so memory use does not grow with their number.
    """

    engine: Engine
    criteria: Criteria
    frames: Selection
    held_out: bool

    def __iter__(self) -> Iterator[tuple[str, Frame]]:
        """Yield each frame and its variants.

        A held-out set gets every variant of every frame. A calibration set gets one variant per frame in rotation
        (or all of them, if it has fewer frames than there are variants), and then the built-in frames.
        """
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
    """Split the frames into calibration cases and held-out cases, and skip those that the engine rejects.

    The held-out frames are the last ones, because neighbouring frames of a cine are almost identical.
    """
    usable = [place for place, _ in frames.usable(engine, "Reading")]
    if len(usable) < 2:
        raise UsctError(
            f"{len(usable)} of the {len(frames)} frames can be used, and at least 2 are needed: some to calibrate on, "
            "and others to judge on. Pass more, of different scenes."
        )
    cut = len(usable) - max(1, round(HELD_OUT_SHARE * len(usable)))
    calibration, held_out = (Selection(frames.open, places) for places in (usable[:cut], usable[cut:]))
    return Cases(engine, criteria, calibration, False), Cases(engine, criteria, held_out, True)


NamedFrames = Iterable[tuple[str, Frame]]
