"""The thresholds of probe health. There is no single pass standard, so they are settings."""

from pathlib import Path

import msgspec

from usct_edge.runtime.core.errors import UsctError
from usct_edge.runtime.core.files import read_toml

# These two limits are built into the graph. The edge model masks the elements below them by itself.
NOISY_DB = 12.0
DEAD_DB = -20.0

LEVEL = "a level in dB relative to the best elements"
SNR = "an SNR in dB"
SHARE = "a share, not a count or a percentage"
RANGES = {
    "weak_db": (-60, -1, LEVEL),
    "dead_db": (DEAD_DB, -1, LEVEL),
    "noisy_db": (NOISY_DB, 60, SNR),
    "live_transmitters": (0.01, 1, SHARE),
    "live_receivers": (0.01, 1, SHARE),
    "degraded_snr_db": (0, 60, SNR),
    "unusable_snr_db": (0, 60, SNR),
}
# In each pair, the first limit gives the milder verdict. If it lay below the second, that verdict could never be given.
MILD_AND_SEVERE = ("weak_db", "dead_db"), ("degraded_snr_db", "unusable_snr_db")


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
        for name, (least, most, meaning) in RANGES.items():
            if not isinstance(value := getattr(self, name), int | float) or not least <= value <= most:
                raise UsctError(
                    f"The health limit {name} is {value!r}. It must be a number from {least:g} to {most:g}: {meaning}."
                )
        for mild, severe in MILD_AND_SEVERE:
            if getattr(self, mild) < getattr(self, severe):
                raise UsctError(
                    f"The health limit {mild} is {getattr(self, mild):g}, which is under {severe}, "
                    f"{getattr(self, severe):g}, so it would never apply. Raise {mild}, or lower {severe}."
                )


def read_limits(path: Path | None) -> Limits:
    """Read health limits from a TOML file. Missing keys keep their defaults, and None gives all the defaults."""
    return Limits() if path is None else read_toml(path, Limits, "health limits", "docs/health.md lists the keys.")
