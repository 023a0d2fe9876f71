"""The forms that a result can take. Each one's module is imported only when it is asked for."""

from collections.abc import Mapping
from pkgutil import resolve_name
from typing import Any, NamedTuple

from usct_edge.runtime.errors import UsctError


class Format(NamedTuple):
    ending: str
    writer: str  # module:name of a function of (stream, job) or, for a clip, of a `Clip`
    is_clip: bool = False
    holds_uncertainty: bool = False  # in place of the result itself

    def for_uncertainty(self) -> "Format":
        return self._replace(ending=f".uncertainty{self.ending}", holds_uncertainty=True)

    def load(self) -> Any:
        return resolve_name(self.writer)


# Those of every model. An engine adds its `own_formats`.
SHARED = {
    "npy": Format(".npy", "usct_edge.runtime.formats.array:write"),
    "png": Format(".png", "usct_edge.runtime.formats.picture:write"),
    "dicom": Format(".dcm", "usct_edge.runtime.formats.dicom:write"),
    "nifti": Format(".nii", "usct_edge.runtime.formats.nifti:write"),
    "movie": Format(".mp4", "usct_edge.runtime.formats.movie:Movie", is_clip=True),
}


def chosen(names: str, formats: Mapping[str, Format]) -> dict[str, Format]:
    """From names with commas between. Each is loaded, so that a missing library stops a run before it starts."""
    wanted = [name for name in (name.strip().lower() for name in names.split(",")) if name != "none"]
    if unknown := [name for name in wanted if name not in formats]:
        raise UsctError(f"There is no format named {unknown[0]!r}. Choose from: {', '.join(formats)}, none.")
    for name in wanted:
        formats[name].load()
    return {name: formats[name] for name in wanted}
