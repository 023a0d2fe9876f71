"""Probe health over a whole run: which faults persist, and which come and go."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.errors import UsctError, reading
from usct_edge.runtime.geometry import Geometry
from usct_edge.runtime.manifest import Versioned, decode
from usct_edge.runtime.mux import health
from usct_edge.runtime.mux.limits import Limits
from usct_edge.runtime.stream.log import LOG, SETTINGS, read_log

KINDS = "transmitters", "receivers"
PERSISTENT_SHARE = 0.8  # of the frames


class RunSettings(Versioned):
    model: str
    backend: str
    probe: str | None
    limits: Limits
    geometry: Geometry


@dataclass
class History:
    settings: RunSettings
    verdicts: Counter[str]
    shares: dict[str, NDArray[np.float64]]  # by kind: (state, probe, element), the share of frames in each state
    longest_run: dict[str, int]  # of failed receivers in any one frame: its length, first element and frame
    remedies: Counter[str]  # of the rejected frames that say nothing of single elements
    reasons: dict[str, str]  # the latest, for each remedy
    span: list[str]  # when the first and last live frames arrived

    def faults(self, kind: str) -> dict[str, list[int]]:
        """Each element is listed once, under the worst that it shows."""
        failed = self.shares[kind][health.NOISY :].sum(0).ravel()
        unwell = failed + self.shares[kind][health.WEAK].ravel()
        persists = PERSISTENT_SHARE - 1e-9
        groups = {
            "persistently failed": failed >= persists,
            "intermittently failed": (failed > 0) & (failed < persists),
            "persistently weak": (failed == 0) & (unwell >= persists),
            "intermittently weak": (failed == 0) & (unwell > 0) & (unwell < persists),
        }
        return {name: np.flatnonzero(members).tolist() for name, members in groups.items()}

    @property
    def action(self) -> str:
        if 2 * self.remedies.total() >= self.verdicts.total():
            return self.remedies.most_common(1)[0][0]
        found = {name for kind in KINDS for name, members in self.faults(kind).items() if members}
        if "persistently failed" in found:
            return health.TAKE_OUT
        if "intermittently failed" in found:
            return "check the connector and the cable, as failures come and go"
        if "persistently weak" in found:
            return f"{health.RE_GEL}; if the same elements stay weak, have the probe inspected"
        if found:
            return health.RE_GEL
        if self.remedies:
            return self.remedies.most_common(1)[0][0]
        return health.CHECK_NOISE if self.verdicts["degraded"] else "none"

    def as_json(self) -> dict[str, Any]:
        facts: dict[str, Any] = {"probe": self.settings.probe, "frames": dict(self.verdicts), "action": self.action}
        facts |= {"other_rejections": dict(self.remedies), "span": self.span}
        return facts | {"longest_failed_run": self.longest_run} | {kind: self.faults(kind) for kind in KINDS}

    def lines(self) -> list[str]:
        length, first, frame = self.longest_run.values()
        run = f"{length} long, from receiver {first}, in frame {frame}" if length else "none"
        return [
            f"Frames: {', '.join(f'{count} {verdict}' for verdict, count in self.verdicts.items())}"
            + (f", from {self.span[0][:19]} to {self.span[1][:19]} UTC".replace("T", " ", 2) if self.span else ""),
            *(
                f"{count} rejected, and not drawn: {self.reasons[remedy]}"
                for remedy, count in self.remedies.most_common(2)
            ),
            f"Longest run of failed receivers: {run}",
            *(
                f"{kind.capitalize()} {name}: {self._by_probe(kind, members)}"
                for kind in KINDS
                for name, members in self.faults(kind).items()
                if members
            ),
            f"Action: {self.action}",
        ]

    def _by_probe(self, kind: str, members: list[int]) -> str:
        each = self.shares[kind].shape[2]
        own = {
            name: [n for n in members if n // each == probe] for probe, name in enumerate(self.settings.geometry.probes)
        }
        return "; ".join(f"no. {_ranges(numbers)} of the {name} probe" for name, numbers in own.items() if numbers)


def read_history(folder: Path, probe: str | None = None) -> History:
    """`probe` chooses among several that a service saw."""
    with reading(folder / SETTINGS, "a MUX-USCT run's settings", "Use a folder of maps that `usct-edge run` wrote."):
        settings = decode((folder / SETTINGS).read_bytes(), RunSettings, folder / SETTINGS)
    with reading(folder / LOG, "a run's log", "Use a folder that `usct-edge run` wrote."):
        probes = {line["probe"] or "" for line in read_log(folder / LOG)} or {""}
    if probe not in probes and (probe is not None or len(probes) > 1):
        raise UsctError(f"{folder / LOG} has frames of the probes {sorted(probes)}. Pass --probe with one of them.")
    settings.probe = (min(probes) if probe is None else probe) or None
    _, sources, _, receivers = settings.geometry.frame_shape
    counts = {kind: np.zeros((len(health.STATES), 2 * n)) for kind, n in zip(KINDS, (sources, receivers), strict=True)}
    verdicts, judged = Counter({"ok": 0, "degraded": 0, "rejected": 0}), 0
    longest = {"length": 0, "first": 0, "frame": 0}
    remedies, reasons, span = Counter[str](), dict[str, str](), list[str]()
    with reading(folder / LOG, "a run's log", "Use a folder that `usct-edge run` wrote."):
        for line in read_log(folder / LOG):
            if line["status"] == "dropped" or (line["probe"] or None) != settings.probe:
                continue
            found = line["health"]
            if "arrived" in line:
                span = [(span or [line["arrived"]])[0], line["arrived"]]
            verdicts[found["verdict"] if line["status"] == "ok" else "rejected"] += 1
            # Elements are judged against each other, which noise on all of them, or a silent probe, makes meaningless.
            if line["status"] != "ok" and (found or {}).get("action") != health.TAKE_OUT:
                remedies[remedy := _remedy(line)] += 1
                reasons[remedy] = line["reason"]
                continue
            judged += 1
            for kind in KINDS:
                for state in (health.WEAK, health.NOISY, health.DEAD):
                    counts[kind][state, found[f"{health.STATES[state]}_{kind}"]] += 1
            length, first = health.longest_run(
                np.isin(np.arange(2 * receivers), found["failed_receivers"]).reshape(2, -1)
            )
            if length > longest["length"]:
                longest = {"length": length, "first": first, "frame": line["frame"]}
    if not verdicts.total():
        raise UsctError(f"{folder / LOG} has no frame yet. Send some first.")
    for table in counts.values():
        table[health.OK] = judged - table.sum(0)
    shares = {kind: table.reshape(len(table), 2, -1) / max(judged, 1) for kind, table in counts.items()}
    return History(settings, verdicts, shares, longest, remedies, reasons, span)


def _remedy(line: dict[str, Any]) -> str:
    """A reason ends in its remedy, and what comes before differs from frame to frame."""
    return (line["health"] or {}).get("action") or line["reason"].rstrip(".").rpartition(". ")[2]


def _ranges(numbers: list[int]) -> str:
    runs = np.split(np.array(numbers), np.flatnonzero(np.diff(numbers) > 1) + 1)
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
