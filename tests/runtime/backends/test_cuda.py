"""Both CUDA bindings on a real GPU, with no need of TensorRT."""

import numpy as np
import pytest

from usct_edge.runtime import UsctError
from usct_edge.runtime.backends import bindings
from usct_edge.runtime.core.gpu import find_gpu

pytestmark = pytest.mark.gpu


@pytest.fixture(params=bindings.BINDINGS)
def name(request, needs):
    needs(find_gpu(), "no NVIDIA GPU")
    needs(request.param in bindings.installed_bindings(), f"{request.param} is not installed")
    return request.param


def test_recorded_copies_carry_each_new_frame(name):
    binding = bindings.open_cuda(name)
    with binding.current():
        sent, other = binding.allocate((300, 700)), binding.allocate((300, 700))

        def round_trip():
            binding.upload(sent)
            binding.download(other._replace(device=sent.device))

        replay = binding.record(round_trip)
        for seed in range(3):
            sent.host[:] = np.random.default_rng(seed).random(sent.host.shape)
            replay()
            binding.synchronize()
            np.testing.assert_array_equal(other.host, sent.host)
        with pytest.raises(UsctError), binding.current():
            binding.upload(sent._replace(device=8))
    binding.close()


def test_the_gpu_reads_and_writes_mapped_memory_in_place(name):
    binding = bindings.open_cuda(name)
    with binding.current():
        mapped, plain = binding.allocate((300, 700), mapped=True), binding.allocate((300, 700))
        through_the_gpu = plain._replace(device=mapped.device)
        mapped.host[:] = np.random.default_rng(0).random(mapped.host.shape)
        binding.download(through_the_gpu)
        binding.synchronize()
        np.testing.assert_array_equal(plain.host, mapped.host)
        plain.host[:] = 7
        binding.upload(through_the_gpu)
        binding.synchronize()
        assert (mapped.host == 7).all()
    binding.close()


def test_memory_is_on_pytorchs_context_and_is_given_back(name):
    import torch

    tensor = torch.arange(1 << 26, dtype=torch.float32, device="cuda")
    torch.cuda.synchronize()
    free = torch.cuda.mem_get_info()[0]
    binding = bindings.open_cuda(name)
    with binding.current():
        buffer = binding.allocate(tuple(tensor.shape))
        binding.download(buffer._replace(device=tensor.data_ptr()))
        binding.synchronize()
        np.testing.assert_array_equal(buffer.host, tensor.cpu())
    held = torch.cuda.mem_get_info()[0]
    binding.close()
    assert free - held >= tensor.nbytes and torch.cuda.mem_get_info()[0] - held >= tensor.nbytes
