"""The service's live state, for the console, for viewers and for Prometheus."""

import asyncio
import time
from collections import deque
from typing import Any

import numpy as np
import prometheus_client as prometheus

from usct_edge.runtime.engines.outcome import Dropped, Outcome, Served
from usct_edge.runtime.stream.output_folder import OutputFolder
from usct_edge.runtime.stream.pipeline import Pipeline

WINDOW_S = 5.0  # The frame rate and latency are measured over this window.
MAX_WINDOW_FRAMES = 2000
POLL_INTERVAL_S = 0.01
LATENCY_BUCKETS_S = 0.002, 0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.2, 0.5, 1, 5


class Monitor:
    """The latest outcomes and the metrics of a run.

    Latency is measured from a frame's arrival to its result, so it includes the time in the queue.
    """

    def __init__(self, pipeline: Pipeline, output: OutputFolder) -> None:
        self.pipeline = pipeline
        self.output = output
        self.shown: Served | None = None  # the latest outcome that has a result
        self.judged: Outcome | None = None  # the latest outcome that was not a drop
        self.timed: deque[tuple[float, float]] = deque(maxlen=MAX_WINDOW_FRAMES)  # (result time, latency), in s
        self.registry = registry = prometheus.CollectorRegistry()
        common: dict[str, Any] = {"namespace": "usct_edge", "registry": registry}
        self.frames = prometheus.Counter("frames", "Frames, by what became of them.", ["outcome"], **common)
        self.updates = prometheus.Counter("updates", "Updates, by what became of them.", ["outcome"], **common)
        self.latency = prometheus.Histogram(
            "latency_seconds", "Arrival to result.", buckets=LATENCY_BUCKETS_S, **common
        )
        for outcome in pipeline.counts:
            self.frames.labels(outcome)
        for outcome in ("accepted", "refused", "rolled_back"):
            self.updates.labels(outcome)
        gauges = {
            "frames_in_hand": (
                "Taken, and not yet through the engine.",
                lambda: pipeline.taken - pipeline.counts.total(),
            ),
            "failed_writes": ("Files and log lines that the disk refused.", lambda: output.unsaved),
            "image_age_seconds": ("Since the latest frame with a result arrived.", self.age_s),
        }
        for name, (meaning, value) in gauges.items():
            prometheus.Gauge(name, meaning, **common).set_function(value)
        prometheus.ProcessCollector(registry=registry)
        pipeline.watchers.append(self.see)

    def see(self, outcome: Outcome) -> None:
        """Count an outcome, and keep it if it is the latest to show. The engine's thread calls this."""
        self.frames.labels(outcome.counted_as).inc()
        if isinstance(outcome, Served):
            self.shown = outcome
            now = time.monotonic()
            self.timed.append((now, now - outcome.frame.arrived))
            self.latency.observe(now - outcome.frame.arrived)
        if not isinstance(outcome, Dropped):
            self.judged = outcome

    def age_s(self) -> float:
        """Return the time since the latest served frame arrived, or NaN if none has been served."""
        return time.monotonic() - self.shown.frame.arrived if self.shown else float("nan")

    async def other_than(self, number: int | None) -> Served:
        """Wait for a served frame whose number is not `number`, and return the latest.

        It polls, so that the engine's thread does no extra work.
        """
        while self.shown is None or self.shown.ticket.number == number:
            await asyncio.sleep(POLL_INTERVAL_S)
        return self.shown

    def status(self) -> dict[str, Any]:
        """Return the answer to GET /status."""
        shown, judged = self.shown, self.judged
        roster = self.pipeline.roster
        backend = roster.model.engine.backend
        now = time.monotonic()
        times_s, latency_s = np.reshape([timed for timed in self.timed.copy() if timed[0] > now - WINDOW_S], (-1, 2)).T
        p50, p99 = (1e3 * np.percentile(latency_s, (50, 99))).round(1).tolist() if len(times_s) else (None, None)
        return {
            "run": self.pipeline.run,
            "model": backend.digest,
            "backend": backend.name,
            "frames": {"in": self.pipeline.taken, **self.pipeline.counts},
            "frames_per_s": round(float((len(times_s) - 1) / np.ptp(times_s)), 1)
            if len(times_s) > 1 and np.ptp(times_s)
            else 0,
            "latency_ms": {"p50": p50, "p99": p99},
            "image": shown and {"frame": shown.ticket.number, "age_s": round(now - shown.frame.arrived, 3)},
            "latest": judged and judged.line(),
            "disk_fault": self.output.fault or None,
            "weights": roster.last_used.status(),
        }
