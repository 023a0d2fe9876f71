"""Metrics of a compounded image. docs/denoising.md gives each formula, and says which darkening alone can raise."""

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
GCNR_BINS = 64  # the most bins in a histogram
PIXELS_PER_BIN = 12  # With too few pixels per bin, chance alone would separate two regions.


def scores(
    image: Image, regions: Mapping[str, NDArray[np.bool_]], clean: Image | None = None, grid: Grid | None = None
) -> dict[str, float]:
    """Return, by name, every metric of an image (H, W) that the region masks and the noise-free image allow."""
    power = abs(image).astype(float) ** 2
    results = {}
    if {"signal", "noise"} <= regions.keys():
        # A bright spot outside the regions must not move the floor of the grey scale.
        peak = abs(image[regions["signal"] | regions["noise"]]).max()
        signal, noise = (grey(image, peak)[regions[name]] for name in ("signal", "noise"))
        results["cnr_db"] = decibels((signal.mean() - noise.mean()) ** 2, signal.var() + noise.var())
        results["gcnr"] = gcnr(power[regions["signal"]], power[regions["noise"]])
        results["snr_db"] = decibels(power[regions["signal"]].mean(), power[regions["noise"]].mean())
    if clean is not None:
        image_grey, clean_grey = (grey(each, abs(clean).max()) for each in (image, clean))
        results["psnr_db"] = decibels(1, np.mean((image_grey - clean_grey) ** 2))
        results["ssim"] = float(ssim_map(torch.tensor(image_grey)[None], torch.tensor(clean_grey)[None]).mean())
        if np.iscomplexobj(image):
            results["error_db"] = error_db(image, clean)
    if {"faint", "signal"} <= regions.keys():
        results["faint_db"] = decibels(power[regions["faint"]].mean(), power[regions["signal"]].mean())
    if "wire" in regions:
        results["wire_mm" if grid else "wire_pixels"] = wire_width(abs(image), regions["wire"], grid)
    return results


def decibels(power: Any, reference: Any) -> float:
    """Return a power ratio in dB, limited to 200 dB either way so that an exact zero gives a finite result."""
    power, reference = float(power), float(reference)
    return (
        0.0
        if power == reference
        else float(10 * np.log10(max(power, 1e-20 * reference) / max(reference, 1e-20 * power)))
    )


def grey(image: Image, peak: float | None = None) -> NDArray[np.float64]:
    """Return the B-mode image (H, W), from 0 to 1 over DYNAMIC_RANGE_DB below `peak` (by default, its maximum)."""
    envelope = abs(image).astype(float)
    return (1 + 20 * np.log10((envelope / (peak or envelope.max() or 1)).clip(1e-9)) / DYNAMIC_RANGE_DB).clip(0, 1)


def gcnr(one: NDArray[np.float64], other: NDArray[np.float64]) -> float:
    """Return the generalised CNR of two sets of pixel values: 1 minus the overlap of their histograms.

    The bins hold equal shares of the pooled values, so a monotonic grey map does not change the result.
    """
    bins = int(np.clip(min(len(one), len(other)) // PIXELS_PER_BIN, 2, GCNR_BINS))
    edges = np.quantile(np.concatenate([one, other]), np.arange(1, bins) / bins)
    shares = [np.bincount(edges.searchsorted(values), minlength=bins) / len(values) for values in (one, other)]
    return float(1 - np.minimum(*shares).sum())


def error_db(image: Image, clean: Image) -> float:
    """Return the fraction of the power of `clean` that `image` does not explain after the best complex gain, in dB."""
    image, clean = image.astype(complex).ravel(), clean.astype(complex).ravel()
    gain = np.vdot(image, clean) / (np.vdot(image, image) or 1)
    return decibels(np.sum(abs(gain * image - clean) ** 2), np.sum(abs(clean) ** 2))


def wire_width(envelope: NDArray[Any], region: NDArray[np.bool_], grid: Grid | None) -> float:
    """Return the lateral width at half amplitude, through the brightest pixel of `region` in `envelope` (H, W).

    The width is in mm if there is a grid, and otherwise in pixels.
    """
    row, column = np.unravel_index(np.where(region, envelope, -1).argmax(), envelope.shape)
    positions: Any = np.arange(envelope.shape[1])
    if grid is not None:
        positions = 1e3 * np.array(grid.columns) * (grid.rows_m[row] if grid.apex_m else 1)
    half = envelope[row, column] / 2
    edges = []
    for side in (slice(column, None), slice(column, None, -1)):
        profile, along = envelope[row, side], positions[side]
        below_half = np.flatnonzero(profile < half)
        edges.append(
            np.interp(half, profile[[below_half[0], below_half[0] - 1]], along[[below_half[0], below_half[0] - 1]])
            if below_half.size
            else along[-1]
        )
    return float(abs(edges[0] - edges[1]))
