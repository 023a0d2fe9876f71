"""Checkpoints: a preset's name, what it was made for, its weights and their history. Loading one never runs code."""

import pickle
import zipfile
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import nn

from usct_edge.runtime import manifest
from usct_edge.runtime.errors import UsctError, reading
from usct_edge.runtime.files import written
from usct_edge.runtime.models import MODELS, part


@dataclass
class Checkpoint(ABC):
    kind: ClassVar[str]
    # Only learned weights are stored, so a change to what a preset's fixed stages feed them is a change of format.
    format_version: ClassVar[int] = 1
    preset: str
    network: nn.Module
    provenance: dict[str, Any]

    @property
    @abstractmethod
    def made_for(self) -> dict[str, Any]:
        """Plain data to store beside the weights."""

    @classmethod
    @abstractmethod
    def untrained(cls, content: dict[str, Any]) -> "Checkpoint":
        """From what was stored, with a network that is ready for its weights."""

    @abstractmethod
    def deployed(self) -> tuple[nn.Module, manifest.Manifest]:
        """A module from one raw frame to outputs by name, and its manifest, which starts from `described`."""

    def migrated(self, weights: dict[str, torch.Tensor], format_version: int) -> dict[str, torch.Tensor]:
        """Return weights of any format as today's network needs them to give the same results."""
        return weights

    def described(self) -> dict[str, Any]:
        own = {"preset": self.preset, "provenance": self.provenance}
        return {"format_version": manifest.FORMAT_VERSION, "precision": "fp32", "self_test": {}, **own}

    def save(self, path: Path) -> None:
        weights = {name: value.cpu().contiguous() for name, value in self.network.state_dict().items()}
        content = {"format_version": self.format_version, "kind": self.kind, "preset": self.preset, **self.made_for}
        save_data(content | {"provenance": self.provenance, "weights": weights}, path)


def save_data(content: dict[str, Any], path: Path) -> None:
    # Through a stream, as torch.save would otherwise record the temporary file's name.
    with written(path) as stream:
        torch.save(content, stream)


def load_data(path: Path) -> dict[str, Any]:
    with zipfile.ZipFile(path) as archive:
        if archive.testzip() is not None:  # PyTorch writes checksums, and never reads them.
            raise ValueError("it is damaged")
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise ValueError("it holds more than tensors and plain data") from error


def load_checkpoint(path: Path, **changes: Any) -> Checkpoint:
    """`changes` replace what it was made for, such as a geometry whose elements have been measured since."""
    with reading(path, "a usct-edge checkpoint", "Use the file that `usct-edge train` wrote."):
        content = load_data(path)
        kind = part(content["kind"], "checkpoint") if content.get("kind") in MODELS else Checkpoint
        if content["format_version"] > kind.format_version:
            raise UsctError(f"{path} was written by a later release (format {content['format_version']}). Upgrade.")
        checkpoint = part(content["kind"], "checkpoint").untrained(content | changes)
        checkpoint.network.eval().load_state_dict(checkpoint.migrated(content["weights"], content["format_version"]))
        return checkpoint
