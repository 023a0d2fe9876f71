"""POST /frames: one frame in, its result out."""

import asyncio
import io
import json
import time
from collections.abc import Iterable
from itertools import count

import numpy as np
from aiohttp import web
from numpy.typing import NDArray

from usct_edge.runtime import npy
from usct_edge.runtime.errors import FrameError, UsctError
from usct_edge.runtime.job import Job
from usct_edge.runtime.service import RESULT_HEADER
from usct_edge.runtime.service.guard import as_json, refusal
from usct_edge.runtime.stream.labels import Labels, read_spacing
from usct_edge.runtime.stream.pipeline import Closed, Pipeline
from usct_edge.runtime.updates.keeper import checked_name

SOURCE = "http"
PARAMETERS = "probe", "pixel_mm", "format", "recorded"
MOST_IN_HAND = 8  # frames, from their first byte to their result's last
PATIENCE_S = 10.0  # with a client that neither sends nor reads
SLICE_BYTES = 1 << 20


class Intake:
    def __init__(self, pipeline: Pipeline, labels: Labels) -> None:
        self.pipeline, self.labels = pipeline, labels
        self.formats = {name: kind for name, kind in pipeline.keeper.engine.formats().items() if not kind.is_clip}
        self.numbers, self.in_hand = count(), 0

    async def post(self, request: web.Request) -> web.StreamResponse:
        job = Job(SOURCE, next(self.numbers), probe=self.labels.probe, live=True, time_s=time.monotonic())
        self.in_hand += 1
        try:
            status = await self._fill(job, request)
            await asyncio.to_thread(self.pipeline.submit, job)
            await asyncio.shield(asyncio.wrap_future(job.settled))
            if job.status != "ok":
                return as_json(job.line(), status or {"rejected": 422, "dropped": 503}[job.status])
            return await self._answer(job, request)
        except Closed as error:
            return refusal(503, str(error))
        finally:
            self.in_hand -= 1

    async def _fill(self, job: Job, request: web.Request) -> int | None:
        """Give the job its frame, or reject or drop it. Returns the HTTP status, if the cause has one of its own."""
        query = request.query
        try:
            labels = Labels(
                checked_name(query.get("probe")) or self.labels.probe,
                read_spacing(query["pixel_mm"]) if "pixel_mm" in query else self.labels.pixel_mm,
                self.labels.regions,
            )
            job.probe = labels.probe
            if unknown := query.keys() - PARAMETERS:
                raise FrameError(f"There is no parameter {min(unknown)[:40]!r}. Choose from: {', '.join(PARAMETERS)}.")
            if (name := query.get("format", "npy")) != "json" and name not in self.formats:
                raise FrameError(f"There is no format {name[:40]!r}. Choose from: {', '.join(self.formats)}, json.")
            if name != "json":
                self.pipeline.keeper.engine.require_formats({name: self.formats[name]})
            if query.get("recorded", "0") not in ("0", "1"):
                raise FrameError("The parameter recorded is 0 or 1.")
            job.live = query.get("recorded") != "1"
            if (size := request.content_length) and size > npy.MOST_BYTES:
                job.reject(npy.too_large(size))
                return 413
            if self.in_hand > MOST_IN_HAND:
                job.drop(f"The limit is {MOST_IN_HAND} frames at once. Wait for a result before sending more.")
                return 429
            frame = npy.array_in(await _received(request))
            is_one = len(frame) == 1 and self.pipeline.keeper.engine.is_stack(frame.shape, frame.dtype)
            job.frame = frame[0] if is_one else frame
            labels.label(job)
        except UsctError as error:
            job.reject(error)
        job.arrived = time.monotonic()
        return None

    async def _answer(self, job: Job, request: web.Request) -> web.StreamResponse:
        if (name := request.query.get("format", "npy")) == "json":
            return as_json(job.line())
        if name == "npy":
            parts = npy.parts(job.result.array)
        else:
            kind = self.formats[name]
            await asyncio.to_thread(kind.load(), stream := io.BytesIO(), job.as_written_in(kind))
            parts = [stream.getbuffer()]
        return await sent(request, parts, {RESULT_HEADER: json.dumps(job.line())})


async def _received(request: web.Request) -> NDArray[np.uint8]:
    # Pages that are never filled cost nothing, so a body of unknown length is given room for the largest.
    content, filled = np.empty(request.content_length or npy.MOST_BYTES, np.uint8), 0
    memory = content.data
    try:
        while not request.content.at_eof():
            chunk, _ = await asyncio.wait_for(request.content.readchunk(), PATIENCE_S)
            if filled + len(chunk) > len(content):
                raise npy.too_large(filled + len(chunk))
            memory[filled : (filled := filled + len(chunk))] = chunk
    except (OSError, asyncio.TimeoutError, web.RequestPayloadError) as error:
        raise FrameError(f"The client left, or sent nothing for {PATIENCE_S:g} s, after {filled:,} bytes.") from error
    return content[:filled]


async def sent(request: web.Request, parts: Iterable[memoryview], headers: dict[str, str]) -> web.StreamResponse:
    """In slices, as whatever the socket does not take at once is copied."""
    response, parts = web.StreamResponse(headers=headers), list(parts)
    response.content_type, response.content_length = "application/octet-stream", sum(map(len, parts))
    await response.prepare(request)
    try:
        for part in parts:
            for start in range(0, len(part), SLICE_BYTES):
                await asyncio.wait_for(response.write(part[start : start + SLICE_BYTES]), PATIENCE_S)
    except asyncio.TimeoutError:
        if request.transport is not None:
            request.transport.abort()
    return response
