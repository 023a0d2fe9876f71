"""The service's listening socket, bearer token and TLS settings."""

import ipaddress
import os
import socket
import ssl
from dataclasses import dataclass
from pathlib import Path

from usct_edge.runtime.core.errors import UsctError, reading

TOKEN_VARIABLE = "USCT_EDGE_TOKEN"
SHORTEST_TOKEN = 16
MAKE_TOKEN = "python -c 'import secrets; print(secrets.token_urlsafe())' > token.txt"


def read_token(path: Path | None) -> str | None:
    """Return the token from the file or, with no file, from the environment. Return None if neither is given.

    The token is never a command-line argument, because any user's `ps` would show it.
    """
    if path is None:
        token = os.environ.get(TOKEN_VARIABLE, "").strip()
        if not token:
            return None
    else:
        with reading(path, "a token", "Save it as UTF-8."):
            token = path.read_text(encoding="utf-8-sig").strip()
    return checked_token(token, str(path or TOKEN_VARIABLE))


def checked_token(text: str, origin: str) -> str:
    """Return the token without surrounding whitespace. Raises UsctError, naming its `origin`, if it is invalid."""
    if len(token := text.strip()) < SHORTEST_TOKEN or not all("!" <= character <= "~" for character in token):
        raise UsctError(
            f"A token is one word of at least {SHORTEST_TOKEN} ASCII characters, unlike that in {origin}. "
            f"Make one with: {MAKE_TOKEN}"
        )
    return token


def is_loopback(host: str) -> bool:
    """Return whether `host` is a loopback address or localhost."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def listening(host: str, port: int, option: str) -> socket.socket:
    """Return a listening TCP socket. `option` is the command-line option that the error message names."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        raise UsctError(
            f"Cannot listen on port {port} of {host}: {str(error.strerror).partition(' (while')[0]}. If another "
            f"program has the port, stop it or choose another {option}."
        ) from error


@dataclass
class Access:
    """The service's listening socket, with its optional token and TLS context."""

    socket: socket.socket
    token: str | None = None
    tls: ssl.SSLContext | None = None

    @classmethod
    def open(
        cls, host: str, port: int, token: str | None = None, certificate: Path | None = None, key: Path | None = None
    ) -> "Access":
        """Validate the settings, and start listening. A host that is not loopback requires a token."""
        if token is None and not is_loopback(host):
            raise UsctError(
                f"Other machines could reach --host {host!r}, so it needs a token, in --token-file or "
                f"{TOKEN_VARIABLE}. Make one with: {MAKE_TOKEN}"
            )
        tls = None
        if certificate is not None:
            tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            with reading(
                certificate, f"a certificate with its key in {key or certificate}", "Both are PEM, with no password."
            ):
                tls.load_cert_chain(certificate, key, password="")
        elif key is not None:
            raise UsctError("--tls-key needs its certificate. Pass --tls-cert too.")
        return cls(listening(host, port, "--port"), token, tls)

    @property
    def is_exposed(self) -> bool:
        """Whether other machines can reach the service with no encryption."""
        return self.tls is None and not is_loopback(self.socket.getsockname()[0])

    @property
    def url(self) -> str:
        """The service's URL. It uses the machine's host name if the socket listens on all addresses."""
        host, port = self.socket.getsockname()[:2]
        if ipaddress.ip_address(host).is_unspecified:
            host = socket.gethostname()
        return f"{'https' if self.tls else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
