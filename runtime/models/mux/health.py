"""Probe health: each element's state, a verdict on the frame, and what the operator should do."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.core.faults import Code
from usct_edge.runtime.engines.selftest import Outputs
from usct_edge.runtime.models.mux.geometry import Geometry
from usct_edge.runtime.models.mux.limits import DEAD_DB, Limits

STATES = "ok", "weak", "noisy", "dead"
OK, WEAK, NOISY, DEAD = range(4)
IGNORED_SHARE = 0.1  # A transmitter is ignored if its attention is below this share of uniform attention.
BEHIND_PEERS_DB = 20.0
CLEAR_DB = 45.0  # Above this, the measured SNR depends more on the anatomy's echoes than on noise.
FADING_DB = 0.3  # per wavelength: the attenuation allowed along the probe, beyond free-space spreading
HEARD_DB = 0.0  # the SNR at which a shot counts as received; pure noise measures about -6 dB

RE_GEL = "re-gel and reseat the probe"
CHECK_CONNECTOR = "check the connector"
CHECK_NOISE = "look for electrical interference, and check the connector"
TAKE_OUT = "check the connector; if the fault stays, take the probe out of service"


class Diagnosis(NamedTuple):
    """The reason why a frame gives no trustworthy map, and what the operator should do."""

    code: Code
    reason: str
    action: str


@dataclass(frozen=True)
class Elements:
    """The state, level and SNR of all transmitters or of all receivers.

    Arrays are (probe, element). An element's number is its index in the flattened array.
    """

    state: NDArray[np.int_]  # an index into STATES
    level_db: NDArray[np.float32]
    snr_db: NDArray[np.float32]

    @property
    def live(self) -> NDArray[np.bool_]:
        """A (probe, element) mask of the usable elements: those that are ok or weak."""
        return self.state < NOISY

    def live_mean(self, values: NDArray[np.float32]) -> NDArray[np.float64]:
        """Return the mean of (probe, element) values over each probe's live elements, or 0 if it has none."""
        return (values * self.live).sum(1) / self.live.sum(1).clip(1)

    def numbers(self, *states: int) -> list[int]:
        """Return the numbers of the elements that are in any of these states."""
        return np.flatnonzero((self.state.reshape(-1, 1) == states).any(1)).tolist()


@dataclass(frozen=True)
class Health:
    """The probes' health in one frame: a verdict, the operator's action, and the state of every element."""

    verdict: Literal["ok", "degraded", "unusable"]
    action: str | None
    reason: str | None  # why the frame is unusable
    transmitters: Elements = field(repr=False)
    receivers: Elements = field(repr=False)
    code: Code | None = None  # the fault code that goes with `reason`

    def unusable_for(self, found: Diagnosis) -> "Health":
        """Return a copy with the verdict unusable, and with the diagnosis's code, reason and action."""
        return replace(self, verdict="unusable", action=found.action, reason=found.reason, code=found.code)

    @property
    def failed_transmitters(self) -> list[int]:
        """The numbers of the noisy or dead transmitters."""
        return self.transmitters.numbers(NOISY, DEAD)

    @property
    def failed_receivers(self) -> list[int]:
        """The numbers of the noisy or dead receivers."""
        return self.receivers.numbers(NOISY, DEAD)

    @property
    def weak_transmitters(self) -> list[int]:
        """The numbers of the weak transmitters."""
        return self.transmitters.numbers(WEAK)

    @property
    def weak_receivers(self) -> list[int]:
        """The numbers of the weak receivers."""
        return self.receivers.numbers(WEAK)

    def as_json(self) -> dict[str, Any]:
        """Return the `health` entry of the frame's log line."""
        kinds = {"transmitters": self.transmitters, "receivers": self.receivers}
        groups = {"failed": (NOISY, DEAD), "dead": (DEAD,), "noisy": (NOISY,), "weak": (WEAK,)}
        lists = {f"{group}_{kind}": kinds[kind].numbers(*states) for group, states in groups.items() for kind in kinds}
        return {"verdict": self.verdict, "action": self.action, **lists}


def assess(outputs: Outputs, geometry: Geometry, limits: Limits) -> Health:
    """Classify every element from the graph's level, SNR and attention outputs, and return the frame's health."""
    transmitters = _classify(outputs["transmitter_level_db"], outputs["transmitter_snr_db"], limits)
    # A transmitter can also fail on the transmission path only. Bone never attenuates a whole shot this much.
    through_snr_db = outputs["shot_snr_db"][geometry.through_paths]
    lost = (through_snr_db < HEARD_DB) & (through_snr_db.max(1, keepdims=True) > HEARD_DB + 1.5 * BEHIND_PEERS_DB)
    transmitters.state[lost & transmitters.live] = NOISY
    if "attention" in outputs:
        # Attention is relative, so low attention marks a transmitter as noisy only if its SNR is also low.
        attention = np.maximum(outputs["attention"][geometry.echo_paths], outputs["attention"][geometry.through_paths])
        snr_db = transmitters.snr_db
        clear_db = np.minimum(snr_db.max(1, keepdims=True), CLEAR_DB)
        ignored = (attention * attention.shape[1] < IGNORED_SHARE) & (snr_db < clear_db - BEHIND_PEERS_DB)
        transmitters.state[ignored & transmitters.live] = NOISY
    allowance_db = None
    if not transmitters.live.all():
        # A healthy receiver has a low level if it is far from every live transmitter, so it gets an allowance.
        apart_mm = np.where(transmitters.live[..., None], abs(geometry.offset_mm), geometry.width_mm).min(1)
        allowance_db = FADING_DB * (apart_mm / geometry.wavelength_mm - 4).clip(0)
    receivers = _classify(outputs["receiver_level_db"], outputs["receiver_snr_db"], limits, allowance_db)
    if unusable := _unusable(transmitters, receivers, through_snr_db, geometry, limits):
        return Health("unusable", unusable.action, unusable.reason, transmitters, receivers, unusable.code)
    worst = max(transmitters.state.max(), receivers.state.max())
    if worst == OK:
        action = CHECK_NOISE if transmitters.live_mean(transmitters.snr_db).min() < limits.degraded_snr_db else None
    else:
        action = RE_GEL if worst == WEAK else TAKE_OUT if longest_run(~receivers.live)[0] > 1 else CHECK_CONNECTOR
    return Health("degraded" if action else "ok", action, None, transmitters, receivers)


def longest_run(bad: NDArray[np.bool_]) -> tuple[int, int]:
    """Return the length and first element number of the longest run of True in a (probe, element) mask.

    A run does not continue from one probe to the next. With no run, the result is (0, 0).
    """
    if not bad.any():
        return 0, 0
    edges = np.flatnonzero(np.diff(bad, axis=1, prepend=False, append=False))
    lengths = edges[1::2] - edges[::2]
    first = int(edges[2 * lengths.argmax()])
    return int(lengths.max()), first - first // (bad.shape[1] + 1)


def _classify(
    level_db: NDArray[np.float32], snr_db: NDArray[np.float32], limits: Limits, allowance_db: NDArray[Any] | None = None
) -> Elements:
    judged_db = level_db if allowance_db is None else level_db + allowance_db
    state = np.where(judged_db < limits.weak_db, WEAK, OK)
    state[snr_db < limits.noisy_db] = NOISY
    state[(judged_db < limits.dead_db) | (level_db < DEAD_DB)] = DEAD
    return Elements(state, level_db, snr_db)


def _unusable(
    transmitters: Elements, receivers: Elements, through_snr_db: NDArray[np.float32], geometry: Geometry, limits: Limits
) -> Diagnosis | None:
    if not transmitters.live.any():
        return Diagnosis(
            Code.SILENT, "no pulse stands out from the noise", "check that the probes are connected and firing"
        )
    shares = ("transmitters", transmitters, limits.live_transmitters), ("receivers", receivers, limits.live_receivers)
    for probe, name in enumerate(geometry.probes):
        # The probe's direct wave is missing. Either its transmitters or its receivers can be the cause.
        if not transmitters.live[probe].any():
            side = "receivers are deaf" if through_snr_db[probe].max() > HEARD_DB else "transmitters are silent"
            return Diagnosis(
                Code.SILENT, f"all the {name} probe's {side}", f"check the {name} probe's connector and cable"
            )
        for kind, elements, least in shares:
            live = elements.live[probe]
            if live.mean() < least - 1e-9:
                reason = f"only {live.sum()} of the {name} probe's {len(live)} {kind} work, under {least:.0%}"
                return Diagnosis(Code.TOO_FEW_ELEMENTS, reason, TAKE_OUT)
        snr_db = transmitters.live_mean(transmitters.snr_db)[probe]
        if snr_db < limits.unusable_snr_db:
            reason = f"the {name} probe's pulse is {snr_db:.0f} dB above the noise, not {limits.unusable_snr_db:g}"
            return Diagnosis(Code.TOO_NOISY, reason, CHECK_NOISE)
        if transmitters.live_mean(through_snr_db)[probe] < HEARD_DB:
            reason = f"no wave from the {name} probe reaches the other one"
            return Diagnosis(Code.NO_CONTACT, reason, f"{RE_GEL}, and check that it faces the other")
    return None
