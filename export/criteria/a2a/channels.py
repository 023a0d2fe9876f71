"""The export criteria of a denoiser whose graph starts with a beamformer."""

import numpy as np

from usct_edge.export.criteria.a2a.iq import A2ACriteria
from usct_edge.export.criteria.base import Criteria, Frame, Shapes
from usct_edge.runtime.backends.base import Backend
from usct_edge.runtime.models.a2a.from_channels import BehindBeamformer, ChannelsEngine, ChannelsManifest
from usct_edge.runtime.models.a2a.manifest import A2AManifest


class ChannelsCriteria(A2ACriteria):
    """The denoiser's criteria, for frames of one shape: (transmit, sample, element, RF or I and Q)."""

    manifest: ChannelsManifest

    @property
    def free_axes(self) -> dict[int, str]:
        return {}

    def plan_shapes(self, largest: tuple[int, ...] | None) -> Shapes | None:
        return Criteria.plan_shapes(self, largest)

    def comparable(self, other: Backend) -> Backend:
        """Put the CPU's beamformer before a denoiser of IQ."""
        return BehindBeamformer(other, self.manifest.beamforming) if type(other.manifest) is A2AManifest else other

    def damaged(self, frame: Frame, rng: np.random.Generator) -> Frame:
        """Return a copy with more noise, unequal gains, and a tenth of the channels dead."""
        elements = frame.shape[2]
        gains = rng.uniform(0.7, 1.3, (elements, 1)) * (rng.random((elements, 1)) > 0.1)
        return ((frame + 0.3 * frame.std(dtype=float) * rng.standard_normal(frame.shape)) * gains).astype(np.float32)

    def _synthetic(self, rng: np.random.Generator) -> tuple[Frame, Frame, Frame]:
        frame = ChannelsEngine.test_frame(self.manifest)
        return frame, frame[:, ::-1], frame[::-1, :, ::-1]
