"""`eval` for IQ, which compares a denoiser's scores with those of the plain compound."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from tabulate import tabulate
from torch import Tensor

from usct_edge.runtime.core.errors import UsctError
from usct_edge.runtime.core.files import atomic_open, atomic_write, refuse_existing
from usct_edge.runtime.core.grid import Grid
from usct_edge.runtime.models.a2a.discovery import CLEAN
from usct_edge.runtime.models.a2a.engine import A2AEngine
from usct_edge.runtime.models.a2a.figures import side_by_side
from usct_edge.runtime.models.a2a.frames import IqFrames, Scan, open_iq, open_scan
from usct_edge.runtime.models.a2a.limits import DYNAMIC_RANGE_DB
from usct_edge.runtime.readers.arrays import open_arrays
from usct_edge.runtime.readers.frames import spread
from usct_edge.runtime.readers.regions import Regions
from usct_edge.runtime.readers.selection import Selection
from usct_edge.runtime.stream.labels import read_spacing
from usct_edge.training.a2a.data.samples import Sample
from usct_edge.training.a2a.data.survey import survey
from usct_edge.training.a2a.models.checkpoint import starting_weights
from usct_edge.training.a2a.scoring import metrics
from usct_edge.training.a2a.scoring.held_out_gain import held_out_gain_db
from usct_edge.training.a2a.scoring.regions import scored_regions
from usct_edge.training.shared.scorer import Request, Scorer

SCORES, *FIGURES = FILES = "scores.json", "images.png", "images.pdf"
Scores = dict[str, dict[str, float]]  # by image: plain, denoised, noise-free


class Evaluation(NamedTuple):
    """A denoiser's scores on the frames of one file."""

    by_frame: dict[int, Scores]
    held_out_gain_db: float
    images: dict[str, NDArray[Any]]  # the first frame's compounds

    def pooled(self, statistic: Any) -> Scores:
        """Reduce each score over the frames with `statistic`, such as `np.mean`, and round it to four decimals."""
        rows = list(self.by_frame.values())
        return {
            image: {name: round(float(statistic([row[image][name] for row in rows])), 4) for name in names}
            for image, names in rows[0].items()
        }

    def as_json(self) -> dict[str, Any]:
        """Return the scores as plain data: their means, their standard deviations, and each frame's values."""
        return {
            "frames": len(self.by_frame),
            "held_out_gain_db": self.held_out_gain_db,
            "scores": self.pooled(np.mean),
            "standard_deviations": self.pooled(np.std),
            "by_frame": [{"index": index, **scores} for index, scores in self.by_frame.items()],
        }

    def __str__(self) -> str:
        scores = self.pooled(np.mean)
        table = "For more scores, name a signal and a noise region with --regions or --disc."
        if scores["plain"]:
            table = tabulate([{"": image} | row for image, row in scores.items()], "keys", "plain", ".3f")
        gain = f"Gain on held-out transmits: {self.held_out_gain_db:.3f} dB."
        return f"{table}\n{gain} Means of {len(self.by_frame)} frames."


def score(engine: A2AEngine, request: Request, facts: dict[str, Any]) -> str:
    """Score a denoiser on one file of IQ. Add the scores to the `facts`, and return them as a table."""
    data = request.data
    output = request.output
    frame = request.frame
    frames = request.frames
    if output is not None:
        refuse_existing(*(output / name for name in FILES), overwrite=request.overwrite)
    if data.is_dir():
        raise UsctError(f"{data} is a folder, but regions belong to one scene. Name one file of IQ.")
    torch.manual_seed(request.seed)
    with (
        open_scan(data, request.key, request.axes, request.channels.checked()) as iq,
        _noise_free(iq, request.axes if isinstance(iq, IqFrames) else None) as clean_frames,
    ):
        if frame is not None and (frames is not None or frame >= len(iq)):
            raise UsctError(f"--frame is one of 0 to {len(iq) - 1}, and takes the place of --frames.")
        if request.pixel_mm:
            if iq.grid is not None:
                raise UsctError(f"{data} has a grid of its own. Leave out --pixel-mm.")
            iq.grid = Grid.even(iq.image_shape[1:], read_spacing(request.pixel_mm))
        masks = scored_regions(iq, request.regions, request.disc)
        evaluation = evaluate(
            engine, iq, clean_frames, masks, spread(len(iq), frames or len(iq)) if frame is None else [frame]
        )
    facts |= evaluation.as_json() | {
        "discs": request.disc,
        "region_pixels": {name: int(mask.sum()) for name, mask in masks.items()},
    }
    if output is not None:
        atomic_write(output / SCORES, json.dumps(facts, indent=2).encode())
        index, first_scores = next(iter(evaluation.by_frame.items()))
        images = {_title(name, index, first_scores[name]): image for name, image in evaluation.images.items()}
        figure = side_by_side(
            [images], [iq.grid], dynamic_range_db=request.dynamic_range or DYNAMIC_RANGE_DB, regions=masks
        )
        for name in FIGURES:
            with atomic_open(output / name) as stream:
                figure.savefig(stream, format=name[-3:], dpi=300, bbox_inches="tight", metadata={"CreationDate": None})
    return str(evaluation)


SCORER = Scorer(score, ("frame", "dynamic_range", "pixel_mm", "key", "axes", "channels"))


def _title(name: str, index: int, scores: dict[str, float]) -> str:
    contrast = f"\nCNR {scores['cnr_db']:.1f} dB, gCNR {scores['gcnr']:.2f}" if "gcnr" in scores else ""
    return f"{name.capitalize()}, frame {index}{contrast}"


def evaluate(
    engine: A2AEngine, frames: Scan, answers: IqFrames | None, regions: Regions, indices: list[int]
) -> Evaluation:
    """Denoise and score the frames at `indices`, skipping unusable ones. `answers` is the noise-free IQ, if any."""

    def denoise(pairs: Tensor) -> Tensor:
        return torch.from_numpy(engine.outputs(pairs.numpy())["denoised"])

    by_frame = dict[int, Scores]()
    first_images = dict[str, Any]()
    gains = []
    surveyor = starting_weights()
    chosen = Selection(lambda _: nullcontext(frames), [(frames.path, index) for index in indices])
    for (_, index), (frame, sample, result) in chosen.usable(lambda f: (f, Sample(f), engine(f)), "Scoring"):
        clean = None if answers is None else answers[index % len(answers)].mean(0)
        images = {
            "plain": (frame if result.beamformed is None else result.beamformed).mean(0),
            "denoised": result.iq.mean(0),
        }
        by_frame[index] = {name: metrics.scores(image, regions, clean, frames.grid) for name, image in images.items()}
        if clean is not None:
            images["noise-free"] = clean
            by_frame[index]["noise-free"] = metrics.scores(clean, regions, None, frames.grid)
        first_images = first_images or images
        live = sample.pairs[sample.live]
        gains.append(held_out_gain_db(denoise, live, survey(surveyor, live), engine.manifest.apertures or 2))
    return Evaluation(by_frame, round(float(np.mean(gains)), 4), first_images)


@contextmanager
def _noise_free(frames: Scan, axes: str | None) -> Iterator[IqFrames | None]:
    """Open the file's noise-free IQ, or yield None if it has none. One noise-free frame may serve for all frames."""
    with open_arrays(frames.path) as arrays:
        has_clean = CLEAN in arrays
    with open_iq(frames.path, CLEAN, axes) if has_clean else nullcontext() as clean:
        if clean is not None and (
            clean.image_shape[1:] != frames.image_shape[1:] or len(clean) not in (1, len(frames))
        ):
            raise UsctError(f"{CLEAN} in {frames.path} has another shape than the images. Put both on one grid.")
        yield clean
