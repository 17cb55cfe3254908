"""Runs one request through an adapter that takes NumPy arrays. It needs no torch."""

import importlib
import mmap
from typing import Any, BinaryIO

import numpy

from . import _arrays
from ._lookups import Watched
from ._registry import Kernel, Misfit, Unsupported, bind, results
from ._replies import Reply, done, reply_to


class Buffer:
    """Bytes as they were received, and a working copy for the kernel."""

    def __init__(self, shape: dict[str, Any], stream: BinaryIO) -> None:
        self._size, self.is_fenced = shape["bytes"], shape.get("fenced", False)
        self._extents = [slice(start, end) for start, end in shape["extents"]]
        self._received = [stream.read(part.stop - part.start) for part in self._extents]

    def place(self) -> None:
        # A huge pool costs only the pages that are touched.
        self._working = mmap.mmap(-1, max(self._size, 1))
        for part, received in zip(self._extents, self._received, strict=True):
            self._working[part] = received

    def view(self, view: dict[str, Any]) -> Any:
        return _view(self._working, view)

    def changes(self) -> list[bytes]:
        """Every extent, or none if the kernel changed nothing."""
        parts = [self._working[part] for part in self._extents]
        return [] if parts == self._received else parts


def raw(data: bytes) -> memoryview:
    return memoryview(data)


def answer(kernel: Kernel, request: dict[str, Any], buffers: list[Buffer]) -> Reply:
    """The reply, and the bytes that follow it."""
    return reply_to(kernel, request, lambda: _run(kernel, request, buffers), lambda: True)


def _view(memory: Any, view: dict[str, Any]) -> Any:
    dtype = _dtype(view["dtype"])
    strides = [step * dtype.itemsize for step in view["strides"]]
    return numpy.ndarray(view["shape"], dtype, memory, view["offset"], strides)


def _dtype(name: str) -> Any:
    """NumPy itself has no bf16 and no FP8."""
    spelled = _arrays.FRAMEWORK_NAMES[name]
    try:
        home = numpy if hasattr(numpy, spelled) else importlib.import_module("ml_dtypes")
    except ImportError:
        raise Unsupported(f"{name} needs the package ml_dtypes") from None
    return numpy.dtype(getattr(home, spelled))


def _run(kernel: Kernel, request: dict[str, Any], buffers: list[Buffer]) -> Reply:
    def views(kind: str) -> dict[str, Any]:
        return {name: buffers[view["buffer"]].view(view) for name, view in request[kind].items()}

    if any(buffer.is_fenced for buffer in buffers):
        raise Unsupported("NumPy arrays are not fenced")
    try:
        for buffer in buffers:
            buffer.place()
    except OSError as error:
        raise Unsupported("the tensors do not fit in memory") from error
    params, inputs, offered = Watched(request["params"]), Watched(views("inputs")), views("outputs")
    reply: dict[str, Any] = {"retyped": []}
    if callable(kernel.precision):
        reply["precision"] = dict(kernel.precision(request["params"], views("inputs")))
    returned = bind(kernel, params, inputs, views("outputs"))()

    retyped = []
    for name, value in results(returned, offered).items():
        try:
            result = _arrays.raw(name, value)
        except ValueError as error:
            raise Misfit(str(error)) from None
        if result.shape != (shape := offered[name].shape):
            raise Misfit(f"`{name}` has shape {list(result.shape)}; expected {list(shape)}")
        # The result may be another view of the same memory, so it is copied first.
        view = result._asdict() | {"offset": 0}
        array = _view(bytes(result.data), view)
        if array.dtype == offered[name].dtype:
            offered[name][...] = array
        else:
            reply["retyped"].append((name, result.dtype))
            retyped.append(array.tobytes())
    changes = [buffer.changes() for buffer in buffers]
    looked_up = params.looked_up() | inputs.looked_up()
    reply |= done(kernel, request, returned, [bool(parts) for parts in changes], looked_up)
    return reply, [part for parts in changes for part in parts] + retyped
