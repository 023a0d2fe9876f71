"""The bundled model on gels and water, which have no anatomy to lean on."""

import numpy as np
import pytest

from usct_edge.training.mux.simulation.fast_solver import simulate

Z_MM, X_MM = np.indices((401, 161)) * 0.375


def test_inclusions_in_a_gel_are_measured_and_not_named(engine):
    centres = {1500: (25, 18), 1580: (45, 42)}
    apart_mm = {speed: np.hypot(Z_MM - z, X_MM - x) for speed, (z, x) in centres.items()}
    gel = sum((speed - 1540) * (distance < 7.5) for speed, distance in apart_mm.items()) + 1540
    result = engine(simulate(np.float32(gel), engine.geometry))
    for speed, distance in apart_mm.items():
        assert result.region(distance < 5.5).mean_m_s == pytest.approx(speed, abs=12)


def test_plain_water_is_flat(engine):
    result = engine(simulate(np.full((401, 161), 1482, np.float32), engine.geometry))
    assert (abs(result.sos - 1482) <= 8).mean() >= 0.99
