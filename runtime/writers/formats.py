"""The formats that a result can be written in. A format's library is imported only when that format is asked for."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import IO, TypeVar

from usct_edge.runtime.core.errors import UsctError
from usct_edge.runtime.engines.outcome import Served
from usct_edge.runtime.writers import array
from usct_edge.runtime.writers.clip import Clip

Write = Callable[[IO[bytes], Served], None]
AnyFormat = TypeVar("AnyFormat", bound="_Format")


@dataclass(frozen=True, kw_only=True)
class _Format:
    holds_uncertainty: bool = False  # The file holds the uncertainty instead of the result.
    needs_times: bool = False  # The format stores the time between frames.
    ending: str

    def for_uncertainty(self: AnyFormat) -> AnyFormat:
        """Return the same format for a result's uncertainty."""
        return replace(self, ending=f".uncertainty{self.ending}", holds_uncertainty=True)

    def subject(self, served: Served) -> Served:
        """Return the outcome to pass to this format's writer: the frame's result, or its uncertainty."""
        return served.of_uncertainty() if self.holds_uncertainty else served


@dataclass(frozen=True, kw_only=True)
class FileFormat(_Format):
    """A format with one file for each frame. `load` imports its writer."""

    load: Callable[[], Write]


@dataclass(frozen=True, kw_only=True)
class ClipFormat(_Format):
    """A format with many frames in one file. `load` imports its writer."""

    load: Callable[[], type[Clip]]


Format = FileFormat | ClipFormat


def _picture() -> Write:
    from usct_edge.runtime.writers.picture import write

    return write


def _dicom() -> Write:
    from usct_edge.runtime.writers.dicom import write

    return write


def _nifti() -> Write:
    from usct_edge.runtime.writers.nifti import write

    return write


def _movie() -> type[Clip]:
    from usct_edge.runtime.writers.movie import Movie

    return Movie


# The formats of every model. A model adds its `own_formats`.
SHARED: dict[str, Format] = {
    "npy": FileFormat(ending=".npy", load=lambda: array.write),
    "png": FileFormat(ending=".png", load=_picture),
    "dicom": FileFormat(ending=".dcm", load=_dicom),
    "nifti": FileFormat(ending=".nii", load=_nifti),
    "movie": ClipFormat(ending=".mp4", load=_movie),
}


def chosen_formats(names: str, formats: Mapping[str, Format]) -> dict[str, Format]:
    """Return the formats that a comma-separated list names.

    Each is loaded now, so that a missing library stops a run before it starts.
    """
    wanted = [name for name in (name.strip().lower() for name in names.split(",")) if name != "none"]
    if unknown := [name for name in wanted if name not in formats]:
        raise UsctError(f"There is no format named {unknown[0]!r}. Choose from: {', '.join(formats)}, none.")
    for name in wanted:
        formats[name].load()
    return {name: formats[name] for name in wanted}
