"""The buffers of one request, and torch tensors that are views of them."""

import ctypes
import mmap
from typing import Any, BinaryIO

import torch

from ._fence import fenced
from ._invoke import view_of

POISON = 0xFF


class Buffer:
    """Bytes as they were received, and a working copy for the kernel."""

    def __init__(self, shape: dict[str, Any], stream: BinaryIO) -> None:
        self._size: int = shape["bytes"]
        self._is_fenced: bool = shape.get("fenced", False)
        self._extents = [slice(start, end) for start, end in shape["extents"]]
        self._received = [_receive(stream, part.stop - part.start) for part in self._extents]

    def place(self, device: torch.device) -> None:
        if self._is_fenced:
            self._working: torch.Tensor = fenced(self._size, device)
        elif len(self._extents) == 1 and len(self._received[0]) == self._size:
            self._working = self._received[0].to(device, copy=True)
            return
        elif device.type == "cpu":
            # A huge pool costs only the pages that are touched.
            self._working = torch.frombuffer(mmap.mmap(-1, self._size), dtype=torch.uint8)
        else:
            self._working = torch.empty(self._size, dtype=torch.uint8, device=device)
        if device.type != "cpu":
            self._working.fill_(POISON)
        self.replace(self)

    def replace(self, earlier: "Buffer") -> None:
        """Takes over the working copy of a buffer of the same size, and fills it."""
        self._working = earlier._working
        for part, received in zip(self._extents, self._received, strict=True):
            self._working[part] = received

    def view(self, view: dict[str, Any]) -> torch.Tensor:
        return view_of(self._working[: self._size], view)

    def changes(self) -> list[torch.Tensor]:
        """Every extent, or none if the kernel changed nothing."""
        parts = [self._working[part].cpu() for part in self._extents]
        return [] if all(map(_same_bytes, parts, self._received)) else parts


def _same_bytes(a: torch.Tensor, b: torch.Tensor) -> bool:
    # Eight bytes at a time is several times faster.
    wide = len(a) % 8 == 0 and a.storage_offset() % 8 == 0
    return bool(a.view(torch.int64).equal(b.view(torch.int64)) if wide else a.equal(b))


def _receive(stream: BinaryIO, size: int) -> torch.Tensor:
    tensor = torch.empty(size, dtype=torch.uint8, device="cpu")
    if stream.readinto(raw(tensor)) != size:  # type: ignore[attr-defined]
        raise EOFError("the request ended early")
    return tensor


def raw(tensor: torch.Tensor) -> memoryview:
    """The bytes of a contiguous CPU tensor, which the caller must keep alive."""
    size = tensor.numel() * tensor.element_size()
    return memoryview((ctypes.c_char * size).from_address(tensor.data_ptr()) if size else b"")
