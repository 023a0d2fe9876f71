"""`usct-edge beamform`: turn a file of channel data into a file of sub-aperture IQ."""

import sys
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import click

from usct_edge.runtime.commands import channel_options, options

if TYPE_CHECKING:
    from usct_edge.runtime.channels.files import ChannelFrames

FAILURES = "dead_channels", "noisy_channels", "dead_transmits"


@click.command()
@click.option("--input", "source", type=options.FILE, required=True, help="A file of channel data.")
@click.option(
    "--output", type=options.FILE, required=True, callback=options.ending_in(".npz"), help="The .npz file to write."
)
@options.key
@options.axes
@channel_options.channels
@options.overwrite
@options.as_json
def command(
    source: Path,
    output: Path,
    key: str | None,
    axes: str | None,
    channels: channel_options.ChannelArguments,
    overwrite: bool,
    as_json: bool,
) -> None:
    """Beamform channel data, and save `iq`, complex (frame, N, H, W), with its grid. Its mean over N is the compound.

    A damaged frame is saved as zeros, so that the others keep their numbers, and the command exits with 1.
    """
    import zipfile

    import numpy as np

    from usct_edge.runtime.channels.files import open_channels
    from usct_edge.runtime.core.errors import UsctError
    from usct_edge.runtime.core.files import atomic_open, clear_abandoned, refuse_existing

    if output.exists() and source.exists() and output.samefile(source):
        raise UsctError("--output is the input, whose channel data would be lost. Choose another.")
    refuse_existing(output, overwrite=overwrite)
    clear_abandoned(output.parent)
    with (
        open_channels(source, key, axes, channels.checked()) as frames,
        atomic_open(output) as stream,
        zipfile.ZipFile(stream, "w") as archive,
    ):
        # ZipInfo's fixed date makes the file the same each time.
        with archive.open(zipfile.ZipInfo("iq.npy"), "w", force_zip64=True) as member:
            facts = _write_iq(frames, member)
        for name, values in frames.grid.as_arrays().items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w") as member:
                np.save(member, values)
    lines = [f"Left out {name.replace('_', ' ')}: {facts[name]}." for name in FAILURES if facts[name]]
    lines.append(f"Wrote {output}, with IQ of shape {facts['shape']} at an F-number of {facts['f_number']:g}.")
    options.report(as_json, {"output": output} | facts, "\n".join(lines))
    sys.exit(1 if facts["rejected"] else 0)


def _write_iq(frames: "ChannelFrames", stream: IO[bytes]) -> dict[str, Any]:
    """Write the IQ as one .npy array, a frame at a time, and return the report."""
    import numpy as np
    from tqdm import tqdm, trange

    from usct_edge.runtime.channels.imaging import beamform
    from usct_edge.runtime.core.errors import CheckError, FrameError

    shape = (len(frames), *frames.image_shape)
    np.lib.format.write_array_header_1_0(stream, {"descr": "<c8", "fortran_order": False, "shape": shape})
    failed: dict[str, set[int]] = {name: set() for name in FAILURES}
    rejected = []
    for index in trange(len(frames), desc="Beamforming", unit="frame", leave=False, disable=None):
        try:
            iq, health = beamform(frames[index])
            for name in FAILURES:
                failed[name].update(getattr(health, name))
        except FrameError as error:
            iq = np.zeros(frames.image_shape, np.complex64)
            rejected.append({"index": index, "fault": error.fault.code.value, "reason": str(error)})
            tqdm.write(f"Rejected frame {index}: {error}", sys.stderr)
        stream.write(iq.astype("<c8", copy=False).data.cast("B"))
    if len(rejected) == len(frames):
        raise CheckError("No frame can be beamformed. Nothing was written.")
    beamforming = frames.beamforming
    settings = {"f_number": beamforming.f_number, "sound_speed_m_s": beamforming.sequence.sound_speed_m_s}
    health_facts = {name: sorted(numbers) for name, numbers in failed.items()} | {"q_negated": beamforming.negate_q}
    return {"shape": shape, **settings, **health_facts, "rejected": rejected}
