"""The initial weights of a training run: new ones, or those of an earlier checkpoint."""

from dataclasses import dataclass
from typing import Any

import torch

from usct_edge.runtime.bundled import model_path
from usct_edge.runtime.core.errors import UsctError
from usct_edge.runtime.core.manifest import sha256
from usct_edge.runtime.models.mux.geometry import Geometry
from usct_edge.training.mux.models.base import Network
from usct_edge.training.mux.models.checkpoint import MUX_PRESETS, MuxCheckpoint
from usct_edge.training.mux.models.edge import EdgeMux
from usct_edge.training.mux.models.tuning import Tuning
from usct_edge.training.shared.checkpoint import load_data

FINE_TUNING_SHARE = 0.1  # of the preset's learning rate, so that a short run keeps what the checkpoint knows


@dataclass(frozen=True)
class Start:
    """The preset that a run trains, and the checkpoint that it continues from, if any."""

    preset: str
    checkpoint: MuxCheckpoint | None = None
    sha256: str | None = None

    @classmethod
    def of(cls, preset: str | None, continue_from: str | None) -> "Start":
        """Build the starting point from `--preset` and `--continue-from`. The default preset is `edge`."""
        if continue_from is None:
            return cls(preset or "edge")
        path = model_path(continue_from, ".pt")
        checkpoint = MuxCheckpoint.load(path)
        if preset not in (None, checkpoint.preset):
            raise UsctError(f"{continue_from} is of the {checkpoint.preset} preset. Leave out --preset.")
        return cls(checkpoint.preset, checkpoint, sha256(path.read_bytes()))

    @property
    def geometry(self) -> Geometry | None:
        """The checkpoint's geometry, or None if there is no checkpoint."""
        return None if self.checkpoint is None else self.checkpoint.network.geometry

    @property
    def provenance(self) -> dict[str, Any] | None:
        """The checkpoint's SHA-256 and provenance, or None if there is no checkpoint."""
        return None if self.checkpoint is None else {"sha256": self.sha256, **self.checkpoint.provenance}

    def learning_rate(self, network: Network) -> float:
        """Return the preset's learning rate, reduced if the run fine-tunes a checkpoint."""
        return network.learning_rate * (1 if self.checkpoint is None else FINE_TUNING_SHARE)

    def network(self, geometry: Geometry) -> Network:
        """Build the network for this geometry, with its initial weights. The weights of `edge` fit any geometry."""
        tuning = Tuning() if self.checkpoint is None else self.checkpoint.network.tuning
        network = MUX_PRESETS[self.preset](geometry, tuning)
        if self.checkpoint is not None:
            try:
                network.load_state_dict(self.checkpoint.network.state_dict())
            except RuntimeError as error:
                raise UsctError(
                    f"The {self.preset} preset's weights fit only frames and maps of the size that they were trained "
                    "on. Leave out --continue-from."
                ) from error
        elif isinstance(network, EdgeMux):
            # The attention reads only the shots' SNR, so its bundled weights are valid for any scanner.
            bundled: dict[str, torch.Tensor] = load_data(model_path("mux", ".pt"))["weights"]
            network.load_state_dict({k: v for k, v in bundled.items() if k.startswith("attention.")}, strict=False)
        return network
