"""Choosing the PyTorch device, and joining the process group of a torchrun job."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import distributed

from usct_edge.runtime.core.errors import UsctError


def choose_device(name: str) -> torch.device:
    """Return the device for "cpu", "cuda" or "auto". Under torchrun, the local rank selects the GPU."""
    if name == "cuda" and not torch.cuda.is_available():
        raise UsctError("CUDA was asked for, but PyTorch sees no GPU. Run usct-edge doctor, or pass --device cpu.")
    if name == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))


def has_native_half_precision(device: torch.device) -> bool:
    """Return whether mixed precision is faster on `device`. A CPU without BF16 instructions emulates them slowly."""
    return device.type == "cuda" or (torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported())


def device_name(device: torch.device) -> str:
    """Return the model name of a GPU, or "cpu"."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"


@contextmanager
def process_group(device: torch.device) -> Iterator[bool]:
    """Join the process group if torchrun started this process. Yield True in the one process that writes files."""
    if not distributed.is_torchelastic_launched():
        yield True
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield distributed.get_rank() == 0
    finally:
        distributed.destroy_process_group()
