"""Batches of a data set on the training device. The data stays in GPU memory if it fits, and is streamed if not."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from usct_edge.training.mux.data.dataset import Dataset

READERS = 8
WORKING_BYTES = 12e9  # GPU memory reserved for the training step


class Batches:
    """Loads batches of frames and maps onto a device, from GPU memory or from disk with prefetching."""

    def __init__(self, dataset: Dataset, device: torch.device) -> None:
        self.dataset = dataset
        self.device = device
        self.resident: tuple[Tensor, Tensor] | None = None
        if device.type != "cuda":
            return
        first = self._read(0)
        if len(dataset) * sum(part.nbytes for part in first) < torch.cuda.mem_get_info(device)[0] - WORKING_BYTES:
            frames, maps = (part.new_empty(len(dataset), *part.shape) for part in first)
            everything = self._stream([index] for index in range(len(dataset)))
            for index, (frame, sos) in enumerate(tqdm(everything, "Loading", len(dataset), leave=False, disable=None)):
                if frame.dtype != frames.dtype:
                    return  # Mixed dtypes are streamed, because an FP16 buffer could not hold FP32 frames.
                frames[index], maps[index] = frame[0], sos[0]
            self.resident = frames, maps

    def __len__(self) -> int:
        return len(self.dataset)

    def take(self, batches: Iterable[Sequence[int]]) -> Iterator[tuple[Tensor, Tensor]]:
        """For each list of indices, yield a batch of frames and its maps.

        Frames are (batch, path, source, time, receiver), in FP16 or FP32. Maps are (batch, rows, columns), in m/s.
        """
        if self.resident is None:
            yield from self._stream(batches)
            return
        for batch in batches:
            index = torch.tensor(batch).to(self.device, non_blocking=True)
            yield self.resident[0].index_select(0, index), self.resident[1].index_select(0, index)

    def in_order(self, size: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the whole data set in order, as `take` does, in batches of at most `size`."""
        return self.take(range(first, min(first + size, len(self))) for first in range(0, len(self), size))

    def _stream(self, batches: Iterable[Sequence[int]]) -> Iterator[tuple[Tensor, Tensor]]:
        with ThreadPoolExecutor(READERS) as pool:
            started = ([pool.submit(self._read, index) for index in batch] for batch in batches)
            prefetched: deque[list[Future[tuple[Tensor, Tensor]]]] = deque(islice(started, 1))
            while prefetched:
                while sum(map(len, prefetched)) < len(prefetched[0]) + READERS and (more := next(started, None)):
                    prefetched.append(more)
                frames, maps = zip(*(future.result() for future in prefetched.popleft()), strict=True)
                yield torch.stack(frames), torch.stack(maps)

    def _read(self, index: int) -> tuple[Tensor, Tensor]:
        stored, sos = self.dataset[index]
        frame = torch.from_numpy(stored.astype(np.float16 if stored.dtype == np.float16 else np.float32))
        frame = frame.to(self.device)
        if not frame.sum(dtype=torch.float32).isfinite():
            raise self.dataset.unusable(index)
        return frame, torch.from_numpy(sos).to(self.device)
