"""The denoiser whose graph starts with a beamformer, so that channel data goes in and the image comes out."""

from dataclasses import replace
from typing import Any, ClassVar

import msgspec
import numpy as np
from numpy.typing import ArrayLike, NDArray

from usct_edge.runtime.backends.base import Backend
from usct_edge.runtime.channels.beamforming import Beamforming, Channels
from usct_edge.runtime.channels.options import NO_OPTIONS, ChannelOptions
from usct_edge.runtime.channels.screening import SAMPLE_AXES, ChannelHealth, screened
from usct_edge.runtime.core.errors import FrameError, UsctError
from usct_edge.runtime.core.faults import Code
from usct_edge.runtime.core.outputs import Output, Role, Tolerance
from usct_edge.runtime.engines.engine import as_array
from usct_edge.runtime.models.a2a.engine import BEAMFORMED, A2AEngine
from usct_edge.runtime.models.a2a.manifest import A2AManifest
from usct_edge.runtime.models.a2a.model import A2AModel


class ChannelsManifest(A2AManifest, tag="a2a-channels", kw_only=True):
    """The manifest of a beamformer and a denoiser. Its graph takes (transmit, sample, element, RF or I and Q)."""

    input_name = "channels"
    # Two beamformers round differently, which moves a speckle's null by decibels. The IQ is held to the usual limits.
    outputs: ClassVar = A2AManifest.outputs | {
        "bmode_db": A2AManifest.outputs["bmode_db"]._replace(single_precision=Tolerance(0.02, 40)),
        BEAMFORMED: Output(Role.INPUT, ""),
    }
    beamforming: Beamforming

    @classmethod
    def of(cls, denoiser: A2AManifest, beamforming: Beamforming) -> "ChannelsManifest":
        """Return the manifest of this denoiser behind a beamformer, with no self-test yet."""
        if denoiser.apertures not in (None, beamforming.apertures):
            raise UsctError(
                f"This model was fitted to {denoiser.apertures} sub-apertures. Pass that as --sub-apertures."
            )
        untested = msgspec.structs.replace(denoiser, self_test={}, stage_cut=None)
        return cls(**msgspec.structs.asdict(untested), beamforming=beamforming)

    @property
    def frame_spec(self) -> object:
        return self.input_name, self.beamforming


class ChannelsEngine(A2AEngine):
    """An engine that turns one frame of channel data, (transmit, sample, element), into a denoised `Result`."""

    manifest: ChannelsManifest
    sample_axes = SAMPLE_AXES

    @staticmethod
    def test_frame(manifest: A2AManifest) -> NDArray[np.float32]:
        """Return noise of which a part, stronger in the middle depths, is common to transmits and to neighbours."""
        assert isinstance(manifest, ChannelsManifest)
        sequence = manifest.beamforming.sequence
        transmits, samples, elements = sequence.shape
        random = np.random.RandomState(0)  # NumPy promises that this generator's numbers never change.
        white = random.standard_normal((2, samples + transmits, elements + 3, 1 + sequence.is_iq)).astype(np.float32)
        echoes = sum(white[0, :samples, n : n + elements] for n in range(4))
        echoes *= np.sin(np.linspace(0.2, np.pi, samples, dtype=np.float32))[:, None, None] ** 2
        return np.stack([echoes + 0.5 * white[1, n : n + samples, :elements] for n in range(transmits)])

    def _screened(self, frame: ArrayLike) -> tuple[NDArray[Any], ChannelHealth | None]:
        own = self.manifest.beamforming
        if isinstance(frame, Channels) and (difference := frame.beamforming.sequence.difference_from(own.sequence)):
            problem = f"The frame differs in {difference} from the scan that this engine was made for."
            raise FrameError(Code.WRONG_GEOMETRY, problem, "Make another with: usct-edge export channels")
        return screened(Channels(as_array(frame), own))

    def _beamforming_of(self, frame: ArrayLike) -> Beamforming:
        return self.manifest.beamforming


class ChannelsModel(A2AModel):
    """A2A for an engine with a beamformer of its own, which every frame must fit."""

    manifest_type = ChannelsManifest
    engine_type = ChannelsEngine

    def __init__(self, engine: ChannelsEngine, channel_options: ChannelOptions = NO_OPTIONS) -> None:
        if channel_options.has_settings or channel_options.like:
            raise UsctError("This engine has its beamformer built in. Pass its settings to: usct-edge export channels")
        super().__init__(engine, replace(channel_options, like=engine.manifest.beamforming))

    def typical_frame(self) -> NDArray[Any]:
        return self.engine.test_frame(self.engine.manifest)

    def trainer_test_frame(self) -> NDArray[np.float32]:
        return self.engine.outputs(self.typical_frame())[BEAMFORMED]


class BehindBeamformer(Backend):
    """A denoiser's back end with the CPU's beamformer before it. It is the reference for a graph that has its own."""

    manifest: ChannelsManifest

    def __init__(self, denoiser: Backend, beamforming: Beamforming) -> None:
        from usct_edge.runtime.channels.beamformer import beamformer_for  # Importing Numba is slow.

        assert isinstance(denoiser.manifest, A2AManifest)
        self.denoiser = denoiser
        self.manifest = ChannelsManifest.of(denoiser.manifest, beamforming)
        self.beamformer = beamformer_for(beamforming)
        self.name = denoiser.name
        self.digest = denoiser.digest

    def run(self, frame: NDArray[Any]) -> dict[str, NDArray[np.float32]]:
        pairs = self.beamformer(frame)[..., None].view(np.float32)
        return self.denoiser.run(pairs) | {BEAMFORMED: pairs}

    def close(self) -> None:
        self.denoiser.close()
