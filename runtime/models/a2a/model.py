"""The `Model` interface for A2A."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, ClassVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.channels.beamforming import Channels
from usct_edge.runtime.core.errors import FrameError
from usct_edge.runtime.engines.outcome import Served
from usct_edge.runtime.models.a2a import formats
from usct_edge.runtime.models.a2a.checks import Health, as_pairs
from usct_edge.runtime.models.a2a.engine import A2AEngine
from usct_edge.runtime.models.a2a.frames import Scan, open_scan
from usct_edge.runtime.models.a2a.manifest import A2AManifest
from usct_edge.runtime.models.a2a.result import Result, SteadyBrightness
from usct_edge.runtime.models.base import Cine, ElementRow, Model
from usct_edge.runtime.writers.clip import Clip
from usct_edge.runtime.writers.formats import ClipFormat, FileFormat

PATCH = 64  # the side in pixels. On a smaller patch, the network hides much of a bad filter's effect on a whole frame.
LEVEL_DB = -10.0, 6.0  # how far an update may change the level of a live frame's brightest patch


def _comparison() -> type[Clip]:
    from usct_edge.runtime.writers.movie import Comparison

    return Comparison


def _dicom_cine() -> type[Clip]:
    from usct_edge.runtime.writers.dicom import Cine

    return Cine


class A2AModel(Model[A2AEngine]):
    """A2A's reader, result formats, cine brightness and update check."""

    manifest_type: ClassVar[type[A2AManifest]] = A2AManifest
    engine_type = A2AEngine
    frames_are_images = True
    takes_channels = True
    own_formats: ClassVar = {
        "npz": FileFormat(ending=".npz", load=lambda: formats.write_npz),
        "mat": FileFormat(ending=".mat", load=lambda: formats.write_mat),
        "mat-cine": ClipFormat(ending=".cine.mat", load=lambda: formats.MatCine),
        "comparison": ClipFormat(ending=".comparison.mp4", load=_comparison),
        "dicom-cine": ClipFormat(ending=".cine.dcm", load=_dicom_cine, needs_times=True),
    }

    def open_frames(self, path: Path, key: str | None = None, axes: str | None = None) -> AbstractContextManager[Scan]:
        return open_scan(path, key, axes, self.channel_options)

    def is_stack(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> bool:
        if like := self.channel_options.like:
            return len(shape) == (5 if like.sequence.is_iq and dtype.kind != "c" else 4) and shape[-1] > 1
        return len(shape) == (4 if dtype.kind == "c" else 5)

    def typical_frame(self) -> NDArray[Any]:
        manifest = self.engine.manifest
        frame = self.engine.test_frame(msgspec.structs.replace(manifest, apertures=manifest.shape[0]))
        rows, columns = (np.arange(size) for size in manifest.shape[1:])
        return frame.view(np.complex64)[..., 0].take(rows, 1, mode="wrap").take(columns, 2, mode="wrap")

    @property
    def run_settings(self) -> dict[str, Any]:
        return {"fitted_for": self.fitted_for} | self.engine.settings

    def element_rows(self, health: Health) -> list[ElementRow]:
        states = ["dead" if number in health.dead_apertures else "ok" for number in range(health.apertures)]
        rows = [ElementRow("sub-apertures", 0, states)]
        if channels := health.channels:
            failed = dict.fromkeys(channels.dead_channels, "dead") | dict.fromkeys(channels.noisy_channels, "noisy")
            rows.append(ElementRow("channels", 0, [failed.get(number, "ok") for number in range(channels.elements)]))
        return rows

    def new_cine(self) -> Cine:
        return SteadyBrightness() if self.engine.reference == "steady" else super().new_cine()

    @property
    def fitted_for(self) -> str | None:
        return self.engine.manifest.probe

    @property
    def is_fitted(self) -> bool:
        return "held_out_gain_db" in self.engine.manifest.provenance

    @property
    def why_no_updates(self) -> str | None:
        if self.engine.manifest.preset != "edge":
            return "Only the edge denoiser takes updates."
        if not self.engine.manifest.adaptable:
            return "This engine takes no updates. Export it with release 0.3 or later, and with no --fixed-weights."
        return None

    def trainer_frame(self, served: Served) -> NDArray[Any]:
        assert isinstance(served.result, Result)
        return served.frame.samples if served.result.beamformed is None else served.result.beamformed

    def harm_of_update(self, updated: A2AEngine, recent: Served) -> str | None:
        """Return why the update must not serve, if it fails on a recent frame's brightest patch or changes its level.

        The change must be within `LEVEL_DB`. Weights can arrive intact and still make the image black or saturated.
        """
        active_iq = recent.result.array
        # Every eighth pixel is enough to find a bright part, at little cost to the frames being served meanwhile.
        envelope = abs(active_iq[:, ::8, ::8].sum(0))
        centre = 8 * np.array(np.unravel_index(envelope.argmax(), envelope.shape))
        starts = np.minimum(centre - PATCH // 2, np.array(active_iq.shape[1:]) - PATCH).clip(0)
        patch = (slice(None), *(slice(start, start + PATCH) for start in starts))
        try:
            samples = recent.frame.samples
            is_channels = isinstance(samples, Channels)
            updated_iq = updated(samples).iq[patch] if is_channels else updated(as_pairs(samples)[patch]).iq
        except FrameError as error:
            return f"The update fails on a recent frame. {error}"
        with np.errstate(divide="ignore"):
            moved_db = 20 * np.log10(
                np.linalg.norm(updated_iq.astype(complex)) / np.linalg.norm(active_iq[patch].astype(complex))
            )
        if LEVEL_DB[0] <= moved_db <= LEVEL_DB[1]:
            return None
        return f"The update would move the brightest part of a recent frame by {moved_db:+.0f} dB."
