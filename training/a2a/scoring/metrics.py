"""Scores of a compounded image. docs/denoising.md gives each formula, and which of them darkening alone can raise."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from usct_edge.runtime.core.grid import Grid
from usct_edge.runtime.models.a2a.limits import DYNAMIC_RANGE_DB
from usct_edge.training.shared.similarity import ssim_map

REGIONS = "signal", "noise", "faint", "wire"
Image = NDArray[Any]  # (H, W): complex, or a real envelope
GCNR_BINS, PIXELS_A_BIN = 64, 12  # With too few in a bin, chance alone would tell two regions apart.


def scores(
    image: Image, regions: Mapping[str, NDArray[np.bool_]], clean: Image | None = None, grid: Grid | None = None
) -> dict[str, float]:
    """As many as the regions and the noise-free image allow."""
    power, found = abs(image).astype(float) ** 2, {}
    if {"signal", "noise"} <= regions.keys():
        peak = abs(image[regions["signal"] | regions["noise"]]).max()  # A glint elsewhere must not move the floor.
        signal, noise = (grey(image, peak)[regions[name]] for name in ("signal", "noise"))
        found["cnr_db"] = decibels((signal.mean() - noise.mean()) ** 2, signal.var() + noise.var())
        found["gcnr"] = gcnr(power[regions["signal"]], power[regions["noise"]])
        found["snr_db"] = decibels(power[regions["signal"]].mean(), power[regions["noise"]].mean())
    if clean is not None:
        ours, theirs = (grey(each, abs(clean).max()) for each in (image, clean))
        found["psnr_db"] = decibels(1, np.mean((ours - theirs) ** 2))
        found["ssim"] = float(ssim_map(torch.tensor(ours)[None], torch.tensor(theirs)[None]).mean())
        if np.iscomplexobj(image):
            found["error_db"] = error_db(image, clean)
    if {"faint", "signal"} <= regions.keys():
        found["faint_db"] = decibels(power[regions["faint"]].mean(), power[regions["signal"]].mean())
    if "wire" in regions:
        found["wire_mm" if grid else "wire_pixels"] = wire_width(abs(image), regions["wire"], grid)
    return found


def decibels(power: Any, reference: Any) -> float:
    """Within 200 dB either way, so that an exact zero stays a number."""
    power, reference = float(power), float(reference)
    return (
        0.0
        if power == reference
        else float(10 * np.log10(max(power, 1e-20 * reference) / max(reference, 1e-20 * power)))
    )


def grey(image: Image, peak: float | None = None) -> NDArray[np.float64]:
    """B-mode from 0 to 1."""
    envelope = abs(image).astype(float)
    return (1 + 20 * np.log10((envelope / (peak or envelope.max() or 1)).clip(1e-9)) / DYNAMIC_RANGE_DB).clip(0, 1)


def gcnr(one: NDArray[np.float64], other: NDArray[np.float64]) -> float:
    """One minus the overlap of two histograms. Bins hold equal shares of the two, so no grey map changes it."""
    bins = int(np.clip(min(len(one), len(other)) // PIXELS_A_BIN, 2, GCNR_BINS))
    edges = np.quantile(np.concatenate([one, other]), np.arange(1, bins) / bins)
    shares = [np.bincount(edges.searchsorted(values), minlength=bins) / len(values) for values in (one, other)]
    return float(1 - np.minimum(*shares).sum())


def error_db(image: Image, clean: Image) -> float:
    """After the best single complex gain, which leaves the share of `clean` that `image` does not explain."""
    image, clean = image.astype(complex).ravel(), clean.astype(complex).ravel()
    gain = np.vdot(image, clean) / (np.vdot(image, image) or 1)
    return decibels(np.sum(abs(gain * image - clean) ** 2), np.sum(abs(clean) ** 2))


def wire_width(envelope: NDArray[Any], region: NDArray[np.bool_], grid: Grid | None) -> float:
    """The lateral width at half the amplitude, through the region's brightest pixel. In mm with a grid."""
    row, column = np.unravel_index(np.where(region, envelope, -1).argmax(), envelope.shape)
    places: Any = np.arange(envelope.shape[1])
    if grid is not None:
        places = 1e3 * np.array(grid.columns) * (grid.rows_m[row] if grid.apex_m else 1)
    half, edges = envelope[row, column] / 2, []
    for side in (slice(column, None), slice(column, None, -1)):
        profile, along = envelope[row, side], places[side]
        under = np.flatnonzero(profile < half)
        edges.append(
            np.interp(half, profile[[under[0], under[0] - 1]], along[[under[0], under[0] - 1]])
            if under.size
            else along[-1]
        )
    return float(abs(edges[0] - edges[1]))
