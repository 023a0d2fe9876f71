"""What a denoiser's file says of itself, beyond what every model's does."""

from usct_edge.runtime.manifest import Manifest


class A2AManifest(Manifest, tag="a2a", kw_only=True):
    input_name = "iq"
    probe: str | None
    shape: tuple[int, int, int]  # (N, H, W) of the frames that it was fitted to
    apertures: int | None  # the only N that it takes, if there is one
