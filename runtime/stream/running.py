"""A whole run, put together and taken apart in the order that loses no frame."""

import socket
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import TYPE_CHECKING

from usct_edge.runtime.stream.ending import Ending
from usct_edge.runtime.stream.labels import Labels
from usct_edge.runtime.stream.pipeline import Pipeline
from usct_edge.runtime.stream.results import ResultWriter
from usct_edge.runtime.updates.keeper import Keeper

if TYPE_CHECKING:
    from usct_edge.runtime.service.access import Access


@contextmanager
def running(
    keeper: Keeper,
    writer: ResultWriter,
    labels: Labels,
    ending: Ending,
    access: "Access | None" = None,
    igtl: socket.socket | None = None,
) -> Iterator[Pipeline]:
    """With `access` it serves HTTP, and with `igtl` OpenIGTLink."""
    with closing(writer), Pipeline(keeper, writer.write, ending) as pipeline, ExitStack() as network:
        if access or igtl:
            from usct_edge.runtime.service.monitor import Monitor
            from usct_edge.runtime.service.server import served

            network.enter_context(served(Monitor(pipeline, writer), labels, access, igtl))
        yield pipeline
