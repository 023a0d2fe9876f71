"""A GPU as strict as a real one: work runs only at a synchronisation, and only on memory that still exists."""

import threading
from collections import Counter
from itertools import count

import numpy as np

MAPPED_OFFSET = 1 << 56  # CUDA does not promise that the two addresses of mapped memory are the same.


class DeviceError(Exception):
    pass


class Device:
    def __init__(self, integrated=False):
        self.integrated = integrated
        self.mapped = {}  # the pinned blocks that the GPU can address, by the address that it knows them by
        self.engine_bytes = {}  # what each TensorRT object holds on the GPU
        self.handles = count(1)
        self.pinned, self.memory, self.streams, self.graphs = {}, {}, {}, {}
        self.capturing = {}
        self.retained = 0
        self.objects = []  # the TensorRT objects alive, oldest first
        self.epochs = {}  # for each execution context, a token that changes with its shape
        self.misuse = []
        self.calls = Counter()
        self.failing = None  # (the name of a call, which of its calls fails)
        self.thread = threading.local()

    @property
    def leaks(self):
        held = {name: getattr(self, name) for name in ("pinned", "memory", "streams", "graphs", "objects", "retained")}
        return [name for name, what in held.items() if what] + ["context"] * self.depth + self.misuse

    @property
    def bytes_in_use(self):
        """Of the GPU's memory, which on an integrated one holds the pinned blocks too."""
        blocks = [*self.memory.values(), *(self.pinned.values() if self.integrated else ())]
        return sum(map(len, blocks)) + sum(self.engine_bytes.values())

    @property
    def depth(self):
        return getattr(self.thread, "depth", 0)

    def push(self, change):
        self.thread.depth = self.depth + change

    def call(self, name):
        self.calls[name] += 1
        assert self.depth > 0, f"{name} needs a current context"
        if self.failing == (name, self.calls[name]):
            raise DeviceError(name)

    def allocate(self, table, size, mappable=False):
        self.call("allocate")
        assert not self.capturing, "allocation is illegal during capture"
        block = np.full(size, 0xFF, np.uint8)  # NaN, to show anything left unwritten
        table[block.ctypes.data] = block
        if mappable:
            self.mapped[block.ctypes.data + MAPPED_OFFSET] = block
        return block.ctypes.data

    def device_pointer(self, host):
        self.call("map")
        assert host + MAPPED_OFFSET in self.mapped, "only memory that was allocated as mappable has a device pointer"
        return host + MAPPED_OFFSET

    def free(self, table, address):
        self.call("free")
        assert not any(self.streams.values()), "memory was freed under queued work"
        del table[address]
        self.mapped.pop(address + MAPPED_OFFSET, None)

    def create_stream(self):
        self.call("create_stream")
        self.streams[handle := next(self.handles)] = []
        return handle

    def enqueue(self, stream, work):
        assert stream in self.streams, "work belongs on the engine's own stream"
        self.capturing.get(stream, self.streams[stream]).append(work)

    def copy(self, to, source, size, stream):
        """`to` and `source` are each a table and an address, so the host's side must be pinned."""
        self.call("copy")
        assert len(to[0][to[1]]) == len(source[0][source[1]]) >= size
        self.enqueue(stream, lambda: np.copyto(to[0][to[1]][:size], source[0][source[1]][:size]))

    def synchronize(self, stream):
        assert stream not in self.capturing, "synchronising is illegal during capture"
        queued, self.streams[stream] = self.streams[stream], []
        self.call("synchronize")
        for work in queued:
            work()

    def launch(self, graph, stream):
        self.call("launch")
        for work in self.graphs[graph]:
            self.enqueue(stream, work)
