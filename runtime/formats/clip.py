"""What a format that holds many frames offers."""

from typing import IO, Protocol

from usct_edge.runtime.job import Job


class Clip(Protocol):
    """Its frames have one size, grid and probe. It is whole once `finish` returns."""

    def __init__(self, stream: IO[bytes], first: Job) -> None: ...

    def add(self, job: Job) -> bool:
        """Returns whether there is room for another."""

    def finish(self) -> None: ...
