"""A simulated data set in OpenPros's one-sample layout. Each sample depends only on the seed and its number."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray
from tqdm import tqdm

from usct_edge.runtime.errors import UsctError, reading
from usct_edge.runtime.files import write_whole, written
from usct_edge.runtime.geometry import Geometry, read_geometry
from usct_edge.training.mux.dataset import read_map
from usct_edge.training.mux.phantoms import pelvis
from usct_edge.training.mux.solver import FIDELITIES, simulate

GEOMETRY_FILE, RECIPE_FILE = "geometry.toml", "simulation.json"


class Recipe(msgspec.Struct, frozen=True):
    geometry: Geometry
    seed: int
    fidelity: str
    dtype: str


def write_phantoms(folder: Path, recipe: Recipe, count: int, device: torch.device, workers: int = 1) -> int:
    """Make whichever of the first `count` samples are missing, and return how many that was."""
    _claim(folder, recipe)
    missing = [number for number in range(count) if not all(map(_is_whole, _paths(folder, recipe, number)))]
    make = partial(_write_sample, folder, recipe, device)
    progress = partial(tqdm, desc="Simulating", total=count, initial=count - len(missing), unit="frame", disable=None)
    if workers == 1:
        list(progress(map(make, missing)))
    else:
        with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), torch.set_num_threads, (1,)) as pool:
            list(progress(pool.map(make, missing)))
    return len(missing)


def write_scan(folder: Path, recipe: Recipe, own_map: Path, device: torch.device) -> None:
    """Simulate a map of the user's own."""
    sos, paths = read_map(own_map, recipe.geometry), _named_paths(folder, own_map.stem)
    if paths[0].exists():
        raise UsctError(f"{paths[0]} already exists. Choose another --output.")
    _claim(folder, recipe)
    _save(paths, simulate(torch.from_numpy(sos).to(device), recipe.geometry, FIDELITIES[recipe.fidelity]), sos, recipe)


def geometry_of(data: Path, given: Path | None) -> Geometry:
    """The geometry given, or else the one stored with the data, or else OpenPros's."""
    return read_geometry(given or (data / GEOMETRY_FILE if (data / GEOMETRY_FILE).exists() else None))


def require_geometry(data: Path, geometry: Geometry) -> None:
    """Refuse data that says it is from another scanner. A fitted geometry may differ from it a little."""
    if not (data / GEOMETRY_FILE).exists():
        return
    stored = geometry_of(data, None)
    sizes = [
        (g.frame_shape, g.rows, g.columns, g.pixel_mm, g.rate_mhz, g.pulse_mhz, g.top_probe) for g in (stored, geometry)
    ]
    if sizes[0] != sizes[1] or abs(stored.arrival_us(1500) - geometry.arrival_us(1500)).max() > 0.5 / stored.pulse_mhz:
        raise UsctError(f"{data / GEOMETRY_FILE} is not the model's geometry. Use a model that was trained for it.")


def summary(folder: Path) -> dict[str, Any] | None:
    """How a folder was simulated, if it was."""
    recipe = _recipe_of(folder)
    return None if recipe is None else {"seed": recipe.seed, "fidelity": recipe.fidelity, "dtype": recipe.dtype}


def _recipe_of(folder: Path) -> Recipe | None:
    if not (folder / RECIPE_FILE).exists():
        return None
    with reading(folder / RECIPE_FILE, "a simulation's settings"):
        return msgspec.json.decode((folder / RECIPE_FILE).read_bytes(), type=Recipe)


def _named_paths(folder: Path, name: str) -> tuple[Path, Path]:
    return folder / "data" / f"{name}_data.npy", folder / "sos" / f"{name}_sos.npy"


def _paths(folder: Path, recipe: Recipe, number: int) -> tuple[Path, Path]:
    return _named_paths(folder, f"pelvis_{recipe.seed}_{number:06}")


def _is_whole(path: Path) -> bool:
    try:
        np.lib.format.open_memmap(path, "r")
    except (FileNotFoundError, ValueError):
        return False
    return True


def _claim(folder: Path, recipe: Recipe) -> None:
    if earlier := _recipe_of(folder):
        if changed := [name for name in recipe.__struct_fields__ if getattr(earlier, name) != getattr(recipe, name)]:
            raise UsctError(
                f"{folder} was simulated with another {' and '.join(changed)}. Repeat the options that are in its "
                f"{RECIPE_FILE}, or choose another --output."
            )
        return
    if not (folder / GEOMETRY_FILE).exists():
        write_whole(folder / GEOMETRY_FILE, msgspec.toml.encode(recipe.geometry))
    elif read_geometry(folder / GEOMETRY_FILE) != recipe.geometry:
        raise UsctError(
            f"{folder / GEOMETRY_FILE} is another geometry. Pass it as --geometry, or choose another --output."
        )
    write_whole(folder / RECIPE_FILE, msgspec.json.encode(recipe))


def _write_sample(folder: Path, recipe: Recipe, device: torch.device, number: int) -> None:
    rng = np.random.default_rng([recipe.seed, number])
    sos = pelvis(recipe.geometry, rng)
    fidelity = FIDELITIES[recipe.fidelity]
    if fidelity.band is not None:
        # Every solver's edges reflect a little, each in its own way. Varying ours keeps a model from relying on them.
        absorber = round(fidelity.absorber * rng.uniform(0.75, 1.6))
        fidelity = replace(fidelity, absorber=absorber, absorber_tuning=rng.uniform(0.2, 1.4))
    frame = simulate(torch.from_numpy(sos).to(device), recipe.geometry, fidelity)
    _save(_paths(folder, recipe, number), frame, sos, recipe)


def _save(paths: tuple[Path, Path], frame: torch.Tensor, sos: NDArray[np.float32], recipe: Recipe) -> None:
    waveforms = frame.flatten(0, 1).to(getattr(torch, recipe.dtype)).cpu().numpy()
    arrays: tuple[NDArray[Any], ...] = waveforms[None], sos[None, None]
    for path, array in zip(paths, arrays, strict=True):
        with written(path) as stream:
            np.save(stream, array)
