"""The bundled models, as checkpoints and as ONNX, and simulated scans to try them on."""

from os import PathLike
from pathlib import Path

FOLDER = Path(__file__).parent
SAMPLE = FOLDER / "sample.npz"
IQ_SAMPLE = FOLDER / "iq.npz"
CHANNEL_SAMPLE = FOLDER / "channels.npz"
SCANS = {"mux": SAMPLE, "a2a": IQ_SAMPLE}
NAMES = tuple(SCANS)


def model_path(model: str | PathLike[str], suffix: str) -> Path:
    """Return the bundled file with this suffix if `model` names a bundled model, or else `model` as a path."""
    return FOLDER / f"{model}{suffix}" if model in NAMES else Path(model)
