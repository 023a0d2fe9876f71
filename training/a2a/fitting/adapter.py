"""The test-time trainer: it goes on fitting whichever probe a service is using, to that probe's latest frames."""

import copy
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import torch

from usct_edge.runtime.core.errors import CheckError, FrameError, UsctError
from usct_edge.runtime.engines import selftest
from usct_edge.runtime.models.a2a.engine import A2AEngine
from usct_edge.runtime.probes.probe import WeightStatus
from usct_edge.runtime.probes.update import Update, sealed
from usct_edge.runtime.service.client import Client, Unreachable
from usct_edge.training.a2a.data.samples import Sample
from usct_edge.training.a2a.fitting.fit import fit
from usct_edge.training.a2a.models.checkpoint import A2ACheckpoint
from usct_edge.training.a2a.models.deployed import DeployedA2A
from usct_edge.training.a2a.models.edge import EdgeA2A

LOOK_EVERY_S = 0.25
FIRST_TRIES = 3  # with no rest, as a small frame can fail the held-out test by chance


class Round(NamedTuple):
    outcome: str  # unreachable, waiting, kept, refused or accepted
    message: str
    probe: str | None = None
    weights: str | None = None  # those that were accepted


@dataclass
class _Pace:
    """When one probe may be fitted next."""

    fitted_to: int | None = None  # the number of the newest frame at the last fit
    tries: int = 0
    rested_at: float = 0.0  # on the monotonic clock


def update_of(fitted: A2ACheckpoint, parent: str) -> bytes:
    module, manifest = fitted.deployed()
    assert manifest.probe and manifest.base_sha256
    with torch.no_grad():
        outputs = module(torch.from_numpy(A2AEngine.test_frame(manifest)))
    answer = selftest.record({name: values.numpy() for name, values in outputs.items()})
    return sealed(Update(manifest.probe, manifest.base_sha256, parent, manifest.adaptable, answer, fitted.provenance))


class Adapter:
    """It keeps nothing that matters: each round starts from the weights that the service says are active."""

    def __init__(self, client: Client, base: A2ACheckpoint, device: torch.device, seed: int) -> None:
        if not isinstance(base.network, EdgeA2A):
            raise UsctError("Only the edge preset is adapted while it runs. Pass an edge denoiser as --checkpoint.")
        self.client, self.network, self.device, self.seed = client, base.network, device, seed
        self.base_sha256 = DeployedA2A(base.network).for_updates()["base_sha256"]

    def rounds(self, rest_s: float) -> Iterator[Round]:
        """Fit the probe in use again and again, and yield what came of each look at the service. It never ends.

        Each probe rests for `rest_s` after its own fit, whichever probes are used meanwhile.
        """
        paces: dict[tuple[str, str | None], _Pace] = defaultdict(_Pace)  # by the run and the probe
        while True:
            try:
                status = self.client.status()
                current = msgspec.convert(status["weights"], WeightStatus)
                pace = paces[status["run"], current.probe]
                if reason := self._reason_to_wait(current):
                    yield Round("waiting", reason, current.probe)
                elif current.newest_frame != pace.fitted_to and time.monotonic() > pace.rested_at:
                    yield (done := self._round(current))
                    pace.fitted_to = current.newest_frame
                    pace.tries += 1
                    if done.outcome == "accepted" or not current.built_in or pace.tries >= FIRST_TRIES:
                        pace.rested_at = time.monotonic() + rest_s
            except Unreachable as error:
                yield Round("unreachable", str(error))
            except CheckError as error:  # such as a busy service
                yield Round("waiting", str(error))
            time.sleep(LOOK_EVERY_S)

    def _reason_to_wait(self, current: WeightStatus) -> str | None:
        if current.base_sha256 is None:
            raise UsctError(str(current.no_updates))
        if current.base_sha256 != self.base_sha256:
            raise UsctError(
                "The service runs another network. Pass the --checkpoint that its engine was exported from."
            )
        if current.held:
            return "Updates are held since a roll-back. To go on: usct-edge rollback --resume"
        return current.no_updates or ("No frame has come yet." if current.newest_frame is None else None)

    def _round(self, current: WeightStatus) -> Round:
        probe = current.probe
        assert probe is not None
        began, start = time.monotonic(), copy.deepcopy(self.network)
        start.thaw({name.removeprefix("network."): torch.tensor(t.values) for name, t in current.adaptable.items()})
        try:
            samples = [Sample(frame) for frame in self.client.recent(probe)]
        except FrameError as error:
            return Round("kept", f"Nothing can be learned from the latest frames. {error}", probe)
        if not samples:
            return Round("waiting", "No frame has come yet.", probe)
        self.seed += 1
        fitted = fit(samples, "edge", probe, start, self.seed, self.device)
        took = f"The fit took {time.monotonic() - began:.1f} s"
        if fitted.provenance["kept_start"]:
            return Round("kept", f"{took}, and did not beat the active weights on held-out data.", probe)
        if fitted.provenance["held_out_gain_db"] <= 0:
            return Round("kept", f"{took}, and did not beat the plain compound on held-out data.", probe)
        try:
            weights = self.client.offer(update_of(fitted, current.active))["active"]
        except CheckError as error:
            return Round("refused", f"{took}, and the service refused it. {error}", probe)
        return Round("accepted", f"{took}, and the weights {weights[:12]} are in service.", probe, weights)
