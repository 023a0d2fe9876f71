"""The thresholds of probe health. There is no single pass standard, so they are settings."""

from pathlib import Path

import msgspec

from usct_edge.runtime.core.errors import UsctError
from usct_edge.runtime.core.files import read_toml

# These two limits are built into the graph. The edge model masks the elements below them by itself.
NOISY_DB = 12.0
DEAD_DB = -20.0

RANGES = {
    "weak_db": (-60, -1),
    "dead_db": (DEAD_DB, -1),
    "noisy_db": (NOISY_DB, 60),
    "live_transmitters": (0.01, 1),
    "live_receivers": (0.01, 1),
    "degraded_snr_db": (0, 60),
    "unusable_snr_db": (0, 60),
}


class Limits(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The thresholds of probe health.

    `weak_db` and `dead_db` apply to the level of an element's direct wave, relative to the best elements.
    `noisy_db` and the two `_snr_db` limits apply to its SNR.
    """

    weak_db: float = -5.0
    dead_db: float = DEAD_DB
    noisy_db: float = NOISY_DB
    live_transmitters: float = 0.3  # the minimum share of live elements on each probe
    live_receivers: float = 0.5
    degraded_snr_db: float = 34.0  # for the mean SNR of each probe's live transmitters
    unusable_snr_db: float = 28.0

    def __post_init__(self) -> None:
        for name, (least, most) in RANGES.items():
            if not isinstance(value := getattr(self, name), int | float) or not least <= value <= most:
                raise UsctError(
                    f"The health limit {name} is {value!r}. It must be a number from {least:g} to {most:g}."
                )


def read_limits(path: Path | None) -> Limits:
    """Read health limits from a TOML file. Missing keys keep their defaults, and None gives all the defaults."""
    return Limits() if path is None else read_toml(path, Limits, "health limits", "docs/health.md lists the keys.")
