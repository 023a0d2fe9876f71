"""Checkpoints as back ends, for the commands that otherwise need no PyTorch."""

from pathlib import Path

from usct_edge.runtime.backends.base import Backend, BackendOptions, Opener


def _checkpoint(path: Path, options: BackendOptions) -> Backend:
    from usct_edge.training.registry import open_checkpoint

    return open_checkpoint(path, options)


OR_CHECKPOINT: dict[str, Opener] = {".pt": _checkpoint}  # for `open_backend`
