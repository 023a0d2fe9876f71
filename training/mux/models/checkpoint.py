"""MUX-USCT's presets, and its checkpoint."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec
import torch
from torch import Tensor

from usct_edge.runtime.models.mux.geometry import Geometry
from usct_edge.runtime.models.mux.manifest import MuxManifest
from usct_edge.training.mux.models.base import Network
from usct_edge.training.mux.models.deployed import DeployedMux
from usct_edge.training.mux.models.edge import EdgeMux
from usct_edge.training.mux.models.paper import PaperMux
from usct_edge.training.mux.models.tuning import UNSTATED, Tuning
from usct_edge.training.shared.checkpoint import Checkpoint

MUX_PRESETS: dict[str, Callable[[Geometry, Tuning], Network]] = {"edge": EdgeMux, "paper": PaperMux}
ADDED_IN_FORMAT_2 = "unet.detail.", "unet.shallow.", "unet.diffraction.", "unet.uncertainty.", "spread."


@dataclass
class MuxCheckpoint(Checkpoint):
    """A MUX-USCT network of either preset, stored with its geometry and tuning."""

    kind = "mux"
    format_version = 2
    network: Network

    @property
    def made_for(self) -> dict[str, Any]:
        return {"geometry": msgspec.to_builtins(self.network.geometry), "tuning": self.network.tuning._asdict()}

    @classmethod
    def untrained(cls, content: dict[str, Any]) -> "MuxCheckpoint":
        tuning = UNSTATED._replace(**content.get("tuning", {}))
        network = MUX_PRESETS[content["preset"]](msgspec.convert(content["geometry"], Geometry), tuning)
        return cls(content["preset"], network, content["provenance"])

    def migrated(self, weights: dict[str, Tensor], format_version: int) -> dict[str, Tensor]:
        if format_version > 1:
            return weights
        # The added layers do not change the map until trained. They are seeded, so that an export is reproducible.
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            fresh = MUX_PRESETS[self.preset](self.network.geometry, self.network.tuning).state_dict()
        return {name: values for name, values in fresh.items() if name.startswith(ADDED_IN_FORMAT_2)} | weights

    def deployed(self) -> tuple[DeployedMux, MuxManifest]:
        network = self.network
        manifest = MuxManifest(**self.described(), geometry=network.geometry, tuning=network.tuning._asdict())
        return DeployedMux(network), manifest
