"""What a service knows of its own state, for the console, for viewers and for Prometheus."""

import asyncio
import time
from collections import deque
from typing import Any

import numpy as np
import prometheus_client as prometheus

from usct_edge.runtime.job import Job
from usct_edge.runtime.stream.pipeline import Pipeline
from usct_edge.runtime.stream.results import ResultWriter

WINDOW_S, MOST_TIMED = 5.0, 2000  # over which the frame rate and latency are given
LOOK_EVERY_S = 0.01
LATENCY_BUCKETS_S = 0.002, 0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.2, 0.5, 1, 5


class Monitor:
    """Latency runs from a frame's arrival to its result, and so includes its wait for the engine."""

    def __init__(self, pipeline: Pipeline, writer: ResultWriter) -> None:
        self.pipeline, self.writer = pipeline, writer
        self.shown: Job | None = None  # the latest with a result
        self.judged: Job | None = None  # the latest that was not dropped
        self.timed: deque[tuple[float, float]] = deque(maxlen=MOST_TIMED)  # when each result came, and its latency
        self.registry = registry = prometheus.CollectorRegistry()
        ours: dict[str, Any] = {"namespace": "usct_edge", "registry": registry}
        self.frames = prometheus.Counter("frames", "Frames, by what became of them.", ["outcome"], **ours)
        self.updates = prometheus.Counter("updates", "Updates, by what became of them.", ["outcome"], **ours)
        self.latency = prometheus.Histogram("latency_seconds", "Arrival to result.", buckets=LATENCY_BUCKETS_S, **ours)
        for outcome in pipeline.counts:
            self.frames.labels(outcome)
        for outcome in ("accepted", "refused", "rolled_back"):
            self.updates.labels(outcome)
        gauges = {
            "frames_in_hand": (
                "Taken, and not yet through the engine.",
                lambda: pipeline.taken - pipeline.counts.total(),
            ),
            "failed_writes": ("Files and log lines that the disk refused.", lambda: writer.unsaved),
            "image_age_seconds": ("Since the latest frame with a result arrived.", self.age_s),
        }
        for name, (meaning, value) in gauges.items():
            prometheus.Gauge(name, meaning, **ours).set_function(value)
        prometheus.ProcessCollector(registry=registry)
        pipeline.watchers.append(self.see)

    def see(self, job: Job) -> None:
        self.frames.labels(job.outcome).inc()
        if job.status == "ok":
            self.shown, now = job, time.monotonic()
            self.timed.append((now, now - job.arrived))
            self.latency.observe(now - job.arrived)
        if job.status != "dropped":
            self.judged = job

    def age_s(self) -> float:
        return time.monotonic() - self.shown.arrived if self.shown else float("nan")

    async def other_than(self, number: int | None) -> Job:
        """The latest result, once it is not this one. Looking for it keeps all work off the engine's thread."""
        while self.shown is None or self.shown.number == number:
            await asyncio.sleep(LOOK_EVERY_S)
        return self.shown

    def status(self) -> dict[str, Any]:
        keeper, shown, judged, now = self.pipeline.keeper, self.shown, self.judged, time.monotonic()
        at, latency_s = np.reshape([timed for timed in self.timed.copy() if timed[0] > now - WINDOW_S], (-1, 2)).T
        p50, p99 = (1e3 * np.percentile(latency_s, (50, 99))).round(1).tolist() if len(at) else (None, None)
        return {
            "run": self.pipeline.run,
            "model": keeper.engine.backend.digest,
            "backend": keeper.engine.backend.name,
            "frames": {"in": self.pipeline.taken, **self.pipeline.counts},
            "frames_per_s": round(float((len(at) - 1) / np.ptp(at)), 1) if len(at) > 1 and np.ptp(at) else 0,
            "latency_ms": {"p50": p50, "p99": p99},
            "image": shown and {"frame": shown.number, "age_s": round(now - shown.arrived, 3)},
            "latest": judged and judged.line(),
            "disk_fault": self.writer.fault or None,
            "weights": keeper.account(keeper.probe),
        }
