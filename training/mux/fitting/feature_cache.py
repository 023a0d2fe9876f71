"""A memory-mapped cache of the features that the `edge` model's fixed stages compute from a data set.

A training step from features costs a fifth of one from frames. Each frame has a few views (augmented copies), each with
its own faults, and every view can be mirrored. The attention comes before the features, so it is not trained from the
cache.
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
from usct_edge.training.mux.fitting.augmentation import FaultMix, Mirrors, augmented
from usct_edge.training.mux.models.edge import EdgeMux
from usct_edge.training.mux.models.features import Features
from usct_edge.training.mux.simulation.imperfections import Scanner

MAX_VIEWS = 20_000  # in total, unless there are more frames than that; 7 GB in OpenPros's geometry
MAX_VIEWS_PER_FRAME = 8
FEATURE_LIMIT = 1e4  # Every feature passes through a tanh or a clamp far below this, and FP16 can hold it.


class FeatureCache:
    """Stores the views of each frame as FP16 features, with the frame's true map.

    A frame's views depend only on the seed and that frame, so an interrupted build can resume.
    """

    def __init__(self, path: Path, network: EdgeMux, dataset: Dataset, faults: FaultMix | None, seed: int) -> None:
        self.path = path
        self.network = network
        self.dataset = dataset
        self.faults = faults
        self.seed = seed
        self.device = network.attention.query.device
        self.views = 1 if faults is None else int(np.clip(MAX_VIEWS // len(dataset), 1, MAX_VIEWS_PER_FRAME))
        self.scanner = Scanner(dataset.geometry, self.device, network.blocks.factors()[1])
        features, sos = self._compute_views(0)
        fields = [(name, np.float16, values.shape) for name, values in features._asdict().items()]
        # The key is written last, and marks a frame as cached for exactly these settings.
        self.layout = np.dtype([*fields, ("sos", np.float32, sos.shape), ("key", np.uint64)], align=True)
        self.records = self._open()

    def __len__(self) -> int:
        return len(self.dataset)

    def build(self) -> None:
        """Compute and store the views of every frame that is not yet cached, on all cores."""
        keys = self._keys()
        missing = np.flatnonzero(self.records["key"] != keys)

        def store(index: int) -> None:
            features, sos = self._compute_views(index)
            for name, values in features._asdict().items():
                self.records[name][index] = values.clamp(-FEATURE_LIMIT, FEATURE_LIMIT).half().cpu().numpy()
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
        """For each list of indices, yield one random view per frame and the maps (batch, rows, columns) in m/s.

        Each batch is mirrored at random.
        """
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
        """Unmap the cache and delete its file."""
        del self.records
        self.path.unlink()

    def _open(self) -> NDArray[np.void]:
        size = len(self) * self.layout.itemsize
        if self.path.exists() and self.path.stat().st_size == size:
            return np.asarray(np.memmap(self.path, self.layout, "r+"))
        self.path.parent.mkdir(parents=True, exist_ok=True)
        # If the disk fills, a write to a memory-mapped file kills the process with no message.
        if size > (free := shutil.disk_usage(self.path.parent).free):
            raise UsctError(
                f"The feature cache {self.path} needs {size / 1e9:.1f} GB, and {free / 1e9:.1f} GB is free. "
                "Put --output on a larger disk, or pass --no-cache."
            )
        return np.asarray(np.memmap(self.path, self.layout, "w+", shape=len(self)))

    def _keys(self) -> NDArray[np.uint64]:
        """Return a hash for each frame of its files' names and times, and of the settings that affect its features."""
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
    def _compute_views(self, index: int) -> tuple[Features, NDArray[np.float32]]:
        """Return one frame's features, with its views along the batch axis, and its map."""
        frame, sos = self.dataset[index]
        blocks = self.network.blocks
        rng = np.random.default_rng([self.seed, 2, index])
        clean = blocks.compress(torch.from_numpy(np.require(frame, np.float32, "W"))[None].to(self.device))
        if not 0 < (peak := clean.abs().amax()) < np.inf:
            raise self.dataset.unusable(index)
        clean = clean / peak
        views = []
        for _ in range(self.views):
            traces = clean if self.faults is None else augmented(clean, self.faults, self.scanner, rng)
            views.append(self.network.prepare(blocks.described(traces))[0])
        return Features(*map(torch.cat, zip(*views, strict=True))), sos
