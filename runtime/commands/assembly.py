"""Starting and stopping the parts of a run in an order that loses no frame. `run` and both demos use it."""

import socket
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from usct_edge.runtime.probes.roster import Roster
from usct_edge.runtime.service.access import Access
from usct_edge.runtime.stream.labels import Labels
from usct_edge.runtime.stream.output_folder import OutputFolder
from usct_edge.runtime.stream.ownership import Resumes
from usct_edge.runtime.stream.pipeline import Pipeline
from usct_edge.runtime.stream.shutdown import Shutdown
from usct_edge.runtime.writers.formats import Format


@dataclass
class Run:
    """The configuration of one run: its probes, output folder, formats, labels and servers."""

    roster: Roster
    folder: Path
    formats: Mapping[str, Format]
    labels: Labels = field(default_factory=Labels)
    is_live: bool = False  # A live run continues after a failed write.
    access: Access | None = None  # the HTTP listener, if there is one
    igtl: socket.socket | None = None  # the OpenIGTLink listener, if there is one
    resumes: Resumes | None = None  # for a run that goes on where the last one in its folder stopped
    watched: Path | None = None  # the watched input folder, if there is one

    @contextmanager
    def started(self, shutdown: Shutdown) -> Iterator[tuple[Pipeline, OutputFolder]]:
        """Start the writer, the pipeline and any servers. Leaving the block finishes the pending frames."""
        output = OutputFolder(
            self.folder, self.formats, self.roster.model, self.labels.probe, self.is_live, self.resumes, self.watched
        )
        pipeline = Pipeline(self.roster, output.write, shutdown, output.first_number)
        with closing(output), pipeline, ExitStack() as network:
            if self.access or self.igtl:
                from usct_edge.runtime.service.monitor import Monitor
                from usct_edge.runtime.service.server import serving

                monitor = Monitor(pipeline, output)
                network.enter_context(serving(monitor, self.labels, self.access, self.igtl))
            yield pipeline, output
