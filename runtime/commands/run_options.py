"""The options of `run`, in four groups. Each group validates its values, and defers its imports until it is used."""

from contextlib import ExitStack
from pathlib import Path
from socket import socket
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from usct_edge.runtime.commands import options
from usct_edge.runtime.core.errors import UsctError
from usct_edge.runtime.service import LOOPBACK, PORT

if TYPE_CHECKING:
    from usct_edge.runtime.engines.engine import Engine
    from usct_edge.runtime.models.base import Model
    from usct_edge.runtime.service.access import Access
    from usct_edge.runtime.stream.input_options import Input
    from usct_edge.runtime.stream.labels import Labels

SLICER_PORT = 18944
ANY_PORT = click.IntRange(0, 65535)
RATE_HZ = options.Number(1e-3, 1e5)


def _parse_reference(context: click.Context, option: click.Parameter, text: str | None) -> float | str | None:
    try:
        return text and float(text)
    except ValueError:
        return text  # It is a name, which the engine checks.


class EngineOptions(NamedTuple):
    """The options that choose the model, its device and its settings."""

    engine: str
    device: str
    binding: str
    limits: Path | None
    colour_range: tuple[float, float] | None
    dynamic_range: float | None
    reference: float | str | None
    depth_gain: bool | None

    def load(self) -> "Engine":
        """Return the engine, once it has passed its self-test."""
        from usct_edge.runtime.models.loading import load
        from usct_edge.runtime.models.mux.limits import read_limits

        return load(
            self.engine,
            self.device,
            binding=self.binding,
            limits=read_limits(self.limits) if self.limits else None,
            colour_range_m_s=self.colour_range,
            dynamic_range_db=self.dynamic_range,
            reference=self.reference,
            depth_gain=self.depth_gain,
        )


engine = options.group(
    "engine",
    EngineOptions,
    options.engine,
    options.device,
    options.binding,
    click.option("--limits", type=options.FILE, help="A TOML file of health thresholds, for maps."),
    options.colour_range,
    options.dynamic_range,
    click.option(
        "--reference",
        callback=_parse_reference,
        help="B-mode's 0 dB level: steady (through a cine), peak (of each frame) or a magnitude.  [default: steady]",
    ),
    click.option(
        "--depth-gain/--no-depth-gain",
        default=None,
        help="Level a B-mode that fades with depth. The IQ is unchanged.  [default: for channel data]",
    ),
)


class InputOptions(NamedTuple):
    """The options that choose the source of the frames and their rate."""

    path: Path | None
    key: str | None
    axes: str | None
    watch: bool
    live: bool
    replay: float | None
    frame_rate: float | None
    loop: bool

    def checked(self) -> "Input | None":
        """Return the frame source, or None if frames are to come over HTTP alone."""
        from usct_edge.runtime.stream.input_options import Input

        if self.path is None and any(self):
            raise UsctError(
                "--key, --axes, --watch, --live, --replay, --loop and --frame-rate describe an --input. Pass one."
            )
        if self.replay and self.frame_rate:
            raise UsctError("--replay sets the frame rate. Leave out --frame-rate.")
        return None if self.path is None else Input(self.path, *self[1:])


source = options.group(
    "source",
    InputOptions,
    click.option(
        "--input", "path", type=options.PATH, help="A file, a folder, or - for .npy frames on standard input."
    ),
    options.key,
    options.axes,
    click.option("--watch", is_flag=True, help="Keep reading new files as they appear in the input folder."),
    click.option(
        "--live", is_flag=True, help="Drop old frames of a stream or watched folder instead of queueing them."
    ),
    click.option("--replay", type=RATE_HZ, metavar="HZ", help="Take the input at this rate, as if it were live."),
    click.option("--frame-rate", type=RATE_HZ, metavar="HZ", help="The rate of recorded frames, for clips."),
    click.option("--loop", is_flag=True, help="Replay the input without end."),
)


class LabelOptions(NamedTuple):
    """The options that describe the frames: the probe, the pixel spacing, the regions, the patient and the study."""

    probe: str | None
    pixel_mm: str | None
    disc: tuple[str, ...]
    regions: Path | None
    patient_id: str | None
    patient_name: str | None
    study_id: str | None

    def checked(self, model: "Model[Any]") -> "Labels":
        """Return the labels. Raise UsctError if an option does not apply to this model."""
        from usct_edge.runtime.engines.examination import Identity
        from usct_edge.runtime.probes.probe import checked_name
        from usct_edge.runtime.readers.regions import chosen_regions
        from usct_edge.runtime.stream.examinations import Examinations
        from usct_edge.runtime.stream.labels import Labels, read_spacing

        if self.pixel_mm and not model.frames_are_images:
            raise UsctError("--pixel-mm is for IQ. A map's spacing is its model's, so leave it out.")
        masks = {}
        if self.regions or self.disc:
            if (grid := model.result_grid) is None:
                raise UsctError("run measures --disc and --regions in maps. For IQ, pass them to usct-edge eval.")
            masks = chosen_regions((len(grid.rows_m), len(grid.columns)), grid, self.regions, self.disc)
        spacing = read_spacing(self.pixel_mm) if self.pixel_mm else None
        examinations = Examinations(Identity.checked(self._asdict()))
        return Labels(
            checked_name(self.probe) or model.fitted_for, spacing, masks, examinations, model.channel_options.like
        )


labels = options.group(
    "labels",
    LabelOptions,
    click.option("--probe", help="The probe's name, for the log, the health report and its own weights."),
    options.pixel_mm,
    options.disc,
    options.regions,
    click.option("--patient-id", help="The Patient ID, for DICOM.  [default: a generated one, UNIDENTIFIED-...]"),
    click.option("--patient-name", metavar="FAMILY^GIVEN", help="The patient's name, for DICOM."),
    click.option("--study-id", help="The Study ID, for DICOM. Runs with the same patient and Study ID are one study."),
)


class ServiceOptions(NamedTuple):
    """The options that set the listening addresses, the token and TLS."""

    serve: bool
    host: str | None
    port: int | None
    token_file: Path | None
    tls_cert: Path | None
    tls_key: Path | None
    igtl: int | None

    @property
    def asks_for_http(self) -> bool:
        """Whether any option was given that only the HTTP service uses."""
        given = self.host, self.port, self.token_file, self.tls_cert, self.tls_key
        return self.serve or any(option is not None for option in given)

    def open_http(self, opened: ExitStack) -> "Access":
        """Start listening for HTTP. The socket is closed with `opened`."""
        from usct_edge.runtime.service.access import Access, read_token

        host = LOOPBACK if self.host is None else self.host
        port = PORT if self.port is None else self.port
        access = Access.open(host, port, read_token(self.token_file), self.tls_cert, self.tls_key)
        opened.enter_context(access.socket)
        return access

    def open_igtl(self, opened: ExitStack) -> socket | None:
        """Start listening for OpenIGTLink, if that was asked for. The socket is closed with `opened`."""
        if self.igtl is None:
            return None
        import usct_edge.runtime.service.igtl  # noqa: F401 - A missing extra must stop the run before it starts.
        from usct_edge.runtime.service.access import listening

        return opened.enter_context(listening(LOOPBACK, self.igtl, "--igtl"))


service = options.group(
    "service",
    ServiceOptions,
    click.option("--serve", is_flag=True, help="Serve the console and take updates even though there is an --input."),
    click.option("--host", help=f"The address to listen on. Any but loopback needs a token.  [default: {LOOPBACK}]"),
    click.option("--port", type=ANY_PORT, help=f"The HTTP port, or 0 for any free one.  [default: {PORT}]"),
    options.token,
    click.option("--tls-cert", type=options.FILE, help="A PEM certificate, to serve HTTPS."),
    click.option("--tls-key", type=options.FILE, help="The private key, unless it is in the certificate's file."),
    click.option(
        "--igtl", type=ANY_PORT, is_flag=False, flag_value=SLICER_PORT, metavar="[PORT]", help="Serve 3D Slicer."
    ),
)
