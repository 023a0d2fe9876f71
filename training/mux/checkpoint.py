"""MUX-USCT's presets, and its checkpoint."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec
import torch
from torch import Tensor

from usct_edge.runtime.geometry import Geometry
from usct_edge.runtime.mux.manifest import MuxManifest
from usct_edge.training.checkpoint import Checkpoint
from usct_edge.training.mux.deployed import DeployedMux
from usct_edge.training.mux.models.base import Network
from usct_edge.training.mux.models.edge import EdgeMux
from usct_edge.training.mux.models.paper import PaperMux

MUX_PRESETS: dict[str, Callable[[Geometry], Network]] = {"edge": EdgeMux, "paper": PaperMux}
ADDED_IN_FORMAT_2 = "unet.detail.", "unet.shallow.", "unet.diffraction.", "unet.uncertainty.", "spread."


@dataclass
class MuxCheckpoint(Checkpoint):
    kind = "mux"
    format_version = 2
    network: Network

    @property
    def made_for(self) -> dict[str, Any]:
        return {"geometry": msgspec.to_builtins(self.network.geometry)}

    @classmethod
    def untrained(cls, content: dict[str, Any]) -> "MuxCheckpoint":
        network = MUX_PRESETS[content["preset"]](msgspec.convert(content["geometry"], Geometry))
        return cls(content["preset"], network, content["provenance"])

    def migrated(self, weights: dict[str, Tensor], format_version: int) -> dict[str, Tensor]:
        if format_version > 1:
            return weights
        # The added layers start out adding nothing. Their hidden weights are seeded, so that an export repeats.
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            fresh = MUX_PRESETS[self.preset](self.network.geometry).state_dict()
        return {name: values for name, values in fresh.items() if name.startswith(ADDED_IN_FORMAT_2)} | weights

    def deployed(self) -> tuple[DeployedMux, MuxManifest]:
        return DeployedMux(self.network), MuxManifest(**self.described(), geometry=self.network.geometry)
