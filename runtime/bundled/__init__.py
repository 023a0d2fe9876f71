"""The bundled model, as a checkpoint and as ONNX, and a simulated scan to try it on."""

from os import PathLike
from pathlib import Path

FOLDER = Path(__file__).parent
SAMPLE = FOLDER / "sample.npz"
NAMES = ("mux",)


def model_path(model: str | PathLike[str], suffix: str) -> Path:
    """A path as given, or the file with this suffix of the bundled model of that name."""
    return FOLDER / f"{model}{suffix}" if model in NAMES else Path(model)
