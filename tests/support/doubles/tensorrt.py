"""The part of TensorRT that we use. A plan is the ONNX file behind a tag, and ONNX Runtime executes it.

test_tensorrt_api.py holds every public name and parameter here to the real bindings.
"""

import enum as _enum
import json as _json
import math as _math
from collections import ChainMap as _ChainMap

import numpy as _np

from tests.support.doubles.device import DeviceError as _DeviceError
from usct_edge.runtime.backends.graphs import parsed as _parsed
from usct_edge.runtime.backends.graphs import rounded as _rounded
from usct_edge.runtime.backends.session import open_session as _open_session

__version__ = "10.3.0"
_device = None
_TAG = b"plan"
_SCRATCH_FRAMES = 6  # A context holds scratch memory for its largest shape.

DataType = _enum.Enum("DataType", "FLOAT")
TensorIOMode = _enum.Enum("TensorIOMode", "INPUT OUTPUT")
MemoryPoolType = _enum.Enum("MemoryPoolType", "WORKSPACE")
BuilderFlag = _enum.Enum("BuilderFlag", "TF32")
NetworkDefinitionCreationFlag = _enum.IntEnum("NetworkDefinitionCreationFlag", "STRONGLY_TYPED")


class ILogger:
    Severity = _enum.Enum("Severity", "INTERNAL_ERROR ERROR")

    def log(self, severity, msg):
        raise NotImplementedError


class _Owned:
    """Made and used with the context current, and released before whatever made it."""

    def __init__(self, logger, maker=None):
        self._logger, self._on, self._made = logger, _device, []
        self._siblings = maker._made if maker else []
        self._siblings.append(id(self))
        self._on.objects.append(id(self))

    def __del__(self):
        self._siblings.remove(id(self))
        if self._made:
            self._on.misuse.append(f"{type(self).__name__} was released before what it made")
        self._on.objects.remove(id(self))
        self._on.engine_bytes.pop(id(self), None)

    def _succeeds(self, name):
        try:
            self._on.call(name)
        except _DeviceError:
            self._logger.log(ILogger.Severity.ERROR, f"{name} went wrong")
            return False
        return True


class Runtime(_Owned):
    def __init__(self, logger):
        super().__init__(logger)

    def deserialize_cuda_engine(self, serialized_engine):
        assert serialized_engine.startswith(_TAG)
        if not self._succeeds("deserialize"):
            return None
        engine = ICudaEngine(self._logger, self)
        profile, model = serialized_engine[len(_TAG) :].split(b"\n", 1)
        self._on.engine_bytes[id(engine)] = len(model)
        session = engine._session = _open_session(_rounded(_parsed(model)).SerializeToString())
        tensors = session.get_inputs() + session.get_outputs()
        engine._shapes = {t.name: [size if isinstance(size, int) else -1 for size in t.shape] for t in tensors}
        engine._profile = _json.loads(profile) or [tensors[0].shape] * 3
        return engine


class ICudaEngine(_Owned):
    @property
    def num_io_tensors(self):
        return len(self._shapes)

    def get_tensor_name(self, index):
        return list(self._shapes)[index]

    def get_tensor_shape(self, name):
        return self._shapes[name]

    def get_tensor_dtype(self, name):
        return DataType.FLOAT

    def get_tensor_mode(self, name):
        return TensorIOMode.INPUT if name in [t.name for t in self._session.get_inputs()] else TensorIOMode.OUTPUT

    def create_execution_context(self):
        if not self._succeeds("create_context"):
            return None
        context = IExecutionContext(self._logger, self)
        context._session, context._shapes, context._addresses, context._warm = self._session, self._shapes, {}, False
        context._profile = self._profile
        self._on.engine_bytes[id(context)] = _SCRATCH_FRAMES * 4 * _math.prod(self._profile[2])
        return context


class IExecutionContext(_Owned):
    def set_input_shape(self, name, shape):
        if not all(least <= size <= most for size, least, _, most in zip(shape, *self._profile, strict=True)):
            return False
        if name == "iq":
            self._shapes = self._shapes | {name: shape, "denoised": shape, "power": (1,), "bmode_db": shape[1:3]}
        self._warm, self._on.epochs[id(self)] = False, object()
        return True

    def get_tensor_shape(self, name):
        return self._shapes[name]

    def set_tensor_address(self, name, memory):
        self._addresses[name] = memory
        return self._succeeds("bind")

    def execute_async_v3(self, stream_handle):
        assert self._warm or stream_handle not in self._on.capturing, "the first call cannot be captured"
        self._warm = True
        session, memory = self._session, _ChainMap(self._on.memory, self._on.mapped)
        tensors = [(name, self._addresses[name], shape) for name, shape in self._shapes.items()]

        epochs, context, epoch = self._on.epochs, id(self), self._on.epochs[id(self)]

        def work():
            assert epochs[context] is epoch, "a graph was replayed after its context took another shape"
            views = {
                name: memory[at].view(_np.float32)[: _math.prod(shape)].reshape(shape) for name, at, shape in tensors
            }
            inputs = {tensor.name: views.pop(tensor.name) for tensor in session.get_inputs()}
            for name, values in zip(views, session.run(list(views), inputs), strict=True):
                views[name][...] = values

        if not self._succeeds("execute"):
            return False
        self._on.enqueue(stream_handle, work)
        return True


class ITensor:
    name = "the first input"


class INetworkDefinition:
    _model = None

    def get_input(self, index):
        return ITensor()


class ITimingCache:
    def serialize(self):
        return self._content


class IOptimizationProfile:
    def set_shape(self, input, min, opt, max):
        assert all(a <= b <= c for a, b, c in zip(min, opt, max, strict=True))
        self._shapes = min, opt, max


class IBuilderConfig:
    _tf32, _cache, _workspace, _profile = True, None, None, None

    def add_optimization_profile(self, profile):
        self._profile = profile._shapes
        return 0

    def set_memory_pool_limit(self, pool, pool_size):
        self._workspace = pool_size

    def clear_flag(self, flag):
        self._tf32 = False

    def create_timing_cache(self, serialized_timing_cache):
        cache = ITimingCache()
        cache._content = serialized_timing_cache
        return cache

    def set_timing_cache(self, cache, ignore_mismatch):
        self._cache = cache
        return not cache._content.replace(b"timed", b"")

    def get_timing_cache(self):
        return self._cache


class Builder:
    def __init__(self, logger):
        self._logger = logger

    def create_network(self, flags):
        assert flags == 1 << NetworkDefinitionCreationFlag.STRONGLY_TYPED
        return INetworkDefinition()

    def create_optimization_profile(self):
        return IOptimizationProfile()

    def create_builder_config(self):
        return IBuilderConfig()

    def build_serialized_network(self, network, config):
        assert not config._tf32
        if config._workspace < 2 << 20:
            self._logger.log(ILogger.Severity.ERROR, "no tactic fits the workspace")
            return None
        if config._cache is not None:
            config._cache._content += b"timed"
        return _TAG + _json.dumps(config._profile).encode() + b"\n" + network._model


class ParserError:
    def desc(self):
        return "not a model"


class OnnxParser:
    def __init__(self, network, logger):
        self._network = network

    def parse(self, model):
        self._network._model = model
        return bool(model)

    @property
    def num_errors(self):
        return int(not self._network._model)

    def get_error(self, index):
        return ParserError()
