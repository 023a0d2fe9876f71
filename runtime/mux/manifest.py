"""What a MUX-USCT file says of itself, beyond what every model's does."""

from usct_edge.runtime.geometry import Geometry
from usct_edge.runtime.manifest import Manifest


class MuxManifest(Manifest, tag="mux", kw_only=True):
    input_name = "waveforms"
    geometry: Geometry
