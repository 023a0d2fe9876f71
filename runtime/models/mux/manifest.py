"""The manifest of a MUX-USCT file: its geometry, and what each of its outputs is."""

from typing import ClassVar

from usct_edge.runtime.core.manifest import Manifest
from usct_edge.runtime.core.outputs import POWER, Measure, Output, Role, Tolerance, in_decibels
from usct_edge.runtime.models.mux import uncertainty
from usct_edge.runtime.models.mux.geometry import Geometry

LEVELS = "transmitter_level_db", "receiver_level_db", "crossing_db"
SNRS = "transmitter_snr_db", "receiver_snr_db", "shot_snr_db"


class MuxManifest(Manifest, tag="mux", kw_only=True):
    """The manifest of a MUX-USCT model.

    Its graph takes (channel, time, receiver) waveforms, and returns a (rows, columns) map and every element's readings.
    """

    input_name = "waveforms"
    outputs: ClassVar = {
        "sos": Output(Role.IMAGE, "m/s", Measure.ABSOLUTE, Tolerance(0.05, 5.0)),
        # The uncertainty spans three orders of magnitude, so its differences are relative.
        uncertainty.OUTPUT: Output(
            Role.UNCERTAINTY, "m/s", Measure.OF_ITSELF, Tolerance(1e-3, 0.05), Tolerance(0.03, 0.5)
        ),
        "arrival_us": Output(Role.READING, "us"),
        **dict.fromkeys(("attention", "routing", POWER), Output(Role.READING, "")),
        **dict.fromkeys((*LEVELS, *SNRS), in_decibels(Role.READING)),
    }
    geometry: Geometry

    @property
    def frame_spec(self) -> Geometry:
        return self.geometry
