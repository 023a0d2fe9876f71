"""The datasets of an HDF5 file by name, including those behind soft and external links."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.readers import matlab
from usct_edge.runtime.readers.array_like import Array, BrokenLink, Verifiable
from usct_edge.runtime.readers.byte_sources import REWRITTEN, SHORTENED, DiskFile
from usct_edge.runtime.readers.hdf5_storage import open_unlocked, required_sizes

CHUNK_CACHE_BYTES = 256_000_000  # An HDF5 chunk often spans many frames, and would be decompressed for each.
FINGERPRINT_BYTES = 4096


class Dataset(Verifiable):
    """A dataset whose values are all stored. A writer may append to its `file`, but not shorten or rewrite it."""

    def __init__(self, dataset: Any, file: DiskFile) -> None:
        self.dataset = dataset
        self.file = file
        self.shape = dataset.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the stored elements."""
        return self.dataset.dtype

    @cached_property
    def _required_sizes(self) -> dict[Path, int]:
        return required_sizes(self.dataset, self.dataset.name.lstrip("/"))

    @cached_property
    def _fingerprint(self) -> tuple[int, bytes]:
        """The offset and the first stored bytes of the values. Appending keeps them, and a new recording does not."""
        if self.dataset.chunks and self.dataset.size:
            chunk = self.dataset.id.get_chunk_info(0)
            offset, size = chunk.byte_offset, chunk.size
            if np.greater(self.dataset.chunks, self.shape).any():  # The next frames will be appended inside this chunk.
                size = 0
        else:
            offset = None if self.dataset.external else self.dataset.id.get_offset()
            size = self.dataset.id.get_storage_size()
        return (0, b"") if offset is None else (offset, self.file.read(offset, min(size, FINGERPRINT_BYTES)))

    def verify(self) -> None:
        for path, size in self._required_sizes.items():
            if not path.is_file() or path.stat().st_size < size:
                raise ValueError(f"its source {path} was removed or cut short while it was being read")
        if self.file.stamp()[0] < self.file.size:
            raise ValueError(SHORTENED)
        offset, first_bytes = self._fingerprint
        if self.file.read(offset, len(first_bytes)) != first_bytes:
            raise ValueError(REWRITTEN)

    def __getitem__(self, index: Any) -> NDArray[Any]:
        self.verify()
        values = self.dataset[index]
        self.verify()  # The file may have changed during the read.
        return values


@contextmanager
def open_datasets(path: Path, with_sequence: bool = False) -> Iterator[Mapping[str, Array]]:
    """Open a file's datasets by name. A dataset with several names is one object, and its own name comes first."""
    with ExitStack() as opened:
        file = opened.enter_context(open_unlocked(path, rdcc_nbytes=CHUNK_CACHE_BYTES, rdcc_nslots=100_003, rdcc_w0=1))

        @cache
        def disk_file(name: str) -> DiskFile:
            return opened.enter_context(closing(DiskFile(Path(name))))

        @cache
        def checked(dataset: Any) -> Array:
            return Dataset(dataset, disk_file(dataset.file.filename))

        if any("MATLAB_class" in item.attrs for item in file.values() if item):
            yield matlab.in_hdf5(file, checked, with_sequence)
            return
        found = sorted(_walk(file, "", (file,), False), key=lambda entry: entry[0])
        yield {name: item if isinstance(item, BrokenLink) else checked(item) for _, name, item in found}


def _walk(group: Any, prefix: str, parents: tuple[Any, ...], is_linked: bool) -> Iterator[tuple[bool, str, Any]]:
    """Yield (is behind a link, name, dataset or BrokenLink) for everything under a group."""
    for name in group:
        link = group.get(name, getlink=True)
        is_link = is_linked or not isinstance(link, h5py.HardLink)
        try:
            item = group[name]
        except KeyError:
            if isinstance(link, h5py.HardLink):
                raise
            target = f"{link.path} in {link.filename}" if isinstance(link, h5py.ExternalLink) else link.path
            yield True, prefix + name, BrokenLink(f"{prefix}{name} links to {target}, which is missing")
            continue
        if isinstance(item, h5py.Group) and item not in parents:
            yield from _walk(item, f"{prefix}{name}/", (*parents, item), is_link)
        elif isinstance(item, h5py.Dataset) and item.shape is not None:
            yield is_link, prefix + name, item
