"""The manifest of a denoiser's file: what it was fitted to, and what each of its outputs is."""

from typing import ClassVar

from usct_edge.runtime.core.manifest import Manifest
from usct_edge.runtime.core.outputs import POWER, Output, Role, in_decibels


class A2AManifest(Manifest, tag="a2a", kw_only=True):
    """The manifest of an A2A model. Its graph takes (N, H, W, 2) IQ, and returns it denoised with an (H, W) B-mode."""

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
