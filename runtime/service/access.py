"""Where a service listens, and what a client needs to reach it."""

import ipaddress
import os
import socket
import ssl
from dataclasses import dataclass
from pathlib import Path

from usct_edge.runtime.core.errors import UsctError, reading

TOKEN_VARIABLE, SHORTEST_TOKEN = "USCT_EDGE_TOKEN", 16
MAKE_TOKEN = "python -c 'import secrets; print(secrets.token_urlsafe())' > token.txt"


def read_token(path: Path | None) -> str | None:
    """From the file, or else the environment. It is never an argument, which any user's `ps` would show."""
    if path is None:
        token = os.environ.get(TOKEN_VARIABLE, "").strip()
        if not token:
            return None
    else:
        with reading(path, "a token", "Save it as UTF-8."):
            token = path.read_text(encoding="utf-8-sig").strip()
    return checked_token(token, str(path or TOKEN_VARIABLE))


def checked_token(text: str, origin: str) -> str:
    if len(token := text.strip()) < SHORTEST_TOKEN or not all("!" <= character <= "~" for character in token):
        raise UsctError(
            f"A token is one word of at least {SHORTEST_TOKEN} ASCII characters, unlike that in {origin}. "
            f"Make one with: {MAKE_TOKEN}"
        )
    return token


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def listening(host: str, port: int, option: str) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise UsctError(
            f"Cannot listen on port {port} of {host}: {str(error.strerror).partition(' (while')[0]}. If another "
            f"program has the port, stop it or choose another {option}."
        ) from error


@dataclass
class Access:
    socket: socket.socket
    token: str | None = None
    tls: ssl.SSLContext | None = None

    @classmethod
    def open(
        cls, host: str, port: int, token: str | None = None, certificate: Path | None = None, key: Path | None = None
    ) -> "Access":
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
        host, port = self.socket.getsockname()[:2]
        if ipaddress.ip_address(host).is_unspecified:
            host = socket.gethostname()
        return f"{'https' if self.tls else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
