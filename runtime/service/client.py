"""A client of the service. It goes straight to the address that it is given: through no proxy, after no redirect."""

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
    """Nothing answered, or the answer broke off."""


class Client:
    """`certificate` is the service's own, or that of whoever signed it. Threads may share a client."""

    def __init__(
        self, url: str = DEFAULT_URL, token: str | None = None, certificate: str | PathLike[str] | None = None
    ) -> None:
        with reading(Path(url), "an address", f"Pass the one that `usct-edge run` printed, such as {DEFAULT_URL}."):
            self.url, self.address = url, urlsplit(url)
            if self.address.scheme not in ("http", "https") or not self.address.hostname or self.address.port == 0:
                raise ValueError("it starts with neither http:// nor https://")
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
    ) -> tuple[NDArray[Any], dict[str, Any]]:
        """The result, and its line of the log. Raises FrameError, with the reason, if it is rejected or dropped."""
        spacing = pixel_mm and "{:f},{:f}".format(*pixel_mm)
        parts = npy.parts(np.asarray(frame))
        with self._asked("POST", "/frames", parts, probe=probe, pixel_mm=spacing, recorded=int(recorded)) as answer:
            return _array(answer), json.loads(answer.headers[RESULT_HEADER])

    def status(self) -> dict[str, Any]:
        return self._json("GET", "/status")

    def recent(self, probe: str) -> list[NDArray[Any]]:
        with self._asked("GET", "/recent", probe=probe) as answer:
            return [_array(answer) for _ in iter(lambda: answer.length, 0)]

    def offer(self, update: bytes) -> dict[str, Any]:
        """Raises CheckError, with the reason, if it is refused."""
        return self._json("POST", "/updates", [update])

    def roll_back(self, probe: str | None = None) -> dict[str, Any]:
        return self._json("POST", "/rollback", probe=probe)

    def resume(self, probe: str | None = None) -> dict[str, Any]:
        return self._json("POST", "/resume", probe=probe)

    def _json(self, method: str, path: str, body: Sequence[Any] = (), **query: Any) -> Any:
        with self._asked(method, path, body, **query) as answer:
            return msgspec.json.decode(answer.read())

    @contextmanager
    def _asked(self, method: str, path: str, body: Sequence[Any] = (), **query: Any) -> Iterator[Any]:
        host, port = str(self.address.hostname), self.address.port
        if self.tls is None:
            connection = http.client.HTTPConnection(host, port, TIMEOUT_S)
        else:
            connection = http.client.HTTPSConnection(host, port, timeout=TIMEOUT_S, context=self.tls)
        given = urlencode({name: value for name, value in query.items() if value is not None})
        headers = self.headers | {"Content-Length": str(sum(map(len, body)))}
        try:
            with closing(connection):
                connection.request(method, f"{self.address.path.rstrip('/')}{path}?{given}", body, headers)
                if (answer := connection.getresponse()).status != 200:
                    raise _refusal(answer.status, msgspec.json.decode(answer.read(), type=dict))
                yield answer
        except ssl.SSLCertVerificationError as error:
            raise UsctError(f"{self.url} is not trusted: {error.verify_message}. Pass its certificate.") from error
        except (OSError, http.client.HTTPException, msgspec.DecodeError) as error:
            raise Unreachable(
                f"No usct-edge service answers at {self.url} ({error}). Start `usct-edge run`, or check the address "
                "and whether it is https."
            ) from error


def _array(answer: http.client.HTTPResponse) -> NDArray[Any]:
    try:
        return npy.read_values(answer, npy.frame_header(answer))
    except FrameError as error:
        raise http.client.HTTPException("its answer broke off") from error


def _refusal(status: int, said: dict[str, Any]) -> UsctError:
    if "reason" in said:
        remedy = said["remedy"] or ""
        return FrameError(Code(said["fault"]), said["reason"].removesuffix(remedy).strip(), remedy, said["health"])
    if status == 401:
        return UsctError("The service refused the token, or was given none. Use the one that it was started with.")
    return (UsctError if status in (403, 404) else CheckError)(said.get("error", f"HTTP status {status}"))
