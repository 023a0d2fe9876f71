"""What a user may say about channel data, in a command's options or from Python."""

from dataclasses import dataclass, field
from pathlib import Path

from usct_edge.runtime.channels.beamforming import Beamforming
from usct_edge.runtime.channels.facts import Facts
from usct_edge.runtime.core.files import read_toml
from usct_edge.runtime.core.grid import Grid


@dataclass(frozen=True)
class ChannelOptions:
    """The facts that add to a file's or replace them, and the beamformer's settings. None lets the product choose."""

    facts: Facts = field(default_factory=Facts)
    grid: Grid | None = None
    f_number: float | None = None
    sub_apertures: int | None = None
    sound_speed_m_s: float | None = None  # in the tissue; the transmit delays stay as the scanner fired them
    like: Beamforming | None = None  # of an earlier scan. It supplies the settings, and the facts that a file lacks.

    @property
    def has_settings(self) -> bool:
        """Whether any of the beamformer's settings is given."""
        return self != ChannelOptions(self.facts, like=self.like)


NO_OPTIONS = ChannelOptions()


def read_facts(path: Path) -> Facts:
    """Read facts from a TOML file."""
    return read_toml(path, Facts, "a pulse sequence", "docs/channel-files.md lists the keys.")
