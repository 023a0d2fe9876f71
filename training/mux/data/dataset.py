"""Waveforms paired with their true maps, read in place from OpenPros's layouts or from `simulate usct`."""

import hashlib
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.core.errors import UsctError, reading
from usct_edge.runtime.models.mux.frames import Stack, by_path, expected, frame_shapes, holding, open_frames
from usct_edge.runtime.models.mux.geometry import Geometry
from usct_edge.runtime.readers import lowband
from usct_edge.runtime.readers.arrays import describe, is_array_file, open_arrays
from usct_edge.runtime.readers.frames import counting_order, spread

PLAUSIBLE_M_S = 300, 6000  # From air to enamel. Other values are in other units, or already normalised.
MAX_VALIDATION_FRAMES = 256
FINGERPRINT_SPANS = 8  # for each file
FINGERPRINT_SPAN_BYTES = 4096


class Sample(NamedTuple):
    """The location of one frame and its true map: their two files, and their index in those files."""

    waveforms: Path
    maps: Path
    position: int

    def __str__(self) -> str:
        return f"{self.waveforms}, frame {self.position}"


@dataclass(frozen=True)
class Dataset:
    """Frames and their true maps in one geometry, read from disk on demand."""

    geometry: Geometry
    samples: Sequence[Sample]

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[NDArray[Any], NDArray[np.float32]]:
        """Return a frame (path, source, time, receiver) in its stored dtype, and its map (rows, columns) in m/s."""
        sample = self.samples[index]
        # Files are opened for each sample: a published data set has more files than a process may keep open.
        with open_frames(sample.waveforms, self.geometry) as frames:
            frame = by_path(frames[sample.position], self.geometry)
        if frame.dtype.kind not in "fiu":
            raise UsctError(f"{sample} holds {frame.dtype} values. Waveforms must be real numbers.")
        return frame, read_map(sample.maps, self.geometry, sample.position)

    def finite_frame(self, index: int) -> NDArray[np.float32]:
        """Return an FP32 frame (path, source, time, receiver) with a peak of 1. Refuse a zero or non-finite one."""
        frame = self[index][0]
        peak = np.abs(frame, dtype=np.float64).max()
        if not 0 < peak < np.inf:
            raise self.unusable(index)
        return np.ascontiguousarray(frame / peak, np.float32)

    def unusable(self, index: int) -> UsctError:
        """Return the error to raise for a frame that is all zeros or is not finite."""
        return UsctError(f"{self.samples[index]} is silent, or holds NaN or infinite samples. Fix or remove it.")

    def fingerprint(self) -> str:
        """Return a SHA-256 that tells this data set from another, and stays the same if its files are moved or copied.

        It covers the order of the samples, and the size and a few spans of each file. A data set can be terabytes.
        """
        of_file = cache(_file_fingerprint)
        digest = hashlib.sha256()
        for sample in self.samples:
            digest.update(of_file(sample.waveforms) + of_file(sample.maps) + b"%d;" % sample.position)
        return digest.hexdigest()

    def under(self, geometry: Geometry) -> "Dataset":
        """Return the same samples with another geometry."""
        return Dataset(geometry, self.samples)

    def part(self, which: slice) -> "Dataset":
        """Return a slice of the samples as a data set."""
        return Dataset(self.geometry, self.samples[which])

    def spread(self, count: int) -> "Dataset":
        """Return at most `count` samples, evenly spaced over the data set."""
        return Dataset(self.geometry, [self.samples[index] for index in spread(len(self), count)])


def _file_fingerprint(path: Path) -> bytes:
    with reading(path, "waveforms or maps"), path.open("rb") as stream:
        size = path.stat().st_size
        digest = hashlib.sha256(b"%d;" % size)
        for span in range(FINGERPRINT_SPANS):
            stream.seek(size * span // FINGERPRINT_SPANS)
            digest.update(stream.read(FINGERPRINT_SPAN_BYTES))
    return digest.digest()


def open_dataset(root: Path, geometry: Geometry, split: Path | None = None) -> Dataset:
    """Pair waveform and map files by name, under a folder or beside one file. `split` lists the prefixes to keep."""
    if not root.exists():
        raise UsctError(f"{root} does not exist. Check the path, or make data with: usct-edge simulate usct")
    found = (
        root.rglob("*") if root.is_dir() else (p for p in root.parent.iterdir() if sample_name(p) == sample_name(root))
    )
    files = sorted(filter(is_array_file, found), key=counting_order)
    if split is not None:
        files = _files_in_split(files, split)
    waveforms: dict[str, tuple[Path, int]] = {}
    maps: dict[str, tuple[Path, int]] = {}
    for path in files:
        with reading(path, "waveforms or maps"), open_arrays(path) as arrays:
            kinds = (waveforms, frame_shapes(geometry)), (maps, _map_shapes(geometry))
            matches = [(kind, shapes, name) for kind, shapes in kinds for name in holding(arrays, shapes)]
            if not matches:
                raise UsctError(
                    f"{path} holds {describe(arrays)}, but the geometry has frames of {expected(geometry)} and maps "
                    f"of {_map_shapes(geometry)[0]}. Move it away, or use the geometry that it belongs to."
                )
            for kind, shapes, name in matches:
                if sample_name(path) in kind:
                    raise UsctError(
                        f"{path} and {kind[sample_name(path)][0]} both hold an array for one sample. Keep one."
                    )
                kind[sample_name(path)] = path, len(Stack(path, arrays[name], shapes))
    samples = list(_pair(waveforms, maps))
    if not samples:
        raise UsctError(f"{root} holds no waveforms. Make some with: usct-edge simulate usct")
    return Dataset(geometry, samples)


def training_sets(
    root: Path, geometry: Geometry, split: Path | None, validation_split: Path | None
) -> tuple[Dataset, Dataset]:
    """Return a training set and a validation set that share no frame.

    Without `validation_split`, the last 5% of the frames are held out. MAX_VALIDATION_FRAMES caps the validation set.
    """
    training = open_dataset(root, geometry, split)
    if validation_split is None:
        held_out = min(MAX_VALIDATION_FRAMES, math.ceil(len(training) / 20))
        training, validation = training.part(slice(-held_out)), training.part(slice(-held_out, None))
    else:
        validation = open_dataset(root, geometry, validation_split)
        validation_files = {sample.waveforms for sample in validation.samples}
        training = Dataset(
            geometry, [sample for sample in training.samples if sample.waveforms not in validation_files]
        )
    if not len(training):
        raise UsctError(f"{root} has no frames left to train on beside the {len(validation)} held out. Add more.")
    return training, validation.spread(MAX_VALIDATION_FRAMES)


def require_whole_band(dataset: Dataset, preset: str) -> None:
    """Refuse compact frames, which hold only the low band, unless the preset is `edge`."""
    if preset != "edge" and any(sample.waveforms.suffix == lowband.SUFFIX for sample in dataset.samples):
        raise UsctError(
            f"These frames hold only the band that edge sees, and the {preset} preset sees the whole band. "
            "Simulate them without --compact."
        )


@contextmanager
def _open_maps(path: Path, geometry: Geometry) -> Iterator[Stack]:
    shapes = _map_shapes(geometry)
    with reading(path, "a map"), open_arrays(path) as arrays:
        names = holding(arrays, shapes)
        if len(names) != 1:
            raise UsctError(f"{path} holds {describe(arrays)}, where one array of maps of {shapes[0]} was expected.")
        yield Stack(path, arrays[names[0]], shapes)


def count_maps(path: Path, geometry: Geometry) -> int:
    """Return the number of maps in a file."""
    with _open_maps(path, geometry) as maps:
        return len(maps)


def read_map(path: Path, geometry: Geometry, position: int = 0) -> NDArray[np.float32]:
    """Return one of a file's maps, as (rows, columns) in m/s."""
    with _open_maps(path, geometry) as maps:
        sos = maps[position].reshape(geometry.rows, geometry.columns).astype(np.float32, order="C")
    if not PLAUSIBLE_M_S[0] <= sos.min() <= sos.max() <= PLAUSIBLE_M_S[1]:
        raise UsctError(f"{path} has speeds from {sos.min():g} to {sos.max():g}. Maps must be in m/s.")
    return sos


def _map_shapes(geometry: Geometry) -> list[tuple[int, ...]]:
    shape = geometry.rows, geometry.columns
    return [shape, (1, *shape), (*shape, 1)]


def sample_name(path: Path) -> str:
    """Return the name that a waveform file and its map have in common."""
    return re.sub(r"[_-](data|waveforms|sos[a-z0-9]*)$", "", path.stem)


def _pair(waveforms: dict[str, tuple[Path, int]], maps: dict[str, tuple[Path, int]]) -> Iterable[Sample]:
    for name, (path, _) in (maps | waveforms).items():
        if name not in maps or name not in waveforms:
            raise UsctError(f"{path} has no partner. Waveforms and maps pair as {name}_data.npy and {name}_sos.npy.")
    for name, (path, count) in waveforms.items():
        if count != maps[name][1]:
            raise UsctError(f"{path} holds {count} frames, but {maps[name][0]} holds {maps[name][1]} maps.")
        yield from (Sample(path, maps[name][0], position) for position in range(count))


def _files_in_split(files: list[Path], split: Path) -> list[Path]:
    """Return the files whose names start with a prefix in the split list.

    OpenPros's lists hold one prefix per line. The folder before it differs between releases, so it is ignored.
    """
    with reading(split, "a split list", "It should hold one file-name prefix a line, in UTF-8."):
        lines = [line.strip() for line in split.read_text(encoding="utf-8-sig").splitlines()]
    prefixes = tuple(re.split(r"[/\\]", line)[-1] for line in lines if line and not line.startswith("#"))
    if not prefixes:
        raise UsctError(f"{split} is empty. It should hold one file-name prefix a line.")
    # A number is matched whole: prostate_1 does not take prostate_10.
    patterns = {prefix: re.escape(prefix) + (r"(?!\d)" if prefix[-1:].isdigit() else "") for prefix in prefixes}
    any_prefix = re.compile("|".join(patterns.values()))
    chosen = [path for path in files if any_prefix.match(path.name)]
    names = "\n".join(path.name for path in chosen)
    for prefix, pattern in patterns.items():
        if not prefix or not re.search(f"^{pattern}", names, re.MULTILINE):
            raise UsctError(f"{split} lists {prefix!r}, which begins no file's name. Fix the list or fetch the file.")
    return chosen
