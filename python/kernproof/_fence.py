"""Memory that ends at an unmapped page, so that a read past its end faults."""

import ctypes
import mmap
import os
import sys
import weakref
from ctypes import byref, c_int, c_size_t, c_uint64
from typing import Any

import torch

from ._registry import Unsupported

# The driver's names for device memory, its place, and full access.
PINNED, ON_DEVICE, READ_WRITE = 1, 1, 3
NOT_SUPPORTED = 801


def fenced(size: int, device: torch.device) -> torch.Tensor:
    """So many bytes. Without the fence a case would pass untested, so it is refused instead."""
    if device.type == "cpu" and os.name == "posix":
        return _on_host(size)
    if device.type == "cuda" and torch.version.cuda and sys.platform == "linux":
        with torch.cuda.device(device):
            return torch.as_tensor(_OnGpu(size))
    raise Unsupported(f"memory on {device.type} cannot be fenced on this system")


def _on_host(size: int) -> torch.Tensor:
    mapped = size + -size % mmap.PAGESIZE
    pages = torch.frombuffer(mmap.mmap(-1, mapped + mmap.PAGESIZE), dtype=torch.uint8)
    last_page = ctypes.c_void_p(pages.data_ptr() + mapped)
    if ctypes.CDLL(None, use_errno=True).mprotect(last_page, c_size_t(mmap.PAGESIZE), 0):
        raise OSError(ctypes.get_errno(), "cannot protect a page")
    # A storage of its own, so that views count their offsets from its start.
    return torch.from_dlpack(pages[mapped - size : mapped])


class _OnGpu:
    def __init__(self, size: int) -> None:
        # This also makes the device's context the current one.
        torch.cuda.synchronize()
        device = torch.cuda.current_device()
        properties = (c_int * 8)(PINNED, 0, ON_DEVICE, device)
        unit, start, handle, zero = c_size_t(), c_uint64(), c_uint64(), c_uint64(0)
        _driver("cuMemGetAllocationGranularity", byref(unit), properties, 0)
        mapped = c_size_t(size + -size % unit.value)
        reserved = c_size_t(mapped.value + unit.value)
        _driver("cuMemAddressReserve", byref(start), reserved, zero, zero, zero)
        weakref.finalize(self, _free, start, mapped, reserved)
        _driver("cuMemCreate", byref(handle), mapped, properties, zero)
        _driver("cuMemMap", start, mapped, zero, handle, zero)
        _driver("cuMemRelease", handle)
        access = (c_int * 3)(ON_DEVICE, device, READ_WRITE)
        _driver("cuMemSetAccess", start, mapped, access, c_size_t(1))
        self.__cuda_array_interface__ = {
            "version": 2,
            "shape": (size,),
            "typestr": "|u1",
            "data": (start.value + mapped.value - size, False),
        }


def _driver(name: str, *arguments: Any) -> None:
    status = getattr(ctypes.CDLL("libcuda.so.1"), name)(*arguments)
    if status == NOT_SUPPORTED:
        raise Unsupported("a fence needs the driver's virtual memory API, which this GPU lacks")
    if status:
        raise RuntimeError(f"{name} failed with CUDA error {status}")


def _free(start: c_uint64, mapped: c_size_t, reserved: c_size_t) -> None:
    """After a fault these calls fail, and the worker exits."""
    driver = ctypes.CDLL("libcuda.so.1")
    driver.cuCtxSynchronize()
    driver.cuMemUnmap(start, mapped)
    driver.cuMemAddressFree(start, reserved)
