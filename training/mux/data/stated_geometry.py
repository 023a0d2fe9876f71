"""The geometry that a data set's folder states, in its geometry.toml."""

from pathlib import Path

from usct_edge.runtime.core.errors import UsctError
from usct_edge.runtime.models.mux.geometry import Geometry, read_geometry

GEOMETRY_FILE = "geometry.toml"


def geometry_of(data: Path, given: Path | None, otherwise: Geometry | None = None) -> Geometry:
    """Return the first geometry that exists of: the file `given`, the data's own file, `otherwise`, and OpenPros's."""
    path = given or (data / GEOMETRY_FILE if (data / GEOMETRY_FILE).exists() else None)
    return otherwise if path is None and otherwise is not None else read_geometry(path)


def require_geometry(data: Path, geometry: Geometry) -> None:
    """Raise UsctError if the folder `data` has a geometry.toml that disagrees with `geometry`.

    Predicted arrivals may differ by half a period of the pulse, because `geometry` may have been fitted.
    """
    if not (data / GEOMETRY_FILE).exists():
        return
    stored = geometry_of(data, None)
    sizes = [
        (g.frame_shape, g.rows, g.columns, g.pixel_mm, g.rate_mhz, g.pulse_mhz, g.top_probe) for g in (stored, geometry)
    ]
    if sizes[0] != sizes[1] or abs(stored.arrival_us(1500) - geometry.arrival_us(1500)).max() > 0.5 / stored.pulse_mhz:
        raise UsctError(f"{data / GEOMETRY_FILE} is not the model's geometry. Use a model that was trained for it.")
