"""A back end for .pt checkpoints that imports PyTorch only when a checkpoint is opened."""

from pathlib import Path

from usct_edge.runtime.backends.base import Backend, BackendOptions, Opener


def _open_checkpoint(path: Path, options: BackendOptions) -> Backend:
    from usct_edge.training.registry import open_checkpoint

    return open_checkpoint(path, options)


OR_CHECKPOINT: dict[str, Opener] = {".pt": _open_checkpoint}  # Pass this to `open_backend` as `others`.
