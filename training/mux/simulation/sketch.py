"""Random shapes and textures over a map, from which phantoms are drawn."""

import copy

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter, map_coordinates

from usct_edge.runtime.models.mux.geometry import Geometry

Field = NDArray[np.float64]

DEPTH = 150.0  # Shapes are drawn in mm for this distance between the probes, and scaled to any other.


class Sketch:
    """Draws fields of (rows, columns). `z` runs from the map's first row and `x` from its centre line, in mm."""

    def __init__(self, geometry: Geometry, rng: np.random.Generator) -> None:
        self.rng = rng
        self.pixel = DEPTH / (geometry.rows - 1)
        self.half_width = self.pixel * (geometry.columns - 1) / 2
        self.z, self.x = np.meshgrid(
            np.linspace(0, DEPTH, geometry.rows),
            np.linspace(-self.half_width, self.half_width, geometry.columns),
            indexing="ij",
        )
        self.slice_angle = rng.uniform(0, np.pi)  # the direction in which a segmented scan's slices run

    def on_voxels(self) -> "Sketch":
        """Return a sketch whose shapes are stair-stepped, as in segmented CT and MRI. The steps scatter sound."""
        angle = self.slice_angle
        voxel_mm = self.rng.uniform(0.6, 1.6)
        slice_mm = self.rng.uniform(0.8, 4.5)
        along, across = self.axes(*self.somewhere(0, DEPTH), angle)
        shift_along, shift_across = (
            np.round(along / voxel_mm) * voxel_mm - along,
            np.round(across / slice_mm) * slice_mm - across,
        )
        stepped = copy.copy(self)
        stepped.x = self.x + shift_along * np.cos(angle) - shift_across * np.sin(angle)
        stepped.z = self.z + shift_along * np.sin(angle) + shift_across * np.cos(angle)
        return stepped

    def axes(self, z: float, x: float, angle: float) -> tuple[Field, Field]:
        """Return coordinates along and across a line through (z, x), tilted by `angle` from the horizontal."""
        dz, dx = self.z - z, self.x - x
        return dx * np.cos(angle) + dz * np.sin(angle), dz * np.cos(angle) - dx * np.sin(angle)

    def noise(self, grain: float, stretch: float = 1.0, angle: float | None = None) -> Field:
        """Return a smooth field of unit variance, with blobs about `grain` wide and `stretch` times as long."""
        along, across = self.axes(0, 0, self.rng.uniform(0, np.pi) if angle is None else angle)
        coordinates = np.array([along * 4 / (grain * stretch), across * 4 / grain])
        coordinates -= coordinates.min((1, 2), keepdims=True)
        white = self.rng.standard_normal(coordinates.max((1, 2)).astype(int) + 8)
        return map_coordinates(gaussian_filter(white, 1.5, mode="wrap") * (3 * np.sqrt(np.pi)), coordinates, order=1)

    def organ(self, z: float, x: float, long: float, short: float, angle: float, lumps: float = 0.12) -> Field:
        """Return the approximate distance in mm outside an irregular ellipse with these half-axes; negative inside."""
        along, across = self.axes(z, x, angle)
        radius = np.hypot(along / long, across / short)
        if lumps:
            taper = np.exp(self.rng.uniform(-0.4, 0.4) * np.clip(along / long, -1, 1))
            radius = np.hypot(along / long, across / (short * taper))
            radius += self.rng.uniform(0, lumps) * self.noise(max(3.0, 1.2 * short))
        return (radius - 1) * short

    def curve(self, z: float, x: float, angle: float) -> tuple[Field, Field]:
        """Return coordinates along and across a gently bent line."""
        along, across = self.axes(z, x, angle)
        return along, across + self.rng.normal(0, 0.004) * along**2 + self.rng.uniform(0, 1.5) * self.noise(30)

    def somewhere(self, top: float, bottom: float, reach: float = 1.0) -> tuple[float, float]:
        """Return a random (z, x) between two depths, with |x| at most `reach` times the map's half-width."""
        return self.rng.uniform(top, bottom), self.rng.uniform(-reach, reach) * self.half_width

    def log_uniform(self, least: float, most: float) -> float:
        """Draw a number from a log-uniform distribution between the two limits."""
        return float(np.exp(self.rng.uniform(np.log(least), np.log(most))))
