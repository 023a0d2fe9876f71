"""The service's HTTP routes."""

import asyncio
import logging
from contextlib import suppress
from importlib import resources

import prometheus_client as prometheus
from aiohttp import web

from usct_edge.runtime.core.errors import UsctError
from usct_edge.runtime.engines.examination import FIELDS, Identity
from usct_edge.runtime.probes import update
from usct_edge.runtime.probes.probe import Probe, checked_name
from usct_edge.runtime.readers import npy
from usct_edge.runtime.service.guard import CONSOLE, add_headers, guard
from usct_edge.runtime.service.intake import Intake, require_known
from usct_edge.runtime.service.monitor import Monitor
from usct_edge.runtime.service.transfer import Answer, CutShort, TooLarge, as_json, paced, read_body, refusal
from usct_edge.runtime.service.view import examination_view, view
from usct_edge.runtime.stream.labels import Labels

CONTENT_TYPES = {"html": "text/html", "js": "text/javascript", "css": "text/css"}
LONGEST_VIEW_WAIT_S = 0.3

log = logging.getLogger(__name__)


def application(monitor: Monitor, labels: Labels, token: str | None) -> web.Application:
    """Return the aiohttp application with all routes, behind the access guard."""
    routes = _Routes(monitor, labels)
    intake = Intake(monitor.pipeline, labels)
    app = web.Application(middlewares=[paced, guard(token)])
    app.on_response_prepare.append(add_headers)
    app.add_routes(
        [
            *(web.get(path, _console) for path in CONSOLE),
            *(web.get(f"/{get.__name__}", get) for get in (routes.ready, routes.status, routes.metrics, routes.view)),
            web.get("/recent", routes.recent),
            web.get("/test-frame", routes.test_frame),
            web.post("/frames", intake.post),
            web.post("/examination", routes.examination),
            *(web.post(f"/{post.__name__}", post) for post in (routes.updates, routes.rollback, routes.resume)),
        ]
    )
    return app


async def _console(request: web.Request) -> Answer:
    name = request.path[1:] or "index.html"
    content = resources.files(f"{__package__}.console").joinpath(name).read_bytes()
    return Answer([content], f"{CONTENT_TYPES[name.partition('.')[2]]}; charset=utf-8")


class _Routes:
    """The request handlers. Each method's name is its URL path."""

    def __init__(self, monitor: Monitor, labels: Labels) -> None:
        self.monitor = monitor
        self.roster = monitor.pipeline.roster
        self.examinations = labels.examinations
        self.updating = asyncio.Lock()

    async def ready(self, request: web.Request) -> Answer:
        """Respond with 200, or with 503 once the run is stopping."""
        stopping = self.monitor.pipeline.shutdown.stopping.is_set()
        return as_json({"ready": not stopping}, 503 if stopping else 200)

    async def status(self, request: web.Request) -> Answer:
        """Respond with the monitor's status."""
        return as_json(self.monitor.status())

    async def metrics(self, request: web.Request) -> Answer:
        """Respond with the metrics in Prometheus text format."""
        return Answer([prometheus.generate_latest(self.monitor.registry)], "text/plain; version=0.0.4; charset=utf-8")

    async def view(self, request: web.Request) -> Answer:
        """Respond with the console's data: the status, and a newer image than `has` (RUN/FRAME) if one comes soon."""
        run, _, number = request.query.get("has", "").partition("/")
        client_frame = int(number) if run == str(self.monitor.pipeline.run) and number.isdecimal() else None
        shown = None
        if request.query.get("image") != "0":
            with suppress(asyncio.TimeoutError):
                served = await asyncio.wait_for(self.monitor.other_than(client_frame), LONGEST_VIEW_WAIT_S)
                shown = await asyncio.to_thread(view, served)
        judged = self.monitor.judged
        rows = self.roster.model.element_rows(judged.health) if judged and judged.health else []
        elements = [row._asdict() for row in rows]
        current = examination_view(self.examinations.current)
        return as_json({"view": shown, "elements": elements, "examination": current, **self.monitor.status()})

    async def examination(self, request: web.Request) -> Answer:
        """Start a new examination, for the frames that name no patient of their own, and respond with it."""
        require_known(request, FIELDS)
        self.examinations.start(Identity.checked(request.query))
        return as_json(examination_view(self.examinations.current))

    async def recent(self, request: web.Request) -> Answer:
        """Respond with the samples of a probe's recent frames, as concatenated .npy arrays."""
        recent = (await self._probe(request)).recent()
        return Answer(part for served in recent for part in npy.parts(self.roster.model.trainer_frame(served)))

    async def test_frame(self, request: web.Request) -> Answer:
        """Respond with the frame that an update must answer, as a .npy array."""
        return Answer(npy.parts(await asyncio.to_thread(self.roster.model.trainer_test_frame)))

    async def updates(self, request: web.Request) -> Answer:
        """Put the posted update in service, and respond with its probe's weight status."""
        try:
            content = await read_body(request, update.MAX_BYTES)
            if self.updating.locked():
                return refusal(429, "The limit is one update at a time. Wait for an answer first.")
            async with self.updating:
                probe = await asyncio.to_thread(self.roster.offer, content.tobytes())
        except TooLarge:
            return self._refused(413, f"An update has at most {update.MAX_BYTES:,} bytes.")
        except CutShort as error:  # There is no warning, so that stalled clients cannot fill the terminal.
            self.monitor.updates.labels("refused").inc()
            return refusal(400, str(error))
        except UsctError as error:
            return self._refused(422 if isinstance(error, update.UpdateError) else 507, str(error))
        return self._changed("accepted", probe)

    async def rollback(self, request: web.Request) -> Answer:
        """Roll back a probe's weights, and respond with its weight status."""
        probe = await self._probe(request)
        await asyncio.to_thread(probe.weights.roll_back)
        return self._changed("rolled_back", probe)

    async def resume(self, request: web.Request) -> Answer:
        """End the hold on a probe's updates, and respond with its weight status."""
        probe = await self._probe(request)
        await asyncio.to_thread(probe.weights.resume)
        return as_json(probe.status())

    async def _probe(self, request: web.Request) -> Probe:
        """Return the probe that the request names, or else the one in use. Loading it may read the store."""
        name = checked_name(request.query.get("probe")) or self.roster.last_used.name
        return await asyncio.to_thread(self.roster.named, name)

    def _refused(self, status: int, reason: str) -> Answer:
        self.monitor.updates.labels("refused").inc()
        log.warning("Refused an update. %s", reason)
        return refusal(status, reason)

    def _changed(self, outcome: str, probe: Probe) -> Answer:
        self.monitor.updates.labels(outcome).inc()
        status = probe.status()
        cause = outcome.replace("_", " ")
        log.warning("The probe %r is now on the weights %.12s (%s).", probe.name, status.active, cause)
        return as_json(status)
