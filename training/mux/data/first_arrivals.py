"""Checks a data set's first arrivals against its geometry, and fits the geometry to them."""

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter1d, map_coordinates
from scipy.optimize import least_squares

from usct_edge.runtime.core.errors import UsctError
from usct_edge.runtime.core.faults import Code
from usct_edge.runtime.models.mux import geometry_checks
from usct_edge.runtime.models.mux.geometry import SOFT_TISSUE_BELOW_M_S, Geometry
from usct_edge.runtime.models.mux.health import assess
from usct_edge.runtime.models.mux.limits import Limits
from usct_edge.training.mux.data.dataset import Dataset
from usct_edge.training.mux.models.deployed import metering

FRAMES = 8
SMOOTHING_PERIODS = 0.45  # the standard deviation of the low-pass filter through which arrivals are picked
PEAK_LAG_PERIODS = 0.25  # 2-D propagation and the filter together delay a pulse's peak by this much.


def check(dataset: Dataset) -> None:
    """Refuse a data set whose maps are upside down, or whose frames the runtime would mostly reject.

    The runtime rejects frames that are already processed, or that contradict the geometry.
    """
    geometry = dataset.geometry
    sample = dataset.spread(FRAMES)
    meter = metering(geometry)
    frame_check = geometry_checks.FrameCheck(geometry)
    faults, picks_us = [], []
    for index, name in enumerate(sample.samples):
        frame = sample.finite_frame(index)
        picks_us.append(_picks_us(frame, geometry))
        readings = {key: value[0].numpy() for key, value in meter(torch.from_numpy(frame)[None])._asdict().items()}
        if fault := frame_check.diagnose(frame, readings, assess(readings, geometry, Limits())):
            faults.append((name, fault))
    if 2 * len(faults) >= len(sample):
        name, fault = faults[0]
        remedy = f"pass --fit-geometry, or {fault.action}" if fault.code is Code.WRONG_GEOMETRY else fault.action
        raise UsctError(
            f"{len(faults)} of the {len(sample)} frames checked are unusable. "
            f"In {name}, {fault.reason}. Remedy: {remedy}."
        )
    _require_right_way_up(np.stack(picks_us), [sample[n][1] for n in range(len(sample))], geometry)


def fit(dataset: Dataset) -> Geometry:
    """Return the geometry whose straight rays through the true maps best explain the first arrivals.

    Arrivals determine only distances, so the first and last receivers stay where they are.
    """
    geometry = dataset.geometry
    sample = dataset.spread(FRAMES)
    picks_us = np.stack([_picks_us(sample.finite_frame(n), geometry) for n in range(len(sample))])
    maps = [sample[n][1] for n in range(len(sample))]
    _require_right_way_up(picks_us, maps, geometry)
    source_x, receiver_x, echo_lead_us = _fit_probes(picks_us[:, geometry.echo_paths], maps, geometry)
    placed = {"sources": tuple(source_x.round(2).tolist()), "receivers": tuple(receiver_x.round(2).tolist())}
    try:
        geometry = msgspec.convert(msgspec.to_builtins(geometry) | placed, Geometry)
        # A path's lead is the time at which its record would show a pulse with zero travel time.
        leads_us = dict.fromkeys(geometry.echo_paths, echo_lead_us)
        for probe, path in enumerate(geometry.through_paths):
            late_us = picks_us[:, path] - np.stack([_crossing_us(sos, probe, geometry) for sos in maps])
            # Refraction can only shorten the travel time, so the straightest rays are among the latest.
            leads_us[path] = float(np.nanquantile(late_us, 0.7))
        peak_us = round(echo_lead_us + geometry.paths[geometry.echo_paths[0]].start_us, 2)
        paths = [
            msgspec.to_builtins(path) | {"start_us": max(0.0, round(peak_us - leads_us[n], 2))}
            for n, path in enumerate(geometry.paths)
        ]
        return msgspec.convert(msgspec.to_builtins(geometry) | {"pulse_peak_us": peak_us, "paths": paths}, Geometry)
    except msgspec.ValidationError as error:
        raise UsctError(
            f"No geometry fits these first arrivals ({error}). Remedy: {geometry_checks.ACTION}."
        ) from error


def changes(before: Geometry, after: Geometry) -> str:
    """Return a message that says how far the fit moved the elements, and gives the fitted timing."""
    return (
        f"Fitted the geometry: sources moved by up to {abs(after.source_x_mm - before.source_x_mm).max():.2f} mm and "
        f"receivers by up to {abs(after.receiver_x_mm - before.receiver_x_mm).max():.2f} mm; the pulse peaks at "
        f"{after.pulse_peak_us:g} us; the paths start at {', '.join(f'{path.start_us:g}' for path in after.paths)} us."
    )


def _picks_us(frame: NDArray[np.float32], geometry: Geometry) -> NDArray[np.float64]:
    """Return the arrival times in us, (path, source, receiver). A silent trace gives NaN.

    Each is the time of the low-passed trace's maximum, interpolated between samples, less PEAK_LAG_PERIODS.
    """
    width = SMOOTHING_PERIODS * geometry.rate_mhz / geometry.pulse_mhz
    smooth = gaussian_filter1d(frame, width, axis=2, mode="constant")
    peak = smooth.argmax(2)[:, :, None].clip(1, geometry.samples - 2)
    before, at, after = (np.take_along_axis(smooth, peak + step, 2)[:, :, 0].astype(float) for step in (-1, 0, 1))
    curvature = before - 2 * at + after
    samples = peak[:, :, 0] + (before - after) / np.where(curvature < 0, 2 * curvature, np.nan)
    return samples / geometry.rate_mhz - PEAK_LAG_PERIODS / geometry.pulse_mhz


def _surface_slowness(maps: list[NDArray[np.float32]], geometry: Geometry) -> NDArray[np.float64]:
    """Return the slowness of the map's row at each probe, (frame, probe, column), in us/mm."""
    rows = [0 if probe == geometry.top_probe else -1 for probe in geometry.probes]
    return 1e3 / np.stack(maps)[:, rows].astype(float)


def _require_right_way_up(picks_us: NDArray[np.float64], maps: list[NDArray[np.float32]], geometry: Geometry) -> None:
    """Refuse upside-down maps. The direct wave must travel along each probe at the speed of the map's row there."""
    x_mm = geometry.receiver_x_mm
    direct_us = picks_us[:, geometry.echo_paths]
    step = max(1, round(geometry.wavelength_mm / np.diff(x_mm).mean()))
    middle_mm = (x_mm[step:] + x_mm[:-step]) / 2
    measured = abs(direct_us[..., step:] - direct_us[..., :-step]) / (x_mm[step:] - x_mm[:-step])
    apart = abs(middle_mm - x_mm[np.nan_to_num(direct_us, nan=np.inf).argmin(3)][..., None]) / geometry.wavelength_mm
    near = (apart > 1.5) & (apart < 6) & np.isfinite(measured)
    true = _surface_slowness(maps, geometry)[:, :, None, np.round(middle_mm / geometry.pixel_mm).astype(int)]
    as_given, flipped = (abs(measured - slowness)[near].clip(max=0.1).sum() for slowness in (true, true[:, ::-1]))
    if flipped < 0.6 * as_given:
        raise UsctError(
            f"The direct waves say that the {geometry.top_probe} probe lies on the maps' last row, not their first. "
            "Reverse the maps' rows, or change top_probe in the geometry."
        )


def _fit_probes(
    picks_us: NDArray[np.float64], maps: list[NDArray[np.float32]], geometry: Geometry
) -> tuple[NDArray[np.float64], NDArray[np.float64], float]:
    """Fit direct waves (frame, probe, source, receiver). Return source x and receiver x (mm), and the lead (us)."""
    slowness = _surface_slowness(maps, geometry)
    along_us = np.cumsum(slowness, 2) * geometry.pixel_mm - slowness * geometry.pixel_mm / 2
    columns_mm = np.arange(geometry.columns) * geometry.pixel_mm
    # Each source lies under the apex of its arrivals. Further out, waves dive through faster tissue.
    source_x = np.median(geometry.receiver_x_mm[np.nan_to_num(picks_us, nan=np.inf).argmin(3)], (0, 1))
    offset_wavelengths = abs(geometry.receiver_x_mm - source_x[:, None]) / geometry.wavelength_mm
    frame, probe, source, receiver = np.nonzero(
        np.isfinite(picks_us) & (offset_wavelengths > 0.8) & (offset_wavelengths < 6)
    )
    if len(set(source)) < len(source_x):
        raise UsctError("Some source is silent in every frame checked, so its position cannot be fitted.")
    # The receivers form one array, so their shifts are a sum of a few sine modes that are zero at both ends.
    phase = np.linspace(0, np.pi, len(geometry.receiver_x_mm))
    modes = np.sin(phase[:, None] * np.arange(1, 4))

    def time_along_us(x_mm: NDArray[np.float64]) -> NDArray[np.float64]:
        column = np.clip(x_mm / geometry.pixel_mm, 0, len(columns_mm) - 1)
        return map_coordinates(along_us, [frame, probe, column], order=1)

    def misfit_us(guess: NDArray[np.float64]) -> NDArray[np.float64]:
        receiver_x = geometry.receiver_x_mm + modes @ guess[1:4]
        flight_us = abs(time_along_us(receiver_x[receiver]) - time_along_us(guess[4:][source]))
        # At short offsets a receiver shift looks like a change of tissue speed, so the shifts are regularised.
        return np.r_[
            picks_us[frame, probe, source, receiver] - flight_us - guess[0], guess[1:4] / geometry.wavelength_mm
        ]

    start = np.r_[np.nanmedian(np.nanmin(picks_us, 3)), np.zeros(3), source_x.clip(0.01, geometry.width_mm - 0.01)]
    best = least_squares(misfit_us, start, loss="soft_l1", f_scale=0.03 / geometry.pulse_mhz).x
    receiver_x = geometry.receiver_x_mm + modes @ best[1:4]
    return best[4:].clip(0, geometry.width_mm), receiver_x.clip(0, geometry.width_mm), float(best[0])


def _crossing_us(sos: NDArray[np.float32], probe: int, geometry: Geometry) -> NDArray[np.float64]:
    """Return the straight-ray travel times from this probe to the other, (source, receiver); NaN through bone."""
    share = np.linspace(0, 1, geometry.rows)
    row = (share if geometry.probes[probe] == geometry.top_probe else 1 - share) * (geometry.rows - 1)
    column = (geometry.source_x_mm[:, None, None] + geometry.offset_mm[..., None] * share) / geometry.pixel_mm
    speed = map_coordinates(sos, np.broadcast_arrays(row, column), order=1, mode="nearest")
    time_us = geometry.distance_mm[geometry.through_paths[probe]] * (1e3 / speed).mean(2)
    return np.where(speed.max(2) < SOFT_TISSUE_BELOW_M_S, time_us, np.nan)
