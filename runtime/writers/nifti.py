"""An image as NIfTI: float32 in its own unit, with axes (x, z, 1)."""

from typing import IO

import nibabel

from usct_edge.runtime.engines.outcome import Served


def write(stream: IO[bytes], served: Served) -> None:
    """Write the result's image as a NIfTI-1 file."""
    plane, scale = served.image.plane(), served.image.scale
    image = nibabel.Nifti1Image(plane.values.T[..., None], plane.affine())
    image.set_qform(image.affine, "aligned")
    image.header.set_xyzt_units("mm" if plane.spacing_mm else "unknown")
    image.header["descrip"] = f"{scale.name} in {scale.unit}. Research use only. Weights {served.weights[:12]}"
    image.header["cal_min"], image.header["cal_max"] = scale.low, scale.high
    stream.write(image.to_bytes())
