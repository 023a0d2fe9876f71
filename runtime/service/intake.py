"""POST /frames: one frame in, its result out."""

import asyncio
import io
import json
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np
from aiohttp import web
from numpy.typing import NDArray

from usct_edge.runtime.core.errors import FrameError
from usct_edge.runtime.core.faults import Code, Fault
from usct_edge.runtime.engines import examination
from usct_edge.runtime.engines.frame import Frame
from usct_edge.runtime.engines.outcome import Dropped, Outcome, Served
from usct_edge.runtime.probes.probe import checked_name
from usct_edge.runtime.readers import npy
from usct_edge.runtime.service import RESULT_HEADER
from usct_edge.runtime.service.transfer import Answer, CutShort, TooLarge, as_json, read_body, refusal
from usct_edge.runtime.stream.labels import Labels, read_spacing
from usct_edge.runtime.stream.pipeline import Closed, Pipeline
from usct_edge.runtime.writers.formats import FileFormat

SOURCE = "http"
PARAMETERS = "probe", "pixel_mm", "format", "recorded", *examination.FIELDS
MAX_IN_FLIGHT = 8  # frames, each counted from its last byte until its answer is ready, so no client can prolong that
BUSY = Fault(Code.BUSY, f"The limit is {MAX_IN_FLIGHT} frames at once.", "Wait for a result before sending more.")


class Intake:
    """The handler of POST /frames. It submits each request's frame to the pipeline, and responds with the outcome."""

    def __init__(self, pipeline: Pipeline, labels: Labels) -> None:
        self.pipeline = pipeline
        self.labels = labels
        self.model = pipeline.roster.model
        self.formats = {name: kind for name, kind in self.model.formats().items() if isinstance(kind, FileFormat)}
        self.numbers = count()
        self.in_flight = 0

    async def post(self, request: web.Request) -> Answer:
        """Answer with the result in the format that was asked for, or else with the frame's line of the log."""
        frame = await self._frame(request, next(self.numbers))
        if frame.fault is None and self.in_flight >= MAX_IN_FLIGHT:
            frame = replace(frame.without_samples(), fault=BUSY)
        places = int(frame.fault is None)
        self.in_flight += places
        try:
            queued = await asyncio.to_thread(self.pipeline.submit, frame)
            outcome = await asyncio.shield(asyncio.wrap_future(queued))
            if isinstance(outcome, Served):
                return await self._answer(outcome, request)
            return as_json(outcome.line(), _http_status(outcome))
        except Closed as error:
            return refusal(503, str(error))
        finally:
            self.in_flight -= places

    async def _frame(self, request: web.Request, index: int) -> Frame:
        """Return the request's frame. If the request is refused, the frame has a fault and no samples."""
        query = request.query
        probe = self.labels.probe
        fault = named = None
        samples: NDArray[Any] = np.empty(0)
        try:
            probe = checked_name(query.get("probe")) or probe
            pixel_mm = read_spacing(query["pixel_mm"]) if "pixel_mm" in query else self.labels.pixel_mm
            self._require_acceptable(request)
            named = self.labels.examinations.named(examination.Identity.checked(query))
            samples = await _read_samples(request)
        except FrameError as error:
            fault = error.fault
            pixel_mm = None
        if len(samples) == 1 and self.model.is_stack(samples.shape, samples.dtype):
            samples = samples[0]
        is_live = query.get("recorded") != "1"
        frame = Frame(SOURCE, index, samples, examination=named, is_timed_on_entry=True, is_live=is_live, fault=fault)
        return replace(self.labels, probe=probe, pixel_mm=pixel_mm).label(frame)

    def _require_acceptable(self, request: web.Request) -> None:
        """Raise FrameError for whatever can be refused before the body is read."""
        query = request.query
        require_known(request, PARAMETERS)
        if (name := query.get("format", "npy")) in self.formats:
            self.model.require_formats({name: self.formats[name]})
        elif name != "json":
            problem = f"There is no format {name[:40]!r}."
            raise FrameError(Code.BAD_REQUEST, problem, f"Choose from: {', '.join(self.formats)}, json.")
        if query.get("recorded", "0") not in ("0", "1"):
            raise FrameError(Code.BAD_REQUEST, "The parameter recorded is 0 or 1.")

    async def _answer(self, served: Served, request: web.Request) -> Answer:
        if (name := request.query.get("format", "npy")) == "json":
            return as_json(served.line())
        if name == "npy":
            parts = npy.parts(served.result.array)
        else:
            kind = self.formats[name]
            await asyncio.to_thread(kind.load(), stream := io.BytesIO(), kind.subject(served))
            parts = [stream.getbuffer()]
        return Answer(parts, headers={RESULT_HEADER: json.dumps(served.line())})


def require_known(request: web.Request, parameters: tuple[str, ...]) -> None:
    """Raise FrameError if the request has a parameter that is not among `parameters`."""
    if unknown := request.query.keys() - parameters:
        problem = f"There is no parameter {min(unknown)[:40]!r}."
        if "patient" in request.query_string.lower():  # After an unescaped &, the name is part of a patient's.
            problem = "A parameter is unknown, or a value is not URL-encoded."
        raise FrameError(Code.BAD_REQUEST, problem, f"Choose from: {', '.join(parameters)}.")


def _http_status(outcome: Outcome) -> int:
    if fault := outcome.frame.fault:  # The request itself was refused.
        return {Code.TOO_LARGE: 413, Code.BUSY: 429}.get(fault.code, 422)
    return 503 if isinstance(outcome, Dropped) else 422


async def _read_samples(request: web.Request) -> NDArray[Any]:
    try:
        return npy.array_in(await read_body(request, npy.MAX_BYTES))
    except TooLarge as error:
        raise npy.too_large(error.size) from error
    except CutShort as error:
        raise FrameError(Code.UNREADABLE, str(error), "Send the frame again.") from error
