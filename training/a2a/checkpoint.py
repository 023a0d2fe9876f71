"""A denoiser's checkpoint."""

from dataclasses import dataclass
from typing import Any

from usct_edge.runtime.a2a.manifest import A2AManifest
from usct_edge.training.a2a.deployed import Denoiser, DeployedA2A
from usct_edge.training.a2a.edge import EdgeA2A
from usct_edge.training.a2a.paper import PaperA2A
from usct_edge.training.checkpoint import Checkpoint

UNSTATED_TIE = 0.004  # with which a `paper` checkpoint that names none was fitted


@dataclass
class A2ACheckpoint(Checkpoint):
    kind = "a2a"
    network: Denoiser
    probe: str | None
    shape: tuple[int, int, int]  # (N, H, W) of the frames that it was fitted to

    @property
    def made_for(self) -> dict[str, Any]:
        pooling = {"tie": self.network.anatomy.tie} if isinstance(self.network, PaperA2A) else {}
        return {"probe": self.probe, "shape": self.shape, **pooling}

    @classmethod
    def untrained(cls, content: dict[str, Any]) -> "A2ACheckpoint":
        network = (
            EdgeA2A()
            if content["preset"] == "edge"
            else PaperA2A(content["shape"][0], tie=content.get("tie", UNSTATED_TIE))
        )
        return cls(content["preset"], network, content["provenance"], content["probe"], content["shape"])

    def deployed(self) -> tuple[DeployedA2A, A2AManifest]:
        module = DeployedA2A(self.network)
        own: dict[str, Any] = {"probe": self.probe, "shape": self.shape, "apertures": self.network.apertures}
        return module, A2AManifest(**self.described(), **own, **module.for_updates())
