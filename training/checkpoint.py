"""Checkpoints: a preset's name, its geometry, its weights and how they were made. Loading one never runs code."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import torch

from usct_edge.runtime.errors import UsctError, reading
from usct_edge.runtime.files import whole
from usct_edge.runtime.geometry import Geometry
from usct_edge.training.models.base import Network
from usct_edge.training.models.edge import EdgeMux
from usct_edge.training.models.paper import PaperMux

# Only learned weights are stored, so a change to what a preset's fixed stages feed them is a change of format.
FORMAT_VERSION = 1
PRESETS: dict[str, Callable[[Geometry], Network]] = {"edge": EdgeMux, "paper": PaperMux}


@dataclass
class Checkpoint:
    preset: str
    network: Network
    provenance: dict[str, Any]

    def save(self, path: Path) -> None:
        content = {
            "format_version": FORMAT_VERSION,
            "kind": "mux",
            "preset": self.preset,
            "geometry": msgspec.to_builtins(self.network.geometry),
            "provenance": self.provenance,
            "weights": {name: value.cpu().contiguous() for name, value in self.network.state_dict().items()},
        }
        save_data(content, path)


def save_data(content: dict[str, Any], path: Path) -> None:
    # Through a stream, as torch.save would otherwise record the temporary file's name.
    with whole(path) as partial, partial.open("wb") as stream:
        torch.save(content, stream)


def load_data(path: Path) -> dict[str, Any]:
    return torch.load(path, map_location="cpu", weights_only=True)


def load_checkpoint(path: Path, geometry: Geometry | None = None) -> Checkpoint:
    """`geometry` replaces the stored one, for the same elements in positions that were measured since."""
    with reading(path, "a usct-edge checkpoint", "Use the file that `usct-edge train mux` wrote."):
        content = load_data(path)
        if content["format_version"] > FORMAT_VERSION:
            raise UsctError(f"{path} was written by a later release (format {content['format_version']}). Upgrade.")
        network = PRESETS[content["preset"]](geometry or msgspec.convert(content["geometry"], Geometry))
        network.load_state_dict(content["weights"])
        return Checkpoint(content["preset"], network.eval(), content["provenance"])
