"""An image as NIfTI: float32 in its own unit, with axes (x, z, 1)."""

from typing import IO

import nibabel
import numpy as np

from usct_edge.runtime.job import Job


def write(stream: IO[bytes], job: Job) -> None:
    plane, scale = job.image.plane(), job.image.scale
    # NIfTI's first two axes run against those of DICOM and OpenIGTLink. With this, a viewer shows all three alike.
    affine = np.diag([-1, -1, 1, 1]) @ plane.affine()
    image = nibabel.Nifti1Image(plane.values.T[..., None], affine)
    image.set_qform(affine, "aligned")
    image.header.set_xyzt_units("mm" if plane.spacing_mm else "unknown")
    image.header["descrip"] = f"{scale.name} in {scale.unit}. Research use only. Weights {job.weights[:12]}"
    image.header["cal_min"], image.header["cal_max"] = scale.low, scale.high
    stream.write(image.to_bytes())
