"""The variables of a Verasonics workspace, and the probe that `Trans` describes.

Times and depths in a workspace are in periods and wavelengths of `Trans.frequency`, and indices start at 1.
"""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.channels.forms.elements import positions_of
from usct_edge.runtime.channels.forms.recording import Arrays
from usct_edge.runtime.channels.forms.settings import Settings, as_text
from usct_edge.runtime.readers.matlab import Structs

SAVE_ALL = "save the whole workspace after VSX has run"


class Table:
    """`Receive`, `Event` or `TX`, with its structs numbered from 1. An absent one has a `count` of 0."""

    def __init__(self, settings: Settings, name: str) -> None:
        structs = settings.arrays.get(settings.prefix + name)
        self._structs = structs if isinstance(structs, Structs) else None
        self.name = name
        self.count = self._structs.shape[0] if self._structs else 0

    def vector(self, number: int, field: str) -> NDArray[np.float64] | None:
        """Return a field's values, or None if it is absent or empty."""
        if self._structs is None or not 1 <= number <= self.count:
            raise ValueError(f"its sequence uses {self.name}({number}), but {self.name} has {self.count} entries")
        return self._structs.field(number - 1, field)

    def number(self, number: int, field: str) -> float | None:
        """Return a field's first value, or None if it is absent or empty."""
        values = self.vector(number, field)
        return None if values is None else float(values[0])

    def required(self, number: int, field: str) -> float:
        """Return a field's first value. Raises ValueError if there is none."""
        if (value := self.number(number, field)) is None:
            raise ValueError(f"{self.name}({number}) has no {field}; {SAVE_ALL}")
        return value


class Workspace:
    """The variables whose names start with `prefix`, which is empty unless the workspace was saved as one struct."""

    def __init__(self, arrays: Arrays, prefix: str) -> None:
        self.settings = Settings(arrays, prefix)
        self.receives, self.events, self.txs = (Table(self.settings, name) for name in ("Receive", "Event", "TX"))
        self._trans = self.settings.under("Trans.")
        frequency_mhz = self._trans.number("frequency")
        positions = positions_of(self._trans.array("ElementPos"), "Trans.ElementPos")
        if not frequency_mhz or positions is None:
            raise ValueError(f"it has RcvData, but no Trans with the probe's frequency and ElementPos; {SAVE_ALL}")
        self.frequency_hz = 1e6 * frequency_mhz
        self.positions = positions  # (element, 3), in Trans.units
        self.speed_m_s = self.settings.number("Resource.Parameters.speedOfSound")

    @cached_property
    def unit_m(self) -> float | None:
        """The length of the unit of `Trans.ElementPos` and `Trans.lensCorrection`, or None if it is not known."""
        units = as_text(self._trans.array("units"))
        if units == "mm":
            return 1e-3
        if not self.speed_m_s:
            return None
        wavelength_m = self.speed_m_s / self.frequency_hz
        if units == "wavelengths":
            return wavelength_m
        # Older workspaces name no unit, but Trans.spacing is always in wavelengths.
        spacing = self._trans.number("spacing")
        pitch = np.median(np.linalg.norm(np.diff(self.positions, axis=0), axis=1))
        return float(spacing * wavelength_m / pitch) if spacing else None

    @cached_property
    def lens_delay_s(self) -> float | None:
        """The time of one pass through the lens, or None if it is not known."""
        if not (length := self._trans.number("lensCorrection")):
            return 0.0
        return length * self.unit_m / self.speed_m_s if self.unit_m and self.speed_m_s else None

    def peak_s(self, waveform: int | None) -> float | None:
        """Return the time from firing to the peak of a `TW`'s two-way pulse, or None if it is not known."""
        periods = self.settings.array(f"TW({waveform}).peak", "TW.peak")
        return None if periods is None else float(periods.flat[0]) / self.frequency_hz

    @cached_property
    def _multiplexer(self) -> NDArray[np.float64] | None:
        return self._trans.array("HVMux.Aperture", "HVMux.ApertureES")

    @cached_property
    def _connector(self) -> NDArray[np.float64] | None:
        return self._trans.array("Connector", "ConnectorES")

    def channels(self, table: Table, number: int) -> NDArray[np.intp]:
        """Return each element's channel during a `Receive` or a `TX`. It is 0 for an element that is not connected."""
        elements = len(self.positions)
        if (apertures := self._multiplexer) is not None:
            if not 1 <= (aperture := int(table.required(number, "aperture"))) <= apertures.shape[-1]:
                raise ValueError(f"{table.name}({number}) uses the aperture {aperture}, which Trans.HVMux lacks")
            channels = apertures[..., aperture - 1]
        elif table.number(number, "aperture") not in (None, 0, 1):
            raise ValueError(f"{table.name}({number}) selects an aperture, but there is no Trans.HVMux; {SAVE_ALL}")
        else:  # By default, the elements are wired to the channels in order.
            channels = np.arange(1.0, elements + 1) if self._connector is None else self._connector
        if channels.size != elements:
            raise ValueError(f"Trans maps {channels.size} elements to channels, but has {elements} in ElementPos")
        return channels.ravel().astype(np.intp)

    def by_element(self, table: Table, number: int, field: str) -> NDArray[np.float64] | None:
        """Return an `Apod` or a `Delay` for all elements. It may be stated for only the connected ones."""
        if (stated := table.vector(number, field)) is None:
            return None
        is_connected = self.channels(table, number) > 0
        if len(stated) == len(is_connected):
            return stated * is_connected
        if len(stated) != is_connected.sum():
            raise ValueError(
                f"{table.name}({number}).{field} has {len(stated)} values for {is_connected.sum()} elements"
            )
        values = np.zeros(len(is_connected))
        values[is_connected] = stated
        return values
