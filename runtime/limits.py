"""The thresholds of probe health. There is no single pass standard, so they are settings."""

from pathlib import Path
from typing import Annotated

import msgspec

from usct_edge.runtime.files import read_toml

# Built into every model, which leaves out the elements below them by itself.
NOISY_DB = 12.0
DEAD_DB = -20.0


class Limits(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Levels are those of an element's direct wave against its best peers; ratios are against its noise."""

    weak_db: Annotated[float, msgspec.Meta(ge=-60, lt=0)] = -5.0
    dead_db: Annotated[float, msgspec.Meta(ge=DEAD_DB, lt=0)] = DEAD_DB
    noisy_db: Annotated[float, msgspec.Meta(ge=NOISY_DB, le=60)] = NOISY_DB
    live_transmitters: Annotated[float, msgspec.Meta(gt=0, le=1)] = 0.3  # the least share, on each probe
    live_receivers: Annotated[float, msgspec.Meta(gt=0, le=1)] = 0.5
    frame_snr_db: Annotated[float, msgspec.Meta(ge=0, le=60)] = 25.0  # of each probe's typical live transmitter


def read_limits(path: Path | None) -> Limits:
    return Limits() if path is None else read_toml(path, Limits, "health limits", "docs/health.md lists the keys.")
