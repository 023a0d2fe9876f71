"""Replaces the functions of the real `cuda.bindings.driver`, keeping its enums and holding to its signatures."""

import inspect

from cuda.bindings import driver

from tests.support.doubles.device import DeviceError


def install(monkeypatch, device):
    def retain(change):
        device.retained += change
        return 1

    def keep_graph(work):
        device.graphs[handle := next(device.handles)] = work
        return handle

    def discard(table, handle):
        device.call("destroy")
        del table[handle]

    attributes = {
        driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_INTEGRATED: device.integrated,
        driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY: 1,
    }
    functions = {
        "cuInit": lambda Flags: None,
        "cuDeviceGet": lambda ordinal: 0,
        "cuDevicePrimaryCtxRetain": lambda dev: retain(+1),
        "cuDevicePrimaryCtxRelease": lambda dev: retain(-1),
        "cuCtxPushCurrent": lambda ctx: device.push(+1),
        "cuCtxPopCurrent": lambda: device.push(-1),
        "cuStreamCreate": lambda Flags: device.create_stream(),
        "cuStreamDestroy": lambda hStream: discard(device.streams, hStream),
        "cuStreamSynchronize": lambda hStream: device.synchronize(hStream),
        "cuDeviceGetAttribute": lambda attrib, dev: attributes[attrib],
        "cuMemHostAlloc": lambda bytesize, Flags: device.allocate(
            device.pinned, bytesize, Flags & driver.CU_MEMHOSTALLOC_DEVICEMAP
        ),
        "cuMemHostGetDevicePointer": lambda p, Flags: device.device_pointer(p),
        "cuMemAlloc": lambda bytesize: device.allocate(device.memory, bytesize),
        "cuMemFreeHost": lambda p: device.free(device.pinned, p),
        "cuMemFree": lambda dptr: device.free(device.memory, dptr),
        "cuMemcpyHtoDAsync": lambda dstDevice, srcHost, ByteCount, hStream: device.copy(
            (device.memory, dstDevice), (device.pinned, srcHost), ByteCount, hStream
        ),
        "cuMemcpyDtoHAsync": lambda dstHost, srcDevice, ByteCount, hStream: device.copy(
            (device.pinned, dstHost), (device.memory, srcDevice), ByteCount, hStream
        ),
        "cuStreamBeginCapture": lambda hStream, mode: device.capturing.update({hStream: []}),
        "cuStreamEndCapture": lambda hStream: keep_graph(device.capturing.pop(hStream)),
        "cuGraphInstantiate": lambda hGraph, flags: keep_graph(device.graphs[hGraph]),
        "cuGraphLaunch": lambda hGraphExec, hStream: device.launch(hGraphExec, hStream),
        "cuGraphDestroy": lambda hGraph: discard(device.graphs, hGraph),
        "cuGraphExecDestroy": lambda hGraphExec: discard(device.graphs, hGraphExec),
    }
    for name, function in functions.items():
        real = getattr(driver, name)
        assert list(inspect.signature(real).parameters) == list(inspect.signature(function).parameters), name
        monkeypatch.setattr(driver, name, _with_status(name, function))


def _with_status(name, function):
    def call(*arguments):
        try:
            return driver.CUresult.CUDA_SUCCESS, function(*arguments)
        except DeviceError:
            return driver.CUresult.CUDA_ERROR_LAUNCH_FAILED, None

    call.__name__ = name
    return call
