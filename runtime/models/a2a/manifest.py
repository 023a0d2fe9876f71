"""The manifest of a denoiser's file: what it was fitted to, and what each of its outputs is."""

from typing import ClassVar

from usct_edge.runtime.core.manifest import Manifest
from usct_edge.runtime.core.outputs import POWER, Output, Role, in_decibels


class A2AManifest(Manifest, tag="a2a", kw_only=True):
    """The graph takes IQ as (N, H, W, 2), and gives the same denoised, with its (H, W) B-mode."""

    input_name = "iq"
    outputs: ClassVar = {
        "denoised": Output(Role.SAMPLES, ""),
        "bmode_db": in_decibels(Role.IMAGE),
        POWER: Output(Role.READING, ""),
    }
    probe: str | None
    shape: tuple[int, int, int]  # (N, H, W) of the frames that it was fitted to
    apertures: int | None  # the only N that it takes, if there is one

    @property
    def frame_spec(self) -> object:
        return self.input_name, self.apertures
