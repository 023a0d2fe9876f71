"""Solves the constant-density scalar wave equation with Deepwave, as the reference, on finer grids, and on GPUs."""

import math
import warnings
from dataclasses import dataclass, replace

import deepwave
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from usct_edge.runtime.models.mux.geometry import Geometry
from usct_edge.training.mux.simulation.fast_solver import Absorber
from usct_edge.training.mux.simulation.grids import FAST_BAND, FINE, band_limit, cells_per_pixel, pulse_taper, upsample

WINDOW = 4  # cells: half the width of Deepwave's window for an element between cells
STABLE_COURANT = {4: 0.6, 8: 0.54}  # speed x step / cell, by stencil order; the 2-D limits are 0.612 and 0.555


@dataclass(frozen=True)
class Fidelity:
    """The grid, absorber and pulse bandwidth of one level of accuracy."""

    cells: float  # per pixel, where a wavelength spans four pixels or more
    absorber: int  # cells of perfectly matched layer
    band: float | None  # the pulse is halved at this multiple of its centre frequency; None solves as OpenPros does
    absorber_tuning: float = 1.0  # the multiple of the centre frequency that the layer is tuned to

    def with_absorber(self, absorber: Absorber) -> "Fidelity":
        """Return this fidelity with the absorber's thickness and tuning. OpenPros's own grid is returned unchanged."""
        if self.band is None:
            return self
        return replace(self, absorber=round(absorber.cells * self.cells), absorber_tuning=absorber.tuning)


FIDELITIES = {
    "fine": Fidelity(cells=FINE, absorber=24, band=None),
    "medium": Fidelity(cells=1.5, absorber=12, band=1.7),
    "fast": Fidelity(cells=1, absorber=8, band=FAST_BAND),
}


def simulate(sos: Tensor, geometry: Geometry, fidelity: Fidelity) -> Tensor:
    """Turn a (rows, columns) map in m/s into a (path, source, time, receiver) frame, on the map's device."""
    cells = fidelity.cells * cells_per_pixel(geometry)
    cell_mm = geometry.pixel_mm / cells
    sources, receivers = (
        _elements(x_mm, geometry) / cell_mm for x_mm in (geometry.source_x_mm, geometry.receiver_x_mm)
    )
    order = 4 if fidelity.band is None else 8
    substeps = math.ceil(1.02e-3 * float(sos.max()) / (STABLE_COURANT[order] * cell_mm * geometry.rate_mhz))
    if fidelity.band is None:
        substeps = max(substeps, math.ceil(100 * geometry.pulse_mhz / geometry.rate_mhz))
        speed = upsample(sos, cells)
        origin = (cells - 1) / 2
        sources, receivers = ((where + origin).round().long() for where in (sources, receivers))
    else:
        margin = _margin(torch.cat([sources, receivers]))
        speed = band_limit(sos, cells, (int(margin[0]), int(margin[1])))
        sources, receivers = ((where + margin).float() for where in (sources, receivers))

    step_us = 1 / (geometry.rate_mhz * substeps)
    # A band-limited pulse starts before time zero, and its record fades out after the last sample kept.
    lead = 0 if fidelity.band is None else round(5 / geometry.pulse_mhz / step_us)
    starts = [lead + round(path.start_us / step_us) for path in geometry.paths]
    steps = max(starts) + geometry.samples * substeps + lead
    pulse = deepwave.wavelets.ricker(geometry.pulse_mhz, steps, step_us, geometry.pulse_peak_us + lead * step_us)
    pulse = pulse.to(sos.device)
    if fidelity.band is not None:
        frequency = torch.fft.rfftfreq(steps, step_us, device=sos.device)
        pulse = torch.fft.irfft(
            torch.fft.rfft(pulse) * pulse_taper(frequency, fidelity.band * geometry.pulse_mhz), steps
        )
        pulse = deepwave.time_dispersion.correct_source(pulse, step_us)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "At least six grid cells")  # a rule for the fourth-order stencil
        warnings.simplefilter("ignore", deepwave.MigrationWarning)  # It concerns releases that we do not support.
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
    """Return each element's depth and lateral position in mm, (element, 2), with the first probe's elements first."""
    depths = [0.0 if probe == geometry.top_probe else geometry.depth_mm for probe in geometry.probes]
    return torch.tensor([(z, x) for z in depths for x in x_mm], dtype=torch.float64)


def _margin(elements: Tensor) -> Tensor:
    """Return the cells to add along each axis, so that the interpolation windows of off-grid elements fit."""
    between = (elements - elements.round()).abs() > 1e-6
    near_edge = torch.minimum(elements, elements.amax(0) - elements) < WINDOW
    return WINDOW * (between & near_edge).any(0)
