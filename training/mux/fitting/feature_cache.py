"""A data set as the features that the `edge` model's fixed stages make of it, in a file that training maps.

A step from features costs a fifth of one from frames. Each frame has a few views, with their own faults, and each view
serves in every mirror. The attention lies ahead of the features, so it is not trained from them.
"""

import hashlib
import shutil
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits
from torch import Tensor
from tqdm import tqdm

from usct_edge.runtime.core.errors import UsctError
from usct_edge.training.mux.data.dataset import Dataset
from usct_edge.training.mux.fitting.augmentation import FaultMix, Mirrors, spoiled
from usct_edge.training.mux.models.edge import EdgeMux
from usct_edge.training.mux.models.features import Features
from usct_edge.training.mux.simulation.imperfections import Scanner

MOST_VIEWS = 20_000  # in all, unless there are more frames than that; 7 GB in OpenPros's geometry
MOST_VIEWS_A_FRAME = 8
LARGEST = 1e4  # Every feature passes through a tanh or a clamp far below this, and float16 holds it.


class FeatureCache:
    """Views are numbered frame by frame. Each depends only on the seed and its frame, so building resumes."""

    def __init__(self, path: Path, network: EdgeMux, dataset: Dataset, faults: FaultMix | None, seed: int) -> None:
        self.path, self.network, self.dataset, self.faults, self.seed = path, network, dataset, faults, seed
        self.device = network.attention.query.device
        self.views = 1 if faults is None else int(np.clip(MOST_VIEWS // len(dataset), 1, MOST_VIEWS_A_FRAME))
        self.scanner = Scanner(dataset.geometry, self.device, network.blocks.factors()[1])
        features, sos = self._make(0)
        fields = [(name, np.float16, values.shape) for name, values in features._asdict().items()]
        # The key is written last, and marks a frame as done for exactly this run.
        self.layout = np.dtype([*fields, ("sos", np.float32, sos.shape), ("key", np.uint64)], align=True)
        self.records = self._open()

    def __len__(self) -> int:
        return len(self.dataset)

    def build(self) -> None:
        """Make the views of every frame that the file does not hold yet, on every core."""
        keys = self._keys()
        missing = np.flatnonzero(self.records["key"] != keys)

        def store(index: int) -> None:
            features, sos = self._make(index)
            for name, values in features._asdict().items():
                self.records[name][index] = values.clamp(-LARGEST, LARGEST).half().cpu().numpy()
            self.records["sos"][index] = sos
            self.records["key"][index] = keys[index]

        threads = torch.get_num_threads()
        pool = ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,))
        try:
            with threadpool_limits(1, "blas"):
                done = pool.map(store, missing.tolist())
                list(tqdm(done, "Caching features", len(self), initial=len(self) - len(missing), disable=None))
        finally:
            pool.shutdown(cancel_futures=True)
            torch.set_num_threads(threads)

    def training_batches(
        self, steps: Iterable[tuple[Sequence[int], np.random.Generator]]
    ) -> Iterator[tuple[Features, Tensor]]:
        """For each list of frames, yield a view of each in a random mirror, and the maps (batch, rows, columns)."""
        for indices, rng in steps:
            views = rng.integers(self.views, size=len(indices))
            stored = (self.records[name][indices, views] for name in Features._fields)
            features = Features(*(torch.from_numpy(values).to(self.device) for values in stored))
            mirrors = Mirrors.drawn(self.dataset.geometry, rng)
            features = features.mirrored() if mirrors.sideways else features
            features = features.turned_over() if mirrors.upside_down else features
            maps = torch.from_numpy(self.records["sos"][indices]).to(self.device)
            yield Features(*(values.float() for values in features)), mirrors.of_maps(maps)

    def delete(self) -> None:
        del self.records
        self.path.unlink()

    def _open(self) -> NDArray[np.void]:
        size = len(self) * self.layout.itemsize
        if self.path.exists() and self.path.stat().st_size == size:
            return np.asarray(np.memmap(self.path, self.layout, "r+"))
        self.path.parent.mkdir(parents=True, exist_ok=True)
        # A mapped file that outgrows its disk ends the process with no message.
        if size > (free := shutil.disk_usage(self.path.parent).free):
            raise UsctError(
                f"The feature cache {self.path} needs {size / 1e9:.1f} GB, and {free / 1e9:.1f} GB is free. "
                "Put --output on a larger disk, or pass --no-cache."
            )
        return np.asarray(np.memmap(self.path, self.layout, "w+", shape=len(self)))

    def _keys(self) -> NDArray[np.uint64]:
        attention = [values.tolist() for values in self.network.attention.state_dict().values()]
        run = hashlib.sha256(
            repr((self.dataset.geometry, self.network.tuning, self.faults is None, self.seed, attention)).encode()
        ).digest()
        frames = (
            repr([position, *((path.name, path.stat().st_mtime_ns) for path in paths)])
            for *paths, position in self.dataset.samples
        )
        return np.frombuffer(b"".join(hashlib.sha256(run + each.encode()).digest()[:8] for each in frames), np.uint64)

    @torch.no_grad()
    def _make(self, index: int) -> tuple[Features, NDArray[np.float32]]:
        """Return one frame's features, with its views for their batch, and its map."""
        frame, sos = self.dataset[index]
        blocks, rng = self.network.blocks, np.random.default_rng([self.seed, 2, index])
        clean = blocks.compress(torch.from_numpy(np.require(frame, np.float32, "W"))[None].to(self.device))
        if not 0 < (peak := clean.abs().amax()) < np.inf:
            raise self.dataset.unusable(index)
        clean, views = clean / peak, []
        for _ in range(self.views):
            traces = clean if self.faults is None else spoiled(clean, self.faults, self.scanner, rng)
            views.append(self.network.prepare(blocks.described(traces))[0])
        return Features(*map(torch.cat, zip(*views, strict=True))), sos
