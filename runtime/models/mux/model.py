"""The `Model` interface for MUX-USCT."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from usct_edge.runtime.core.errors import UsctError
from usct_edge.runtime.core.grid import Grid
from usct_edge.runtime.models.base import ElementRow, Model
from usct_edge.runtime.models.mux import formats
from usct_edge.runtime.models.mux.engine import MuxEngine
from usct_edge.runtime.models.mux.frames import Stack, frame_shapes, open_frames
from usct_edge.runtime.models.mux.health import STATES, Health
from usct_edge.runtime.models.mux.image import map_grid
from usct_edge.runtime.models.mux.manifest import MuxManifest
from usct_edge.runtime.writers.formats import SHARED, FileFormat, Write


def _attention() -> Write:
    from usct_edge.runtime.models.mux.figures import write_attention

    return write_attention


class MuxModel(Model[MuxEngine]):
    """MUX-USCT's waveform reader, result formats, map grid and element display."""

    manifest_type = MuxManifest
    engine_type = MuxEngine
    own_formats: ClassVar = {
        "npz": FileFormat(ending=".npz", load=lambda: formats.write_npz),
        "mat": FileFormat(ending=".mat", load=lambda: formats.write_mat),
        "attention": FileFormat(ending=".attention.png", load=_attention),
        **{f"{name}-uncertainty": kind.for_uncertainty() for name, kind in SHARED.items()},
    }

    def open_frames(self, path: Path, key: str | None = None, axes: str | None = None) -> AbstractContextManager[Stack]:
        if axes is not None:
            raise UsctError("--axes is for IQ. Waveforms are recognised by their shape, so leave it out.")
        return open_frames(path, self.engine.geometry, key)

    def is_stack(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> bool:
        shapes = frame_shapes(self.engine.geometry)
        return shape[1:] in shapes and shape not in shapes

    @property
    def run_settings(self) -> dict[str, Any]:
        return self.engine.settings | {"geometry": self.engine.geometry}

    @property
    def result_grid(self) -> Grid:
        return map_grid(self.engine.geometry)

    def element_rows(self, health: Health) -> list[ElementRow]:
        return [
            ElementRow(f"{probe} {kind}", number * elements.state.shape[1], [STATES[n] for n in elements.state[number]])
            for number, probe in enumerate(self.engine.geometry.probes)
            for kind, elements in (("transmitters", health.transmitters), ("receivers", health.receivers))
        ]

    def summarise_log(self, lines: Iterable[dict[str, Any]], earlier: Any) -> Any:
        from usct_edge.runtime.models.mux.history import summarised

        return summarised(lines, earlier, self.engine.geometry)
