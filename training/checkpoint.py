"""Checkpoints: a preset's name, what it was made for, its weights and their history. Loading one never runs code."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import nn

from usct_edge.runtime import manifest
from usct_edge.runtime.errors import UsctError, reading
from usct_edge.runtime.files import written
from usct_edge.runtime.geometry import Geometry
from usct_edge.training.a2a.deployed import Denoiser, DeployedA2A
from usct_edge.training.a2a.edge import EdgeA2A
from usct_edge.training.a2a.paper import PaperA2A
from usct_edge.training.mux.deployed import DeployedMux
from usct_edge.training.mux.models.base import Network
from usct_edge.training.mux.models.edge import EdgeMux
from usct_edge.training.mux.models.paper import PaperMux

# Only learned weights are stored, so a change to what a preset's fixed stages feed them is a change of format.
FORMAT_VERSION = 1
MUX_PRESETS: dict[str, Callable[[Geometry], Network]] = {"edge": EdgeMux, "paper": PaperMux}
A2A_PRESETS: dict[str, Callable[[int], Denoiser]] = {"edge": lambda apertures: EdgeA2A(), "paper": PaperA2A}


@dataclass
class MuxCheckpoint:
    preset: str
    network: Network
    provenance: dict[str, Any]

    def save(self, path: Path) -> None:
        _save(self, path, "mux", geometry=msgspec.to_builtins(self.network.geometry))

    def deployed(self) -> tuple[nn.Module, manifest.Manifest]:
        return DeployedMux(self.network), manifest.MuxManifest(**_described(self), geometry=self.network.geometry)


@dataclass
class A2ACheckpoint:
    preset: str
    network: Denoiser
    provenance: dict[str, Any]
    probe: str | None
    shape: tuple[int, int, int]  # (N, H, W) of the frames that it was fitted to

    def save(self, path: Path) -> None:
        _save(self, path, "a2a", probe=self.probe, shape=self.shape)

    def deployed(self) -> tuple[nn.Module, manifest.Manifest]:
        made_for: dict[str, Any] = {"probe": self.probe, "shape": self.shape, "apertures": self.network.apertures}
        module = DeployedA2A(self.network)
        return module, manifest.A2AManifest(**_described(self), **made_for, **module.for_updates())


Checkpoint = MuxCheckpoint | A2ACheckpoint


def _described(checkpoint: Checkpoint) -> dict[str, Any]:
    own = {"preset": checkpoint.preset, "provenance": checkpoint.provenance}
    return {"format_version": manifest.FORMAT_VERSION, "precision": "fp32", "self_test": {}, **own}


def _save(checkpoint: Checkpoint, path: Path, kind: str, **made_for: Any) -> None:
    weights = {name: value.cpu().contiguous() for name, value in checkpoint.network.state_dict().items()}
    content = {"format_version": FORMAT_VERSION, "kind": kind, "preset": checkpoint.preset, **made_for}
    save_data(content | {"provenance": checkpoint.provenance, "weights": weights}, path)


def save_data(content: dict[str, Any], path: Path) -> None:
    # Through a stream, as torch.save would otherwise record the temporary file's name.
    with written(path) as stream:
        torch.save(content, stream)


def load_data(path: Path) -> dict[str, Any]:
    return torch.load(path, map_location="cpu", weights_only=True)


def load_checkpoint(path: Path, geometry: Geometry | None = None) -> Checkpoint:
    """`geometry` replaces the stored one, for the same elements in positions that were measured since."""
    with reading(path, "a usct-edge checkpoint", "Use the file that `usct-edge train` wrote."):
        content = load_data(path)
        if content["format_version"] > FORMAT_VERSION:
            raise UsctError(f"{path} was written by a later release (format {content['format_version']}). Upgrade.")
        preset, provenance = content["preset"], content["provenance"]
        checkpoint: Checkpoint
        if content["kind"] == "a2a":
            denoiser = A2A_PRESETS[preset](content["shape"][0])
            checkpoint = A2ACheckpoint(preset, denoiser, provenance, content["probe"], content["shape"])
        else:
            network = MUX_PRESETS[preset](geometry or msgspec.convert(content["geometry"], Geometry))
            checkpoint = MuxCheckpoint(preset, network, provenance)
        checkpoint.network.eval().load_state_dict(content["weights"])
        return checkpoint
