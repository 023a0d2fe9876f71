"""Waveforms from a speed map: the constant-density scalar wave equation, solved by Deepwave."""

import math
import warnings
from dataclasses import dataclass

import deepwave
import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from usct_edge.runtime.geometry import Geometry

FINE = 3  # OpenPros defines its medium as the map upsampled bilinearly by this factor.
WINDOW = 4  # cells: half the width of Deepwave's window for an element between cells
STABLE_COURANT = {4: 0.6, 8: 0.54}  # speed x step / cell, by stencil order; the 2-D limits are 0.612 and 0.555


@dataclass(frozen=True)
class Fidelity:
    cells: float  # to a pixel, where a wavelength spans four pixels or more
    absorber: int  # cells of perfectly matched layer
    band: float | None  # the pulse is halved at this multiple of its centre frequency; None solves as OpenPros does
    absorber_tuning: float = 1.0  # the multiple of the centre frequency that the layer is tuned to


FIDELITIES = {
    "fine": Fidelity(cells=FINE, absorber=24, band=None),
    "medium": Fidelity(cells=1.5, absorber=12, band=1.7),
    "fast": Fidelity(cells=1, absorber=8, band=1.15),
}


def simulate(sos: Tensor, geometry: Geometry, fidelity: Fidelity) -> Tensor:
    """Turn a (rows, columns) map in m/s into a (path, source, time, receiver) frame, on the map's device."""
    cells = fidelity.cells * math.ceil(3.9 * geometry.pixel_mm / geometry.wavelength_mm)
    cell_mm = geometry.pixel_mm / cells
    sources, receivers = (
        _elements(x_mm, geometry) / cell_mm for x_mm in (geometry.source_x_mm, geometry.receiver_x_mm)
    )
    order = 4 if fidelity.band is None else 8
    substeps = math.ceil(1.02e-3 * float(sos.max()) / (STABLE_COURANT[order] * cell_mm * geometry.rate_mhz))
    if fidelity.band is None:
        substeps = max(substeps, math.ceil(100 * geometry.pulse_mhz / geometry.rate_mhz))
        speed, origin = _upsample(sos, cells), (cells - 1) / 2
        sources, receivers = ((where + origin).round().long() for where in (sources, receivers))
    else:
        margin = _margin(torch.cat([sources, receivers]))
        speed = _band_limit(sos, cells, margin)
        sources, receivers = ((where + margin).float() for where in (sources, receivers))

    step_us = 1 / (geometry.rate_mhz * substeps)
    # A band-limited pulse starts before time zero, and its record fades out after the last sample kept.
    lead = 0 if fidelity.band is None else round(5 / geometry.pulse_mhz / step_us)
    starts = [lead + round(path.start_us / step_us) for path in geometry.paths]
    steps = max(starts) + geometry.samples * substeps + lead
    pulse = deepwave.wavelets.ricker(geometry.pulse_mhz, steps, step_us, geometry.pulse_peak_us + lead * step_us)
    pulse = pulse.to(sos.device)
    if fidelity.band is not None:
        # Frequencies that the grid cannot carry would ring through the whole record.
        frequency = torch.fft.rfftfreq(steps, step_us, device=sos.device) / (fidelity.band * geometry.pulse_mhz)
        pulse = torch.fft.irfft(torch.fft.rfft(pulse) * 0.5 ** (frequency**8), steps)
        pulse = deepwave.time_dispersion.correct_source(pulse, step_us)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "At least six grid cells")  # a rule for the fourth-order stencil
        warnings.simplefilter("ignore", deepwave.MigrationWarning)  # about releases older than we accept
        traces = deepwave.scalar(
            speed * 1e-3,  # Deepwave takes any consistent units: here mm and us.
            cell_mm,
            step_us,
            source_amplitudes=(-pulse / cell_mm**2).repeat(len(sources), 1, 1),
            source_locations=sources[:, None].to(sos.device),
            receiver_locations=receivers.repeat(len(sources), 1, 1).to(sos.device),
            accuracy=4 if order == 4 else 8,
            pml_width=fidelity.absorber,
            pml_freq=geometry.pulse_mhz * fidelity.absorber_tuning,
            courant_number=STABLE_COURANT[order] * math.sqrt(2) * 1.001,
        )[-1]
    if fidelity.band is not None:
        traces[..., -lead:] *= torch.hann_window(2 * lead, device=sos.device)[lead:]
        traces = deepwave.time_dispersion.correct_receivers(traces, step_us)
    traces = traces.unflatten(1, (2, -1)).unflatten(0, (2, -1))
    records = [
        traces[fires, :, listens, :, start::substeps][..., : geometry.samples]
        for (fires, listens), start in zip(geometry.path_probes, starts, strict=True)
    ]
    return torch.stack(records).transpose(2, 3).contiguous()


def _elements(x_mm: NDArray[np.float64], geometry: Geometry) -> Tensor:
    """(element, 2): depth and lateral position in mm, the first probe's elements first."""
    depths = [0.0 if probe == geometry.top_probe else geometry.depth_mm for probe in geometry.probes]
    return torch.tensor([(z, x) for z in depths for x in x_mm], dtype=torch.float64)


def _margin(elements: Tensor) -> Tensor:
    """The cells to add along each axis, so that the windows of elements between cells fit in the grid."""
    between = (elements - elements.round()).abs() > 1e-6
    near_edge = torch.minimum(elements, elements.amax(0) - elements) < WINDOW
    return WINDOW * (between & near_edge).any(0)


def _upsample(sos: Tensor, factor: float) -> Tensor:
    return F.interpolate(sos[None, None], scale_factor=factor, mode="bilinear")[0, 0]


def _band_limit(sos: Tensor, cells: float, margin: Tensor) -> Tensor:
    """The fine medium on a coarser grid, whose cell `margin` is the centre of the first pixel."""
    # Scattering is linear in squared slowness, so that is what the grid must keep within its band.
    slowness2 = _upsample(sos, FINE) ** -2
    down, across = (_lanczos(pixels, cells, int(m)).to(sos.device) for pixels, m in zip(sos.shape, margin, strict=True))
    return (down @ slowness2 @ across.T).clamp(min=float(1.02 * sos.max()) ** -2) ** -0.5


def _lanczos(pixels: int, cells: float, margin: int) -> Tensor:
    """(solver cell, fine cell) weights, with the edge values continued outwards as the absorber does."""
    solver = (torch.arange(math.ceil((pixels - 1) * cells) + 1 + 2 * margin) - margin) / cells
    fine = torch.arange(-8 * FINE, (pixels + 8) * FINE)
    apart = (solver[:, None] - (fine - FINE // 2) / FINE) * min(cells, FINE)
    weights = torch.sinc(apart) * torch.sinc(apart / 4) * (apart.abs() < 4)
    weights = torch.zeros(len(solver), pixels * FINE).index_add_(1, fine.clamp(0, pixels * FINE - 1), weights)
    return weights / weights.sum(1, keepdim=True)
