"""The checkpoint of an A2A denoiser, and the bundled starting weights."""

from dataclasses import dataclass
from typing import Any

from usct_edge.runtime.bundled import model_path
from usct_edge.runtime.models.a2a.manifest import A2AManifest
from usct_edge.training.a2a.models.deployed import Denoiser, DeployedA2A
from usct_edge.training.a2a.models.edge import EdgeA2A, Tuning
from usct_edge.training.a2a.models.paper import PaperA2A
from usct_edge.training.shared.checkpoint import Checkpoint

# A checkpoint that stores no `tuning` or no `tie` was fitted with these values, so they must never change.
UNSTATED_TUNING = Tuning(least_gain=0.1, sharpness=1.25, clutter_slack=1.1)
UNSTATED_TIE = 0.004


@dataclass
class A2ACheckpoint(Checkpoint):
    """A denoiser of either preset, with the probe and the size of frame that it was fitted to."""

    kind = "a2a"
    network: Denoiser
    probe: str | None
    shape: tuple[int, int, int]  # (N, H, W) of the frames that it was fitted to

    @property
    def made_for(self) -> dict[str, Any]:
        fitted_to = {"probe": self.probe, "shape": self.shape}
        if isinstance(self.network, PaperA2A):
            return fitted_to | {"tie": self.network.anatomy.tie}
        return fitted_to | {"tuning": self.network.tuning._asdict()}

    @classmethod
    def untrained(cls, content: dict[str, Any]) -> "A2ACheckpoint":
        network: Denoiser
        if content["preset"] == "edge":
            network = EdgeA2A(tuning=UNSTATED_TUNING._replace(**content.get("tuning", {})))
        else:
            network = PaperA2A(content["shape"][0], tie=content.get("tie", UNSTATED_TIE))
        return cls(content["preset"], network, content["provenance"], content["probe"], content["shape"])

    def deployed(self) -> tuple[DeployedA2A, A2AManifest]:
        module = DeployedA2A(self.network)
        own: dict[str, Any] = {"probe": self.probe, "shape": self.shape, "apertures": self.network.apertures}
        own["tuning"] = self.made_for.get("tuning", {})
        return module, A2AManifest(**self.described(), **own, **module.for_updates())


def starting_weights() -> EdgeA2A:
    """Return the bundled `edge` denoiser, from which every fit to a probe starts."""
    network = A2ACheckpoint.load(model_path("a2a", ".pt")).network
    assert isinstance(network, EdgeA2A)
    return network
