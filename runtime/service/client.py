"""A client of the service. It connects directly to the given address, uses no proxy and follows no redirect."""

import http.client
import json
import ssl
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from os import PathLike
from pathlib import Path
from typing import Any
from urllib.parse import urlencode, urlsplit

import msgspec
import numpy as np
from numpy.typing import ArrayLike, NDArray

from usct_edge.runtime.core.errors import CheckError, FrameError, UsctError, reading
from usct_edge.runtime.core.faults import Code
from usct_edge.runtime.readers import npy
from usct_edge.runtime.service import DEFAULT_URL, RESULT_HEADER
from usct_edge.runtime.service.access import checked_token

TIMEOUT_S = 60


class Unreachable(UsctError):
    """The service did not answer, or its response was incomplete."""


class Client:
    """A thread-safe client of a running service. `certificate` is a PEM file of the service or of its signing CA."""

    def __init__(
        self, url: str = DEFAULT_URL, token: str | None = None, certificate: str | PathLike[str] | None = None
    ) -> None:
        with reading(Path(url), "an address", f"Pass the one that `usct-edge run` printed, such as {DEFAULT_URL}."):
            self.url = url
            self.address = urlsplit(url)
            if self.address.scheme not in ("http", "https") or not self.address.hostname or self.address.port == 0:
                raise ValueError("it is not http:// or https:// with a host, and any port but 0")
        self.headers = {"Authorization": f"Bearer {checked_token(token, 'the call')}"} if token else {}
        self.tls = None
        if self.address.scheme == "https":
            with reading(Path(certificate or ""), "a certificate", "Pass a PEM file."):
                self.tls = ssl.create_default_context(cafile=certificate)

    def __call__(
        self,
        frame: ArrayLike,
        probe: str | None = None,
        pixel_mm: tuple[float, float] | None = None,
        recorded: bool = False,
        *,
        patient_id: str | None = None,
        patient_name: str | None = None,
        study_id: str | None = None,
    ) -> tuple[NDArray[Any], dict[str, Any]]:
        """Send one frame, and return the result's array and the frame's log line.

        `pixel_mm` is the (row, column) spacing. A `recorded` frame waits in the queue, and no newer frame replaces it.
        A frame that names no patient belongs to the patient of the service's current examination.
        Raises FrameError, with the reason, if the frame is rejected or dropped.
        """
        spacing = pixel_mm and "{:f},{:f}".format(*pixel_mm)
        parts = npy.parts(np.asarray(frame))
        query = {"probe": probe, "pixel_mm": spacing, "recorded": int(recorded)}
        query |= {"patient_id": patient_id, "patient_name": patient_name, "study_id": study_id}
        with self._request("POST", "/frames", parts, **query) as response:
            return _read_array(response), json.loads(response.headers[RESULT_HEADER])

    def start_examination(
        self, patient_id: str | None = None, patient_name: str | None = None, study_id: str | None = None
    ) -> dict[str, Any]:
        """Start a new examination, and return its patient, study and start time. Raises CheckError if it is refused."""
        return self._json("POST", "/examination", patient_id=patient_id, patient_name=patient_name, study_id=study_id)

    def status(self) -> dict[str, Any]:
        """Return the service's status: frame counts, frame rate, latency, the latest log line and the weights."""
        return self._json("GET", "/status")

    def recent(self, probe: str) -> list[NDArray[Any]]:
        """Return a probe's recent frames as the network saw them, the oldest first."""
        with self._request("GET", "/recent", probe=probe) as response:
            return [_read_array(response) for _ in iter(lambda: response.length, 0)]

    def test_frame(self) -> NDArray[np.float32]:
        """Return the frame to which an update must hold its trainer's answer."""
        with self._request("GET", "/test-frame") as response:
            return _read_array(response)

    def offer(self, update: bytes) -> dict[str, Any]:
        """Send a serialised update, and return its probe's weight status. Raises CheckError if it is refused."""
        return self._json("POST", "/updates", [update])

    def roll_back(self, probe: str | None = None) -> dict[str, Any]:
        """Roll back a probe's weights, put its updates on hold, and return its weight status.

        The default is the probe that was used last.
        """
        return self._json("POST", "/rollback", probe=probe)

    def resume(self, probe: str | None = None) -> dict[str, Any]:
        """End the hold on a probe's updates, and return its weight status.

        The default is the probe that was used last.
        """
        return self._json("POST", "/resume", probe=probe)

    def _json(self, method: str, path: str, body: Sequence[Any] = (), **query: Any) -> Any:
        with self._request(method, path, body, **query) as response:
            return msgspec.json.decode(response.read())

    @contextmanager
    def _request(self, method: str, path: str, body: Sequence[Any] = (), **query: Any) -> Iterator[Any]:
        host = str(self.address.hostname)
        port = self.address.port
        if self.tls is None:
            connection = http.client.HTTPConnection(host, port, TIMEOUT_S)
        else:
            connection = http.client.HTTPSConnection(host, port, timeout=TIMEOUT_S, context=self.tls)
        query_string = urlencode({name: value for name, value in query.items() if value is not None})
        headers = self.headers | {"Content-Length": str(sum(map(len, body)))}
        try:
            with closing(connection):
                connection.request(method, f"{self.address.path.rstrip('/')}{path}?{query_string}", body, headers)
                if (response := connection.getresponse()).status != 200:
                    raise _refusal(response.status, msgspec.json.decode(response.read(), type=dict))
                yield response
        except ssl.SSLCertVerificationError as error:
            raise UsctError(f"{self.url} is not trusted: {error.verify_message}. Pass its certificate.") from error
        except (OSError, http.client.HTTPException, msgspec.DecodeError) as error:
            raise Unreachable(
                f"No usct-edge service answers at {self.url} ({error}). Start `usct-edge run`, or check the address "
                "and whether it is https."
            ) from error


def _read_array(response: http.client.HTTPResponse) -> NDArray[Any]:
    try:
        return npy.read_values(response, npy.frame_header(response))
    except FrameError as error:
        raise http.client.HTTPException("its answer broke off") from error


def _refusal(status: int, body: dict[str, Any]) -> UsctError:
    if "reason" in body:
        remedy = body["remedy"] or ""
        return FrameError(Code(body["fault"]), body["reason"].removesuffix(remedy).strip(), remedy, body["health"])
    if status == 401:
        return UsctError("The service refused the token, or was given none. Use the one that it was started with.")
    return (UsctError if status in (403, 404) else CheckError)(body.get("error", f"HTTP status {status}"))
