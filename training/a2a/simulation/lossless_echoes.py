"""The RF of point scatterers in water, from PyMUST."""

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.core.errors import UsctError
from usct_edge.training.a2a.simulation.phantoms import Points
from usct_edge.training.a2a.simulation.probes import BANDWIDTH, KERF_M, SPEED_M_S, Probe


def lossless_echoes(probe: Probe, at_m: Points, strength: NDArray[np.float64]) -> NDArray[np.float32]:
    """Return the RF, (transmit, sample, element), of scatterers at x + iz."""
    import pymust

    if np.lib.NumpyVersion(np.__version__) < "2.0.0":
        raise UsctError(f"PyMUST needs NumPy 2, and this is {np.__version__}. Run: pip install 'numpy>=2'")
    channels = np.zeros(probe.shape, np.float32)
    for recorded, delays_s in zip(channels, probe.delays_s, strict=True):
        # PyMUST switches off the elements whose delay is NaN, and leaves them off, so each transmit has new settings.
        settings = pymust.getparam("P4-2v")
        settings.fc = probe.centre_hz
        settings.fs = probe.sampling_hz
        settings.c = SPEED_M_S
        settings.bandwidth = 100 * BANDWIDTH
        settings.Nelements = probe.elements
        settings.pitch = probe.pitch_m
        settings.kerf = KERF_M
        settings.width = probe.pitch_m - KERF_M
        rf = pymust.simus(at_m.real[None], at_m.imag[None], strength[None], delays_s[None], settings)[0]
        rf = rf[probe.record.start : probe.record.stop]
        recorded[: len(rf)] = rf
    return channels
