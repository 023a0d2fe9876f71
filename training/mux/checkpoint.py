"""MUX-USCT's presets, and its checkpoint."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec

from usct_edge.runtime.geometry import Geometry
from usct_edge.runtime.mux.manifest import MuxManifest
from usct_edge.training.checkpoint import Checkpoint
from usct_edge.training.mux.deployed import DeployedMux
from usct_edge.training.mux.models.base import Network
from usct_edge.training.mux.models.edge import EdgeMux
from usct_edge.training.mux.models.paper import PaperMux

MUX_PRESETS: dict[str, Callable[[Geometry], Network]] = {"edge": EdgeMux, "paper": PaperMux}


@dataclass
class MuxCheckpoint(Checkpoint):
    kind = "mux"
    network: Network

    @property
    def made_for(self) -> dict[str, Any]:
        return {"geometry": msgspec.to_builtins(self.network.geometry)}

    @classmethod
    def untrained(cls, content: dict[str, Any]) -> "MuxCheckpoint":
        network = MUX_PRESETS[content["preset"]](msgspec.convert(content["geometry"], Geometry))
        return cls(content["preset"], network, content["provenance"])

    def deployed(self) -> tuple[DeployedMux, MuxManifest]:
        return DeployedMux(self.network), MuxManifest(**self.described(), geometry=self.network.geometry)
