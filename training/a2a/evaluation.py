"""A denoiser's scores beside the plain compound's, on a file of IQ."""

import json
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from usct_edge.runtime.a2a.engine import A2AEngine
from usct_edge.runtime.a2a.figures import side_by_side
from usct_edge.runtime.a2a.frames import IqFrames, open_iq
from usct_edge.runtime.a2a.recordings import CLEAN
from usct_edge.runtime.arrays import describe, open_arrays
from usct_edge.runtime.errors import UsctError, reading
from usct_edge.runtime.files import refuse_existing, whole, write_whole
from usct_edge.runtime.frames import spread
from usct_edge.runtime.grid import Grid
from usct_edge.runtime.selection import Selection
from usct_edge.training.a2a import metrics
from usct_edge.training.a2a.fitting import Sample, starting_weights
from usct_edge.training.a2a.judge import held_out_gain_db
from usct_edge.training.a2a.survey import survey

FILES = "scores.json", "images.png"
Regions = dict[str, NDArray[np.bool_]]


class Evaluation(NamedTuple):
    scores: dict[str, dict[str, float]]  # by image: plain, denoised, noise-free
    held_out_gain_db: float
    frames: int
    images: dict[str, NDArray[Any]]  # the last frame's compounds
    grid: Grid | None

    def as_json(self) -> dict[str, Any]:
        return {"frames": self.frames, "held_out_gain_db": self.held_out_gain_db, "scores": self.scores}

    def __str__(self) -> str:
        names = list(self.scores["plain"])
        lines = [f"{'':12}" + "".join(f"{name:>12}" for name in names)]
        lines += [
            f"{image:12}" + "".join(f"{row[name]:12.3f}" if name in row else f"{'':12}" for name in names)
            for image, row in self.scores.items()
        ]
        if not names:
            lines = ["For more scores, name a signal and a noise region with --regions or --disc."]
        return "\n".join(
            [*lines, f"Gain on held-out transmits: {self.held_out_gain_db:.3f} dB. Frames: {self.frames}."]
        )

    def write(self, folder: Path, facts: dict[str, Any]) -> None:
        write_whole(folder / FILES[0], json.dumps(facts, indent=2).encode())
        with whole(folder / FILES[1]) as partial:
            side_by_side([self.images], [self.grid]).savefig(partial, dpi=110)


def score(
    engine: A2AEngine,
    facts: dict[str, Any],
    data: Path,
    frames: int | None,
    output: Path | None,
    regions: Path | None,
    disc: tuple[str, ...],
    key: str | None,
    axes: str | None,
    seed: int,
    overwrite: bool,
) -> str:
    """Adds to the `facts`, and returns them as text."""
    if output is not None:
        refuse_existing(*(output / name for name in FILES), overwrite=overwrite)
    if data.is_dir():
        raise UsctError(f"{data} is a folder, but regions belong to one scene. Name one file of IQ.")
    with engine.open_frames(data, key, axes) as iq, _noise_free(iq, axes) as answers:
        found = evaluate(engine, iq, answers, chosen_regions(iq, regions, disc), frames, seed)
    facts |= found.as_json()
    if output is not None:
        found.write(output, facts)
    return str(found)


def read_regions(path: Path, shape: tuple[int, ...]) -> Regions:
    """The masks named roi_signal and so on, where any value but 0 is inside."""
    with reading(path, "regions"), open_arrays(path) as arrays:
        masks = {name: arrays[f"roi_{name}"][...] != 0 for name in metrics.REGIONS if f"roi_{name}" in arrays}
    for name, mask in masks.items():
        if mask.shape != shape:
            raise UsctError(
                f"roi_{name} in {path} has the shape {mask.shape}, and the frames {shape}. Save it as (H, W)."
            )
    return masks


def disc(text: str, shape: tuple[int, ...], grid: Grid | None) -> tuple[str, NDArray[np.bool_]]:
    """From NAME=X,Z,RADIUS, in mm where the grid is known and else in pixels."""
    number = r"\s*([-+]?(?:\d+\.?\d*|\.\d+))\s*"
    if not (found := re.fullmatch(rf"\s*({'|'.join(metrics.REGIONS)})\s*={number},{number},{number}", text.lower())):
        raise UsctError(f"--disc {text} is not NAME=X,Z,RADIUS, with a NAME from: {', '.join(metrics.REGIONS)}.")
    x, z = (1e3 * at for at in grid.positions_m()) if grid else np.indices(shape)[::-1]
    return found[1], np.hypot(x - float(found[2]), z - float(found[3])) <= float(found[4])


def chosen_regions(frames: IqFrames, file: Path | None, discs: Sequence[str]) -> Regions:
    """The data's own, unless a file names others; discs replace either."""
    shape = frames.shape[1:]
    regions = read_regions(file or frames.path, shape)
    if file and not regions:
        with open_arrays(file) as arrays:
            raise UsctError(f"{file} holds {describe(arrays)}. Name its masks roi_{', roi_'.join(metrics.REGIONS)}.")
    if discs and frames.grid is None:
        logging.getLogger(__name__).warning("%s has no grid, so the discs are in pixels.", frames.path)
    regions |= dict(disc(text, shape, frames.grid) for text in discs)
    for name, mask in regions.items():
        if not mask.any():
            raise UsctError(
                f"The {name} region holds no pixel. Check its place, which is in {'mm' if frames.grid else 'pixels'}."
            )
    if regions.keys() - {"wire"} and not ("signal" in regions and regions.keys() & {"noise", "faint"}):
        raise UsctError("Contrast needs a signal region and another to compare it with. Give both signal and noise.")
    return regions


def evaluate(
    engine: A2AEngine, frames: IqFrames, answers: IqFrames | None, regions: Regions, most: int | None, seed: int
) -> Evaluation:
    torch.manual_seed(seed)

    def denoise(pairs: Tensor) -> Tensor:
        return torch.from_numpy(engine.outputs(pairs.numpy())["denoised"])

    rows: dict[str, list[dict[str, float]]] = {}
    gains, surveyor = [], starting_weights()
    chosen = Selection(
        lambda _: nullcontext(frames), [(frames.path, n) for n in spread(len(frames), most or len(frames))]
    )
    for (_, index), (frame, sample, denoised) in chosen.usable(lambda f: (f, Sample(f), engine(f).iq), "Scoring"):
        clean = None if answers is None else answers[index % len(answers)].mean(0)
        images = {"plain": frame.mean(0), "denoised": denoised.mean(0)}
        for name, image in images.items():
            rows.setdefault(name, []).append(metrics.scores(image, regions, clean, frames.grid))
        if clean is not None:
            images["noise-free"] = clean
            rows.setdefault("noise-free", []).append(metrics.scores(clean, regions, None, frames.grid))
        live = sample.pairs[sample.live]
        gains.append(held_out_gain_db(denoise, live, survey(surveyor, live), engine.manifest.apertures or 2))
    scores = {
        image: {name: round(float(np.mean([row[name] for row in found])), 4) for name in found[0]}
        for image, found in rows.items()
    }
    return Evaluation(scores, round(float(np.mean(gains)), 4), len(gains), images, frames.grid)


@contextmanager
def _noise_free(frames: IqFrames, axes: str | None) -> Iterator[IqFrames | None]:
    """One frame may stand for all."""
    with open_arrays(frames.path) as arrays:
        has_clean = CLEAN in arrays
    with open_iq(frames.path, CLEAN, axes) if has_clean else nullcontext() as clean:
        if clean is not None and (clean.shape != frames.shape or len(clean) not in (1, len(frames))):
            raise UsctError(f"{CLEAN} in {frames.path} has another shape than the IQ. Save the two alike.")
        yield clean
