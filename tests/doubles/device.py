"""A GPU as strict as a real one: work runs only at a synchronisation, and only on memory that still exists."""

import threading
from collections import Counter
from itertools import count

import numpy as np


class DeviceError(Exception):
    pass


class Device:
    def __init__(self):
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
    def depth(self):
        return getattr(self.thread, "depth", 0)

    def push(self, change):
        self.thread.depth = self.depth + change

    def call(self, name):
        self.calls[name] += 1
        assert self.depth > 0, f"{name} needs a current context"
        if self.failing == (name, self.calls[name]):
            raise DeviceError(name)

    def allocate(self, table, size):
        self.call("allocate")
        assert not self.capturing, "allocation is illegal during capture"
        block = np.full(size, 0xFF, np.uint8)  # NaN, to show anything left unwritten
        table[block.ctypes.data] = block
        return block.ctypes.data

    def free(self, table, address):
        self.call("free")
        assert not any(self.streams.values()), "memory was freed under queued work"
        del table[address]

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
