"""The test-time trainer, which keeps fitting a service's denoiser to the latest frames of the probe in use."""

import copy
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray

from usct_edge.runtime.core.errors import CheckError, FrameError, UsctError
from usct_edge.runtime.engines import selftest
from usct_edge.runtime.probes.probe import WeightStatus
from usct_edge.runtime.probes.update import Update, sealed
from usct_edge.runtime.service.client import Client, Unreachable
from usct_edge.training.a2a.data.samples import Sample
from usct_edge.training.a2a.fitting.fit import fit
from usct_edge.training.a2a.models.checkpoint import A2ACheckpoint
from usct_edge.training.a2a.models.deployed import DeployedA2A
from usct_edge.training.a2a.models.edge import EdgeA2A

LOOK_EVERY_S = 0.25
# A probe on the built-in weights gets this many fits with no rest, as a small frame can fail the held-out test by
# chance.
FIRST_TRIES = 3


class Round(NamedTuple):
    """The result of one poll of the service, and of the fit that followed, if any."""

    outcome: str  # unreachable, waiting, kept, refused or accepted
    message: str
    probe: str | None = None
    weights: str | None = None  # the SHA-256 of the update, if it was accepted


@dataclass
class _FitSchedule:
    """The state that decides when one probe may next be fitted at one acquisition."""

    last_fitted_frame: int | None = None  # the number of the newest frame at the last fit
    tries: int = 0
    rest_ends_at: float = 0.0  # on the monotonic clock


def update_of(fitted: A2ACheckpoint, current: WeightStatus, test_frame: NDArray[np.float32]) -> bytes:
    """Return the sealed update for a fitted checkpoint, with its answer to the service's `test_frame`.

    Its fit began in the state `current`.
    """
    module, manifest = fitted.deployed()
    assert manifest.probe and manifest.base_sha256
    with torch.no_grad():
        outputs = module(torch.tensor(test_frame))
    answer = selftest.record({name: values.numpy() for name, values in outputs.items()})
    return sealed(
        Update(
            manifest.probe,
            manifest.base_sha256,
            current.active,
            manifest.adaptable,
            answer,
            fitted.provenance,
            current.acquisition,
            current.acquisition_since,
        )
    )


class Adapter:
    """The trainer for one service. It keeps no fitted weights: each round starts from the service's active weights."""

    def __init__(self, client: Client, base: A2ACheckpoint, device: torch.device, seed: int) -> None:
        if not isinstance(base.network, EdgeA2A):
            raise UsctError("Only the edge preset is adapted while it runs. Pass an edge denoiser as --checkpoint.")
        self.client = client
        self.network = base.network
        self.device = device
        self.seed = seed
        self.base_sha256 = DeployedA2A(base.network).for_updates()["base_sha256"]

    def rounds(self, rest_s: float) -> Iterator[Round]:
        """Poll the service for ever, fit the probe in use when it is due, and yield each outcome.

        Each probe rests at each acquisition for `rest_s` after its own fit, whichever others are used meanwhile.
        """
        # The keys are the run, the probe and the acquisition.
        schedules: dict[tuple[str, str | None, str], _FitSchedule] = defaultdict(_FitSchedule)
        while True:
            try:
                status = self.client.status()
                current = msgspec.convert(status["weights"], WeightStatus)
                schedule = schedules[status["run"], current.probe, current.acquisition]
                if reason := self._reason_to_wait(current):
                    yield Round("waiting", reason, current.probe)
                elif current.newest_frame != schedule.last_fitted_frame and time.monotonic() > schedule.rest_ends_at:
                    yield (result := self._round(current))
                    schedule.last_fitted_frame = current.newest_frame
                    schedule.tries += 1
                    if result.outcome == "accepted" or not current.built_in or schedule.tries >= FIRST_TRIES:
                        schedule.rest_ends_at = time.monotonic() + rest_s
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
        began = time.monotonic()
        start = copy.deepcopy(self.network)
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
            weights = self.client.offer(update_of(fitted, current, self.client.test_frame()))["active"]
        except CheckError as error:
            return Round("refused", f"{took}, and the service refused it. {error}", probe)
        return Round("accepted", f"{took}, and the weights {weights[:12]} are in service.", probe, weights)
