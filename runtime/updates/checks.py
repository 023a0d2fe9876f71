"""What an update must pass. It is tried on an engine of its own, which is the one that will then serve."""

from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.a2a.engine import A2AEngine
from usct_edge.runtime.errors import FrameError, SelfTestError, UsctError
from usct_edge.runtime.updates.update import Update, UpdateError

PATCH = 64  # pixels. On fewer, the network hides much of what a bad filter does to a whole frame.
LEVEL_DB = -10.0, 6.0  # how far an update may move the brightest patch of a live frame


def engine_with(update: Update, engine: A2AEngine) -> A2AEngine:
    ours = engine.manifest
    layouts = [{name: (t.shape, len(t.data)) for name, t in each.adaptable.items()} for each in (update, ours)]
    if update.base_sha256 != ours.base_sha256 or layouts[0] != layouts[1]:
        raise UpdateError(
            "The update was fitted with another network than this engine's. Give adapt the --checkpoint that the "
            "engine was exported from."
        )
    if not all(np.isfinite(tensor.values).all() for tensor in update.adaptable.values()):
        raise UpdateError("The update holds NaN or infinite weights. Fit it again.")
    sizes = [{name: len(values) for name, values in answer.items()} for answer in (update.answer, ours.self_test)]
    if sizes[0] != sizes[1]:
        raise UpdateError(
            "The update lacks the trainer's whole answer to the test frame. Make it with usct-edge adapt."
        )
    manifest = msgspec.structs.replace(ours, adaptable=update.adaptable, self_test=update.answer)
    try:
        return A2AEngine(engine.backend.updated(manifest), engine.dynamic_range_db, engine.reference)
    except SelfTestError as error:
        raise UpdateError(f"This engine does not reproduce the trainer's test answer: {error.finding}.") from error
    except UsctError as error:  # such as a GPU with no room for it
        raise UpdateError(f"The update could not be loaded. {error}") from error


def require_like_picture(new: A2AEngine, frame: NDArray[Any], active_iq: NDArray[np.complex64]) -> None:
    """Weights can be just what a trainer meant, and still black the picture out or blow it up."""
    # A sparse look finds a bright part, at little cost to the frames that are being served meanwhile.
    envelope = abs(active_iq[:, ::8, ::8].sum(0))
    centre = 8 * np.array(np.unravel_index(envelope.argmax(), envelope.shape))
    starts = np.minimum(centre - PATCH // 2, np.array(active_iq.shape[1:]) - PATCH).clip(0)
    patch = (slice(None), *(slice(start, start + PATCH) for start in starts))
    try:
        got = new(frame[patch]).iq
    except FrameError as error:
        raise UpdateError(f"The update fails on a recent frame. {error}") from error
    with np.errstate(divide="ignore"):
        moved_db = 20 * np.log10(np.linalg.norm(got.astype(complex)) / np.linalg.norm(active_iq[patch].astype(complex)))
    if not LEVEL_DB[0] <= moved_db <= LEVEL_DB[1]:
        raise UpdateError(f"The update would move the brightest part of a recent frame by {moved_db:+.0f} dB.")
