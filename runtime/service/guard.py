"""Authentication, origin checks and concurrency limits for every request."""

import hmac
from collections import Counter

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from usct_edge.runtime.core.errors import UsctError
from usct_edge.runtime.probes.store import StoreError
from usct_edge.runtime.service.access import is_loopback
from usct_edge.runtime.service.connections import MAX_CONNECTIONS
from usct_edge.runtime.service.transfer import Answer, refusal

CONSOLE = "/", "/console.js", "/drawing.js", "/console.css"
PUBLIC = *CONSOLE, "/ready"  # These paths need no token, as they reveal nothing about frames or probes.
# These limit the handlers that run at once. Stalled uploads must not reach a limit, so the two handlers that read
# a body have a high one here, and apply their own once the body has arrived.
DEFAULT_CONCURRENCY = 16
CONCURRENCY_BY_PATH = {"/recent": 2, "/test-frame": 2, "/updates": 2 * MAX_CONNECTIONS, "/frames": 2 * MAX_CONNECTIONS}
HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; form-action 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def guard(token: str | None) -> Middleware:
    """Return the middleware that checks access, limits concurrency, and turns a UsctError into an error response."""
    in_flight: Counter[str] = Counter()

    @web.middleware
    async def guarded(request: web.Request, handler: Handler) -> web.StreamResponse:
        if (refused := _access_refusal(request, token)) is not None:
            return refused
        if (unknown := request.match_info.http_exception) is not None:
            return refusal(unknown.status, f"{unknown.reason}. docs/service.md lists the requests.")
        if in_flight[request.path] >= (limit := CONCURRENCY_BY_PATH.get(request.path, DEFAULT_CONCURRENCY)):
            return refusal(429, f"The limit is {limit} such requests at once. Wait for an answer first.")
        in_flight[request.path] += 1
        try:
            return await handler(request)
        except UsctError as error:
            return refusal(507 if isinstance(error, StoreError) else 422, str(error))
        finally:
            in_flight[request.path] -= 1

    return guarded


async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
    """Add the security and no-cache headers to a response."""
    response.headers.update(HEADERS)


def _access_refusal(request: web.Request, token: str | None) -> Answer | None:
    # With no token, the Host header is the only defence against DNS rebinding.
    if token is None and not is_loopback(_host_name(request.host)):
        return refusal(403, "This service answers only to localhost and loopback addresses. Use one, or set a token.")
    # Browsers set these two headers, and no page can change them. Following a link to the console is harmless.
    is_same_origin = request.headers.get("Origin", f"//{request.host}").partition("//")[2] == request.host
    if request.path != "/" and not (
        is_same_origin and request.headers.get("Sec-Fetch-Site", "none") in ("none", "same-origin")
    ):
        return refusal(403, "Other web pages may not use this service.")
    authorization = request.headers.get("Authorization", "").encode(errors="replace")
    if token and request.path not in PUBLIC and not hmac.compare_digest(authorization, f"Bearer {token}".encode()):
        response = refusal(401, "The token is missing or wrong. Send the header Authorization: Bearer TOKEN.")
        response.headers["WWW-Authenticate"] = "Bearer"
        return response
    return None


def _host_name(host: str) -> str:
    return host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
