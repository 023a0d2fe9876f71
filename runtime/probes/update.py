"""The format in which a weight update is sent and stored: data-only JSON, identified by its SHA-256."""

from typing import Any

import msgspec

from usct_edge.runtime.core.errors import CheckError
from usct_edge.runtime.core.manifest import Tensor, Versioned, sha256
from usct_edge.runtime.probes.acquisition import UNRECORDED

FORMAT_VERSION = 2
MAX_BYTES = 1_000_000


class UpdateError(CheckError):
    """An update was refused, and nothing has changed."""


class Update(msgspec.Struct, frozen=True):
    """New adaptable weights for one probe and acquisition, with the data needed to verify them."""

    probe: str
    base_sha256: str  # as in the manifest of the model that it was fitted with
    parent: str  # the SHA-256 of the active weights that this update outperformed
    adaptable: dict[str, Tensor]
    answer: dict[str, bytes]  # the trainer's outputs for the test frame, as `selftest.record` stores them
    provenance: dict[str, Any]
    acquisition: str = UNRECORDED  # of the frames that it was fitted to; format 1 did not record it
    acquisition_since: int | None = None  # as in the probe's status before those frames were fetched


class _Sealed(Versioned):
    sha256: str
    update: msgspec.Raw


def sealed(update: Update) -> bytes:
    """Serialise an update as JSON, in an envelope that holds the format version and the update's SHA-256."""
    body = msgspec.json.encode(update)
    return msgspec.json.encode(_Sealed(FORMAT_VERSION, sha256(body), msgspec.Raw(body)))


def unsealed(content: bytes) -> tuple[str, Update]:
    """Return the update's SHA-256 and the update. Raises UpdateError if it is damaged or from a later release."""
    try:
        envelope = msgspec.json.decode(content, type=_Sealed)
        if envelope.format_version > FORMAT_VERSION:
            raise UpdateError(
                f"The update is of a later release (format {envelope.format_version}). Upgrade usct-edge."
            )
        if sha256(bytes(envelope.update)) != envelope.sha256:
            raise UpdateError("The update does not match its hash, so it was damaged on the way. Send it again.")
        return envelope.sha256, msgspec.json.decode(envelope.update, type=Update)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise UpdateError(f"The update is cut short, or is not an update ({error}). Send it again.") from error
