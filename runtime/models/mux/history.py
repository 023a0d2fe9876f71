"""Probe health over a whole run: which faults are persistent, and which are intermittent."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.core.errors import UsctError, reading
from usct_edge.runtime.core.faults import Code
from usct_edge.runtime.core.manifest import Versioned, decode
from usct_edge.runtime.models.mux import health
from usct_edge.runtime.models.mux.geometry import Geometry
from usct_edge.runtime.models.mux.limits import Limits
from usct_edge.runtime.writers.log import LOG, SETTINGS
from usct_edge.runtime.writers.rotation import lines_after, read_summary

KINDS = "transmitters", "receivers"
PERSISTENT_SHARE = 0.8  # A fault is persistent if it is present in at least this share of the frames.


class RunSettings(Versioned):
    """The fields of a MUX-USCT run's `run.json` that the health report needs."""

    model: str
    backend: str
    probe: str | None
    limits: Limits
    geometry: Geometry


@dataclass
class History:
    """The health of one probe, summarised over all its frames in a run."""

    settings: RunSettings
    verdicts: Counter[str]
    shares: dict[str, NDArray[np.float64]]  # by kind: (state, probe, element), the share of frames in each state
    longest_run: dict[str, int]  # of failed receivers in any one frame: its length, first element and frame
    remedies: Counter[str]  # counts, by remedy, of the rejected frames that give no per-element health
    reasons: dict[str, str]  # the latest reason for each remedy
    span: list[str]  # when the first and last live frames arrived

    def faults(self, kind: str) -> dict[str, list[int]]:
        """Return the numbers of the faulty transmitters or receivers, by fault. Each is under its worst fault only."""
        failed = self.shares[kind][health.NOISY :].sum(0).ravel()
        weak_or_failed = failed + self.shares[kind][health.WEAK].ravel()
        threshold = PERSISTENT_SHARE - 1e-9
        groups = {
            "persistently failed": failed >= threshold,
            "intermittently failed": (failed > 0) & (failed < threshold),
            "persistently weak": (failed == 0) & (weak_or_failed >= threshold),
            "intermittently weak": (failed == 0) & (weak_or_failed > 0) & (weak_or_failed < threshold),
        }
        return {name: np.flatnonzero(members).tolist() for name, members in groups.items()}

    @property
    def action(self) -> str:
        """The most important action for the operator, or "none" if no action is needed."""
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
        """Return the summary as a dict for JSON."""
        facts: dict[str, Any] = {"probe": self.settings.probe, "frames": dict(self.verdicts), "action": self.action}
        facts |= {"other_rejections": dict(self.remedies), "span": self.span}
        return facts | {"longest_failed_run": self.longest_run} | {kind: self.faults(kind) for kind in KINDS}

    def lines(self) -> list[str]:
        """Return the summary as lines of text."""
        length, first, frame = self.longest_run.values()
        run = f"{length} long, from receiver {first}, in frame {frame}" if length else "none"
        frames = f"Frames: {', '.join(f'{count} {verdict}' for verdict, count in self.verdicts.items())}"
        if self.span:
            start, end = (datetime.fromisoformat(time) for time in self.span)
            frames += f", from {start:%Y-%m-%d %H:%M:%S} to {end:%Y-%m-%d %H:%M:%S} UTC"
        return [
            frames,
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
        per_probe = self.shares[kind].shape[2]
        by_probe = {
            name: [n for n in members if n // per_probe == probe]
            for probe, name in enumerate(self.settings.geometry.probes)
        }
        return "; ".join(f"no. {_ranges(numbers)} of the {name} probe" for name, numbers in by_probe.items() if numbers)


class _Tally(msgspec.Struct):
    """The counts for one probe's frames, accumulated one log line at a time. A log's summary stores these fields."""

    verdicts: dict[str, int] = msgspec.field(default_factory=lambda: {"ok": 0, "degraded": 0, "rejected": 0})
    judged: int = 0  # the number of frames with valid per-element health
    counts: dict[str, dict[int, int]] = {}  # by the log's key, such as dead_receivers, and then by the element
    longest: dict[str, int] = msgspec.field(default_factory=lambda: {"length": 0, "first": 0, "frame": 0})
    remedies: dict[str, int] = {}
    reasons: dict[str, str] = {}
    span: list[str] = []

    def add(self, line: dict[str, Any], geometry: Geometry) -> None:
        if line["status"] == "dropped":
            return
        found = line["health"]
        if "arrived" in line:
            self.span = [self.span[0] if self.span else line["arrived"], line["arrived"]]
        self.verdicts[found["verdict"] if line["status"] == "ok" else "rejected"] += 1
        # Elements are compared with each other, which is meaningless if all of them are noisy or a probe is silent.
        if line["status"] == "ok" or _fault_code(line) == Code.TOO_FEW_ELEMENTS:
            self._add_elements(found, line["frame"], geometry)
            return
        remedy = (found or {}).get("action") or (line.get("remedy") or line["reason"]).rstrip(".")
        self.remedies[remedy] = self.remedies.get(remedy, 0) + 1
        self.reasons[remedy] = line["reason"]

    def history(self, settings: RunSettings) -> History:
        _, sources, _, receivers = settings.geometry.frame_shape
        shares = {}
        for kind, size in zip(KINDS, (sources, receivers), strict=True):
            table = np.zeros((len(health.STATES), 2 * size))
            for state, name in enumerate(health.STATES):
                counts = self.counts.get(f"{name}_{kind}", {})
                table[state, list(counts)] = list(counts.values())
            table[health.OK] = self.judged - table.sum(0)
            shares[kind] = table.reshape(len(table), 2, -1) / max(self.judged, 1)
        verdicts, remedies = Counter(self.verdicts), Counter(self.remedies)
        return History(settings, verdicts, shares, self.longest, remedies, self.reasons, self.span)

    def _add_elements(self, found: dict[str, Any], frame: int, geometry: Geometry) -> None:
        self.judged += 1
        for key in (f"{name}_{kind}" for name in health.STATES[health.WEAK :] for kind in KINDS):
            counts = self.counts.setdefault(key, {})
            for element in found[key]:
                counts[element] = counts.get(element, 0) + 1
        if len(found["failed_receivers"]) <= self.longest["length"]:
            return
        failed = np.isin(np.arange(2 * geometry.frame_shape[3]), found["failed_receivers"])
        length, first = health.longest_run(failed.reshape(2, -1))
        if length > self.longest["length"]:
            self.longest = {"length": length, "first": first, "frame": frame}


def read_history(folder: Path, probe: str | None = None) -> History:
    """Read the log in a run's output folder. `probe` chooses among several that a service saw."""
    with reading(folder / SETTINGS, "a MUX-USCT run's settings", "Use a folder of maps that `usct-edge run` wrote."):
        settings = decode((folder / SETTINGS).read_bytes(), RunSettings, folder / SETTINGS)
    summary = read_summary(folder)
    with reading(folder / LOG, "a run's log", "Use a folder that `usct-edge run` wrote."):
        tallies = _tallied(lines_after(folder, summary.last_frame), summary.content, settings.geometry)
    probes = sorted(tallies) or [""]
    if probe not in probes and (probe is not None or len(probes) > 1):
        raise UsctError(f"{folder / LOG} has frames of the probes {probes}. Pass --probe with one of them.")
    name = probes[0] if probe is None else probe
    if not any(tallies[name].verdicts.values()):
        raise UsctError(f"{folder / LOG} has no frame yet. Send some first.")
    settings.probe = name or None
    return tallies[name].history(settings)


def summarised(lines: Iterable[dict[str, Any]], earlier: Any, geometry: Geometry) -> Any:
    """Return plain data from which `read_history` can count these lines, and those of the `earlier` summary."""
    return msgspec.to_builtins(dict(_tallied(lines, earlier, geometry)))


def _tallied(lines: Iterable[dict[str, Any]], earlier: Any, geometry: Geometry) -> dict[str, _Tally]:
    tallies = defaultdict(_Tally, msgspec.convert(earlier or {}, dict[str, _Tally], str_keys=True))
    for line in lines:
        tallies[line["probe"] or ""].add(line, geometry)
    return tallies


def _fault_code(line: dict[str, Any]) -> str | None:
    """Return a log line's fault code.

    Logs of release 0.3.0 have no codes. In a rejected frame there, the action TAKE_OUT always means too few elements.
    """
    if "fault" not in line and (line["health"] or {}).get("action") == health.TAKE_OUT:
        return Code.TOO_FEW_ELEMENTS
    return line.get("fault")


def _ranges(numbers: list[int]) -> str:
    """Format sorted numbers as ranges, such as "1-3, 7"."""
    runs = np.split(np.array(numbers), np.flatnonzero(np.diff(numbers) > 1) + 1)
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
