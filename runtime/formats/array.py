"""The model's own array, as .npy."""

from typing import IO

from usct_edge.runtime import npy
from usct_edge.runtime.job import Job


def write(stream: IO[bytes], job: Job) -> None:
    stream.writelines(npy.parts(job.result.array))
