"""The registry of each model's checkpoint class and scorer. Each is imported only when it is needed."""

from collections.abc import Callable
from pathlib import Path

from usct_edge.runtime.backends.base import BackendOptions
from usct_edge.training.shared.checkpoint import Checkpoint, load_data, reading_checkpoint
from usct_edge.training.shared.scorer import Scorer
from usct_edge.training.shared.torch_backend import TorchBackend


def _mux_checkpoint() -> type[Checkpoint]:
    from usct_edge.training.mux.models.checkpoint import MuxCheckpoint

    return MuxCheckpoint


def _a2a_checkpoint() -> type[Checkpoint]:
    from usct_edge.training.a2a.models.checkpoint import A2ACheckpoint

    return A2ACheckpoint


def _mux_scorer() -> Scorer:
    from usct_edge.training.mux.scoring.scorer import SCORER

    return SCORER


def _a2a_scorer() -> Scorer:
    from usct_edge.training.a2a.scoring.scorer import SCORER

    return SCORER


# Both are keyed by a model's `kind`.
CHECKPOINTS: dict[str, Callable[[], type[Checkpoint]]] = {"mux": _mux_checkpoint, "a2a": _a2a_checkpoint}
SCORERS: dict[str, Callable[[], Scorer]] = {"mux": _mux_scorer, "a2a": _a2a_scorer}


def load_checkpoint(path: Path) -> Checkpoint:
    """Read a checkpoint of any kind."""
    with reading_checkpoint(path):
        content = load_data(path)
        if content["kind"] not in CHECKPOINTS:
            raise ValueError(f"this release knows no model of the kind {content['kind']!r}")
        return CHECKPOINTS[content["kind"]]().restored(content, path)


def open_checkpoint(path: Path, options: BackendOptions | None = None) -> TorchBackend:
    """Open a checkpoint of any kind as a back end. With no `options`, it runs on the CPU."""
    return TorchBackend(load_checkpoint(path), path, options.device if options else "cpu")
