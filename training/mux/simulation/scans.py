"""Writes simulated data sets in OpenPros's one-sample layout. Each sample depends only on the seed and its number."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import is_zipfile

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from usct_edge.runtime.core.errors import UsctError, reading
from usct_edge.runtime.core.files import atomic_open, atomic_write, clear_abandoned
from usct_edge.runtime.models.mux.geometry import Geometry, read_geometry
from usct_edge.runtime.readers import lowband, npy
from usct_edge.runtime.readers.arrays import is_array_file
from usct_edge.runtime.readers.frames import counting_order
from usct_edge.training.mux.data.dataset import count_maps, read_map, sample_name
from usct_edge.training.mux.data.stated_geometry import GEOMETRY_FILE
from usct_edge.training.mux.models.blocks import Blocks
from usct_edge.training.mux.simulation import fast_solver
from usct_edge.training.mux.simulation.phantoms import phantom

MIN_FRAMES_PER_WORKER = 8  # A worker takes seconds to import PyTorch.
RECIPE_FILE = "simulation.json"
WAVEFORMS_FOLDER = "data"
MAPS_FOLDER = "sos"


class Recipe(msgspec.Struct, frozen=True):
    """The settings of a simulation. They are stored with the data, and later runs in that folder must match them."""

    geometry: Geometry
    seed: int
    fidelity: str
    dtype: str
    compact: bool = False


class Scan(NamedTuple):
    """One sample to simulate. `number` is a phantom's number, or the index of a user's map in the file `own_map`."""

    name: str
    number: int
    own_map: Path | None = None


def phantom_scans(recipe: Recipe, count: int) -> list[Scan]:
    """List the first `count` phantoms of the recipe's seed."""
    return [Scan(f"pelvis_{recipe.seed}_{number:06}", number) for number in range(count)]


def own_scans(maps: Path, geometry: Geometry) -> list[Scan]:
    """List every map in a file, or in the files under a folder. Each is read, so a bad one stops the work at once."""
    scans: dict[str, Scan] = {}
    for path in sorted(filter(is_array_file, maps.rglob("*")), key=counting_order) if maps.is_dir() else [maps]:
        count = count_maps(path, geometry)
        for position in range(count):
            read_map(path, geometry, position)
            name = sample_name(path) + (f"_{position:06}" if count > 1 else "")
            if name in scans:
                raise UsctError(f"{path} and {scans[name].own_map} would both be saved as {name}. Rename one.")
            scans[name] = Scan(name, position, path)
    if not scans:
        raise UsctError(f"{maps} holds no maps. Save each as a .npy file of ({geometry.rows}, {geometry.columns}).")
    return list(scans.values())


def write_scans(folder: Path, recipe: Recipe, scans: list[Scan], device: torch.device, workers: int | None) -> int:
    """Simulate the scans that are missing or cut short, and return their number. By default all cores are used."""
    _store_or_check_recipe(folder, recipe)
    for each in (folder, folder / WAVEFORMS_FOLDER, folder / MAPS_FOLDER):
        clear_abandoned(each)
    missing = [scan for scan in scans if not _is_done(folder, recipe, scan)]
    if workers is None:
        # Deepwave spreads one frame over the cores by itself.
        workers = (
            min(torch.get_num_threads(), len(missing) // MIN_FRAMES_PER_WORKER)
            if _uses_fast_solver(recipe, device)
            else 1
        )
    make = partial(_write_scan, folder, recipe, device)
    done = len(scans) - len(missing)
    progress = partial(tqdm, desc="Simulating", total=len(scans), initial=done, unit="frame", disable=None)
    if workers <= 1:
        list(progress(map(make, missing)))
    else:
        with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _keep_to_one_thread) as pool:
            list(progress(pool.map(make, missing)))
    return len(missing)


def summary(folder: Path) -> dict[str, Any] | None:
    """Return a folder's simulation settings without the geometry, or None if it has no record of them."""
    if (recipe := _recipe_of(folder)) is None:
        return None
    return {name: value for name, value in msgspec.structs.asdict(recipe).items() if name != "geometry"}


def _recipe_of(folder: Path) -> Recipe | None:
    if not (folder / RECIPE_FILE).exists():
        return None
    with reading(folder / RECIPE_FILE, "a simulation's settings"):
        return msgspec.json.decode((folder / RECIPE_FILE).read_bytes(), type=Recipe)


def _paths(folder: Path, recipe: Recipe, scan: Scan) -> tuple[Path, Path]:
    suffix = lowband.SUFFIX if recipe.compact else ".npy"
    return folder / WAVEFORMS_FOLDER / f"{scan.name}_data{suffix}", folder / MAPS_FOLDER / f"{scan.name}_sos.npy"


def _is_whole(path: Path) -> bool:
    """Return whether a simulated file exists and has its full length. An archive's index lies at its end."""
    if path.suffix == lowband.SUFFIX:
        return is_zipfile(path)
    try:
        with path.open("rb") as stream:
            return npy.read_header(stream).nbytes == path.stat().st_size - stream.tell()
    except (FileNotFoundError, ValueError):
        return False


def _is_done(folder: Path, recipe: Recipe, scan: Scan) -> bool:
    waveforms, sos = _paths(folder, recipe, scan)
    if not (_is_whole(waveforms) and _is_whole(sos)):
        return False
    geometry = recipe.geometry
    if scan.own_map and (read_map(sos, geometry) != read_map(scan.own_map, geometry, scan.number)).any():
        raise UsctError(f"{waveforms} already exists, for another map. Rename {scan.own_map}, or change --output.")
    return True


def _store_or_check_recipe(folder: Path, recipe: Recipe) -> None:
    """Store the recipe and the geometry in the folder, or refuse if it already holds different ones."""
    earlier = _recipe_of(folder)
    if changed := [
        name for name in recipe.__struct_fields__ if getattr(earlier or recipe, name) != getattr(recipe, name)
    ]:
        raise UsctError(
            f"{folder} was simulated with another {' and '.join(changed)}. Repeat the options that are in its "
            f"{RECIPE_FILE}, or choose another --output."
        )
    path = folder / GEOMETRY_FILE
    geometry = msgspec.toml.encode(recipe.geometry)
    found = path.read_bytes() if path.exists() else b""
    is_cut = earlier is not None and found != geometry and geometry.startswith(found)
    if is_cut or not path.exists():
        atomic_write(path, geometry)
    elif earlier is None and read_geometry(path) != recipe.geometry:
        raise UsctError(f"{path} is another geometry. Pass it as --geometry, or choose another --output.")
    if earlier is None:
        atomic_write(folder / RECIPE_FILE, msgspec.json.encode(recipe))


def _keep_to_one_thread() -> None:
    torch.set_num_threads(1)
    threadpool_limits(1)


def _uses_fast_solver(recipe: Recipe, device: torch.device) -> bool:
    return recipe.fidelity == "fast" and device.type == "cpu"


@lru_cache(maxsize=1)
def _low_band(geometry: Geometry) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    return Blocks(geometry).factors()


def _write_scan(folder: Path, recipe: Recipe, device: torch.device, scan: Scan) -> None:
    geometry = recipe.geometry
    if scan.own_map is None:
        rng = np.random.default_rng([recipe.seed, scan.number])
        sos = phantom(geometry, rng)
        absorber = fast_solver.Absorber.drawn(rng)
    else:
        sos = read_map(scan.own_map, geometry, scan.number)
        absorber = fast_solver.Absorber()
    block_basis, basis = _low_band(geometry) if recipe.compact else (None, None)
    if _uses_fast_solver(recipe, device):
        frame = fast_solver.simulate(sos, geometry, absorber, basis)
    else:
        from usct_edge.training.mux.simulation import reference_solver

        fidelity = reference_solver.FIDELITIES[recipe.fidelity].with_absorber(absorber)
        frame = reference_solver.simulate(torch.from_numpy(sos).to(device), geometry, fidelity).cpu().numpy()
        frame = frame if basis is None else basis @ frame
    channels = frame.reshape(-1, *frame.shape[2:])
    waveforms_path, sos_path = _paths(folder, recipe, scan)
    with atomic_open(waveforms_path) as stream:
        if block_basis is None:
            np.save(stream, channels[None].astype(recipe.dtype))
        else:
            by_block = channels.reshape(len(channels), -1, len(block_basis), channels.shape[2])
            fp16_blocks = torch.from_numpy(by_block).half().numpy()  # NumPy's own cast is slow on subnormal numbers.
            lowband.write(stream, fp16_blocks, block_basis, geometry.samples)
    with atomic_open(sos_path) as stream:
        np.save(stream, sos[None, None])
