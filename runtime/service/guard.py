"""Who may ask, and how much at once. Every request passes through here."""

import hmac
from collections import Counter

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from usct_edge.runtime.core.errors import UsctError
from usct_edge.runtime.probes.store import StoreError
from usct_edge.runtime.service.access import is_loopback

CONSOLE = "/", "/console.js", "/drawing.js", "/console.css"
PUBLIC = *CONSOLE, "/ready"  # These say nothing of frames or probes.
# Requests at once. Frames have their own limit, as each one that is turned away must be logged.
MOST_AT_ONCE, AT_ONCE = 16, {"/updates": 1, "/recent": 2, "/frames": 256}
HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; form-action 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def as_json(content: object, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(content), status=status, content_type="application/json")


def refusal(status: int, message: str) -> web.Response:
    return as_json({"error": message}, status)


def guard(token: str | None) -> Middleware:
    busy: Counter[str] = Counter()

    @web.middleware
    async def guarded(request: web.Request, handler: Handler) -> web.StreamResponse:
        if (refused := _refused(request, token)) is not None:
            return refused
        if (unknown := request.match_info.http_exception) is not None:
            return refusal(unknown.status, f"{unknown.reason}. docs/service.md lists the requests.")
        if busy[request.path] >= (most := AT_ONCE.get(request.path, MOST_AT_ONCE)):
            return refusal(429, f"The limit is {most} such requests at once. Wait for an answer first.")
        busy[request.path] += 1
        try:
            return await handler(request)
        except UsctError as error:
            return refusal(507 if isinstance(error, StoreError) else 422, str(error))
        except ConnectionError:
            return web.Response(status=400)  # for nobody: the client has gone
        finally:
            busy[request.path] -= 1

    return guarded


async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(HEADERS)


def _refused(request: web.Request, token: str | None) -> web.Response | None:
    # With no token, the name is all that tells us from a site whose own name has been pointed at this machine.
    if token is None and not is_loopback(_host_name(request.host)):
        return refusal(403, "This service answers only to localhost and loopback addresses. Use one, or set a token.")
    # Browsers set these two, and no page can change them. Following a link to the console is harmless.
    own = request.headers.get("Origin", f"//{request.host}").partition("//")[2] == request.host
    if request.path != "/" and not (own and request.headers.get("Sec-Fetch-Site", "none") in ("none", "same-origin")):
        return refusal(403, "Other web pages may not use this service.")
    given = request.headers.get("Authorization", "").encode(errors="replace")
    if token and request.path not in PUBLIC and not hmac.compare_digest(given, f"Bearer {token}".encode()):
        response = refusal(401, "The token is missing or wrong. Send the header Authorization: Bearer TOKEN.")
        response.headers["WWW-Authenticate"] = "Bearer"
        return response
    return None


def _host_name(host: str) -> str:
    return host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
