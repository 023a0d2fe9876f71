"""POST /frames: one frame in, its result out."""

import asyncio
import io
import json
from collections.abc import Iterable
from itertools import count
from typing import Any

import numpy as np
from aiohttp import web
from numpy.typing import NDArray

from usct_edge.runtime.core.errors import FrameError
from usct_edge.runtime.core.faults import Code, Fault
from usct_edge.runtime.engines.frame import Frame
from usct_edge.runtime.engines.outcome import Dropped, Outcome, Served
from usct_edge.runtime.probes.probe import checked_name
from usct_edge.runtime.readers import npy
from usct_edge.runtime.service import RESULT_HEADER
from usct_edge.runtime.service.guard import as_json, refusal
from usct_edge.runtime.stream.labels import Labels, read_spacing
from usct_edge.runtime.stream.pipeline import Closed, Pipeline
from usct_edge.runtime.writers.formats import FileFormat

SOURCE = "http"
PARAMETERS = "probe", "pixel_mm", "format", "recorded"
MAX_IN_FLIGHT = 8  # frames, counted from the request's first byte to the response's last
CLIENT_TIMEOUT_S = 10.0  # for a client that neither sends nor reads
SLICE_BYTES = 1 << 20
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

    async def post(self, request: web.Request) -> web.StreamResponse:
        """Answer with the result in the format that was asked for, or else with the frame's line of the log."""
        self.in_flight += 1
        try:
            frame = await self._frame(request, next(self.numbers))
            queued = await asyncio.to_thread(self.pipeline.submit, frame)
            outcome = await asyncio.shield(asyncio.wrap_future(queued))
            if isinstance(outcome, Served):
                return await self._answer(outcome, request)
            return as_json(outcome.line(), _http_status(outcome))
        except Closed as error:
            return refusal(503, str(error))
        finally:
            self.in_flight -= 1

    async def _frame(self, request: web.Request, index: int) -> Frame:
        """Return the request's frame. If the request is refused, the frame has a fault and no samples."""
        query = request.query
        probe = self.labels.probe
        fault = None
        samples: NDArray[Any] = np.empty(0)
        try:
            probe = checked_name(query.get("probe")) or probe
            pixel_mm = read_spacing(query["pixel_mm"]) if "pixel_mm" in query else self.labels.pixel_mm
            self._require_acceptable(request)
            samples = npy.array_in(await _read_body(request))
        except FrameError as error:
            fault = error.fault
            pixel_mm = None
        if len(samples) == 1 and self.model.is_stack(samples.shape, samples.dtype):
            samples = samples[0]
        is_live = query.get("recorded") != "1"
        frame = Frame(SOURCE, index, samples, is_timed_on_entry=True, is_live=is_live, fault=fault)
        return Labels(probe, pixel_mm, self.labels.regions).label(frame)

    def _require_acceptable(self, request: web.Request) -> None:
        """Raise FrameError for whatever can be refused before the body is read."""
        query = request.query
        if unknown := query.keys() - PARAMETERS:
            problem = f"There is no parameter {min(unknown)[:40]!r}."
            raise FrameError(Code.BAD_REQUEST, problem, f"Choose from: {', '.join(PARAMETERS)}.")
        if (name := query.get("format", "npy")) in self.formats:
            self.model.require_formats({name: self.formats[name]})
        elif name != "json":
            problem = f"There is no format {name[:40]!r}."
            raise FrameError(Code.BAD_REQUEST, problem, f"Choose from: {', '.join(self.formats)}, json.")
        if query.get("recorded", "0") not in ("0", "1"):
            raise FrameError(Code.BAD_REQUEST, "The parameter recorded is 0 or 1.")
        if (size := request.content_length) and size > npy.MAX_BYTES:
            raise npy.too_large(size)
        if self.in_flight > MAX_IN_FLIGHT:
            raise FrameError(*BUSY)

    async def _answer(self, served: Served, request: web.Request) -> web.StreamResponse:
        if (name := request.query.get("format", "npy")) == "json":
            return as_json(served.line())
        if name == "npy":
            parts = npy.parts(served.result.array)
        else:
            kind = self.formats[name]
            await asyncio.to_thread(kind.load(), stream := io.BytesIO(), kind.subject(served))
            parts = [stream.getbuffer()]
        return await send_buffers(request, parts, {RESULT_HEADER: json.dumps(served.line())})


def _http_status(outcome: Outcome) -> int:
    if fault := outcome.frame.fault:  # The request itself was refused.
        return {Code.TOO_LARGE: 413, Code.BUSY: 429}.get(fault.code, 422)
    return 503 if isinstance(outcome, Dropped) else 422


async def _read_body(request: web.Request) -> NDArray[np.uint8]:
    # Untouched pages use no memory, so a body of unknown length gets a buffer of the maximum size.
    content = np.empty(request.content_length or npy.MAX_BYTES, np.uint8)
    filled = 0
    memory = content.data
    try:
        while not request.content.at_eof():
            chunk, _ = await asyncio.wait_for(request.content.readchunk(), CLIENT_TIMEOUT_S)
            if filled + len(chunk) > len(content):
                raise npy.too_large(filled + len(chunk))
            memory[filled : (filled := filled + len(chunk))] = chunk
    except (OSError, asyncio.TimeoutError, web.RequestPayloadError) as error:
        raise FrameError(
            Code.UNREADABLE, f"The client left, or sent nothing for {CLIENT_TIMEOUT_S:g} s, after {filled:,} bytes."
        ) from error
    return content[:filled]


async def send_buffers(
    request: web.Request, parts: Iterable[memoryview], headers: dict[str, str]
) -> web.StreamResponse:
    """Send buffers as one binary response, and disconnect a client that stops reading.

    The data is written in slices, because whatever the socket does not accept at once is copied.
    """
    response = web.StreamResponse(headers=headers)
    parts = list(parts)
    response.content_type = "application/octet-stream"
    response.content_length = sum(map(len, parts))
    await response.prepare(request)
    try:
        for part in parts:
            for start in range(0, len(part), SLICE_BYTES):
                await asyncio.wait_for(response.write(part[start : start + SLICE_BYTES]), CLIENT_TIMEOUT_S)
    except asyncio.TimeoutError:
        if request.transport is not None:
            request.transport.abort()
    return response
