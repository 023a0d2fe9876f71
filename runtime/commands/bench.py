"""`usct-edge bench`: measure an engine's latency, throughput and peak memory."""

from pathlib import Path

import click

from usct_edge.runtime.commands import channel_options, options


@click.command()
@click.option("--engine", default="mux", help=options.ENGINE_HELP)
@click.option("--input", "source", type=options.PATH, help="Frames to time on.  [default: a synthetic one]")
@click.option("--frames", type=click.IntRange(1), default=200, help="How many calls to time.")
@options.device
@options.key
@options.axes
@channel_options.channels
@options.binding
@options.as_json
def command(
    engine: str,
    source: Path | None,
    frames: int,
    device: str,
    key: str | None,
    axes: str | None,
    channels: channel_options.ChannelArguments,
    binding: str,
    as_json: bool,
) -> None:
    """Time engine(frame), including its checks and probe health, on frames that are not in the CPU cache."""
    from dataclasses import asdict
    from functools import partial
    from itertools import cycle

    from usct_edge.runtime.core import timing
    from usct_edge.runtime.models.loading import load
    from usct_edge.runtime.models.registry import model_of
    from usct_edge.runtime.readers.selection import Selection

    with load(engine, device, binding=binding) as loaded:
        if source is None:
            frame = model_of(loaded).typical_frame()
            pool = timing.cold_pool(lambda _: frame)
        else:
            selection = Selection.of(
                source, partial(model_of(loaded, channels.checked()).open_frames, key=key, axes=axes), frames
            )
            inputs = cycle(frame for _, frame in selection)
            pool = timing.cold_pool(lambda _: next(inputs))
        measured = timing.Timing.of(timing.seconds_each(loaded, pool, frames))
    peak_mb = round(timing.peak_memory_bytes() / 1e6)
    pool_mb = round(sum(frame.nbytes for frame in pool) / 1e6)
    options.report(
        as_json,
        {
            "backend": loaded.backend.name,
            "frames": frames,
            "frame_shape": pool[0].shape,
            **asdict(measured),
            "peak_memory_mb": peak_mb,
            "input_frames_mb": pool_mb,
        },
        f"{loaded.backend.name}, {frames} frames of {pool[0].shape}\n"
        f"latency      p50 {measured.p50_ms} ms, p99 {measured.p99_ms} ms\n"
        f"throughput   {measured.frames_per_s} frames/s\n"
        f"peak memory  {peak_mb} MB on the host, of which {pool_mb} MB are the frames timed on",
    )
