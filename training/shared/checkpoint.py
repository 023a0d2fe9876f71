"""A checkpoint stores a preset's name, its settings, its weights and their provenance. Loading never runs code."""

import pickle
import zipfile
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import torch
from torch import nn

from usct_edge.runtime.core import manifest
from usct_edge.runtime.core.errors import UsctError, reading
from usct_edge.runtime.core.files import atomic_open

AnyCheckpoint = TypeVar("AnyCheckpoint", bound="Checkpoint")


@dataclass
class Checkpoint(ABC):
    """A network with its preset and provenance. Each kind of model has a subclass."""

    kind: ClassVar[str]
    # Weights and tuned constants are stored, but not code. A change to what a fixed stage computes needs a new format.
    format_version: ClassVar[int] = 1
    preset: str
    network: nn.Module
    provenance: dict[str, Any]

    @property
    @abstractmethod
    def made_for(self) -> dict[str, Any]:
        """The model's own settings, such as its geometry or probe, as plain data to store beside the weights."""

    @classmethod
    @abstractmethod
    def untrained(cls: type[AnyCheckpoint], content: dict[str, Any]) -> AnyCheckpoint:
        """Build a checkpoint from a file's `content`, with a network whose weights are not yet loaded."""

    @abstractmethod
    def deployed(self) -> tuple[nn.Module, manifest.Manifest]:
        """Return the module that maps one raw frame to named outputs, and its manifest, built on `described`."""

    def migrated(self, weights: dict[str, torch.Tensor], format_version: int) -> dict[str, torch.Tensor]:
        """Convert weights stored in `format_version` to the current format, so that they give the same results."""
        return weights

    def described(self) -> dict[str, Any]:
        """Return the manifest fields that all models share, for FP32 and with an empty self-test."""
        own = {"preset": self.preset, "provenance": self.provenance}
        return {"format_version": manifest.FORMAT_VERSION, "precision": "fp32", "self_test": {}, **own}

    @classmethod
    def load(cls: type[AnyCheckpoint], path: Path, **changes: Any) -> AnyCheckpoint:
        """Read a checkpoint of this kind. `changes` override its stored settings, such as its geometry."""
        with reading_checkpoint(path):
            content = load_data(path)
            if content["kind"] != cls.kind:
                raise UsctError(
                    f"{path} is a checkpoint of {content['kind']}, and one of {cls.kind} is needed here. "
                    f"Pass a file that `usct-edge train {cls.kind}` wrote."
                )
            return cls.restored(content | changes, path)

    @classmethod
    def restored(cls: type[AnyCheckpoint], content: dict[str, Any], path: Path) -> AnyCheckpoint:
        """Return the checkpoint whose stored `content` was read from `path`, with its network in eval mode."""
        if content["format_version"] > cls.format_version:
            raise UsctError(f"{path} was written by a later release (format {content['format_version']}). Upgrade.")
        checkpoint = cls.untrained(content)
        checkpoint.network.eval().load_state_dict(checkpoint.migrated(content["weights"], content["format_version"]))
        return checkpoint

    def save(self, path: Path) -> None:
        """Write the checkpoint to `path` atomically, with its weights on the CPU."""
        weights = {name: value.cpu().contiguous() for name, value in self.network.state_dict().items()}
        content = {"format_version": self.format_version, "kind": self.kind, "preset": self.preset, **self.made_for}
        save_data(content | {"provenance": self.provenance, "weights": weights}, path)


def save_data(content: dict[str, Any], path: Path) -> None:
    """Write tensors and plain data to `path` atomically."""
    # torch.save is given a stream, because it would record the temporary file's name if it were given a path.
    with atomic_open(path) as stream:
        torch.save(content, stream)


def load_data(path: Path) -> dict[str, Any]:
    """Read tensors and plain data onto the CPU. Raise ValueError if a checksum fails or the file holds objects."""
    with zipfile.ZipFile(path) as archive:
        if archive.testzip() is not None:  # PyTorch writes checksums, but never checks them.
            raise ValueError("it is damaged")
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise ValueError("it holds more than tensors and plain data") from error


def reading_checkpoint(path: Path) -> AbstractContextManager[None]:
    """Return a context manager that reports any error inside it as a problem with this checkpoint file."""
    return reading(path, "a usct-edge checkpoint", "Use the file that `usct-edge train` wrote.")
