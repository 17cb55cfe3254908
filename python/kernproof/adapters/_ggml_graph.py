"""Builds and computes a ggml graph on the CPU, over the memory of torch tensors."""

import ctypes
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from typing import Any

import torch

from kernproof.adapters._libraries import open_ggml, require

require("ggml")

TYPES = {torch.float: 0, torch.half: 1, torch.int: 26, torch.long: 27, torch.bfloat16: 30}
QUANTIZED = {"q4_0": 2, "q8_0": 8, "q4_k": 12, "q6_k": 14}
BUFFER_ALIGNMENT = 64
CONTEXT_BYTES = 1 << 20
CPU_DEVICE = 0

_library = open_ggml()


class _ContextOptions(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool))


def call(name: str, *arguments: Any, result: Any = c_void_p) -> Any:
    """Calls `ggml_NAME`. A Python int is a C int, and other arguments carry their C types."""
    function = _library[f"ggml_{name}"]
    function.restype = result
    returned = function(*(c_float(x) if isinstance(x, float) else x for x in arguments))
    return c_void_p(returned) if result is c_void_p else returned


def depth_of(w: torch.Tensor, weight_format: str) -> int:
    """The values in a row of blocks."""
    kind = QUANTIZED[weight_format]
    blocks = w.shape[-1] // call("type_size", kind, result=c_size_t)
    return int(blocks * call("blck_size", kind, result=c_int64))


def _open_cpu(threads: int) -> c_void_p:
    backend: c_void_p = call("backend_init_by_type", CPU_DEVICE, None)
    if not backend:
        raise RuntimeError("ggml has no CPU back end; GGML_BACKEND_PATH names its library")
    registry = call("backend_dev_backend_reg", call("backend_get_device", backend))
    setter = call("backend_reg_get_proc_address", registry, c_char_p(b"ggml_backend_set_n_threads"))
    ctypes.CFUNCTYPE(None, c_void_p, c_int)(setter.value)(backend, threads)
    return backend


# Some builds keep each back end in a library of its own.
if not call("backend_dev_by_type", CPU_DEVICE):
    call("backend_load_all", result=None)


class Graph:
    """Use it in a `with` block, which frees what ggml allocated."""

    def __init__(self, threads: int = 1) -> None:
        self._backend = _open_cpu(threads)
        self._context = call("init", _ContextOptions(CONTEXT_BYTES, None, True))
        self._buffers: list[c_void_p] = []
        self._borrowed: list[torch.Tensor] = []

    def __enter__(self) -> "Graph":
        return self

    def __exit__(self, *_: object) -> None:
        for buffer in self._buffers:
            call("backend_buffer_free", buffer, result=None)
        call("free", self._context, result=None)
        call("backend_free", self._backend, result=None)

    def op(self, name: str, *arguments: Any) -> Any:
        """Adds the node `ggml_NAME(context, ...)`."""
        return call(name, self._context, *arguments)

    def tensor(self, x: torch.Tensor) -> Any:
        """A view of up to three axes, with the strides of `x`. ggml lists axes in reverse."""
        x = x if x.stride(-1) == 1 else x.contiguous()
        x = x[(None,) * (3 - x.dim())]
        size = x.element_size()
        span = 1 + sum(
            (length - 1) * step for length, step in zip(x.shape, x.stride(), strict=True)
        )
        flat = self._over(x, span * size, self.op("new_tensor_1d", TYPES[x.dtype], c_int64(span)))
        shape = map(c_int64, reversed(x.shape))
        strides = (c_size_t(x.stride(axis) * size) for axis in (1, 0))
        return self.op("view_3d", flat, *shape, *strides, c_size_t(0))

    def weights(self, w: torch.Tensor, weight_format: str) -> Any:
        """A matrix, or one for each expert, in a GGUF format or as floats."""
        if weight_format not in QUANTIZED:
            return self.tensor(w)
        w, kind = w[(None,) * (3 - w.dim())].contiguous(), QUANTIZED[weight_format]
        shape = map(c_int64, (depth_of(w, weight_format), w.shape[1], len(w)))
        return self._over(w, w.nbytes, self.op("new_tensor_3d", kind, *shape))

    def _over(self, x: torch.Tensor, size: int, node: Any) -> Any:
        """Gives a new tensor this number of bytes of the memory of `x`."""
        self._borrowed.append(x)
        lead = x.data_ptr() % BUFFER_ALIGNMENT
        start = c_void_p(x.data_ptr() - lead)
        buffer = call("backend_cpu_buffer_from_ptr", start, c_size_t(lead + size))
        self._buffers.append(buffer)
        call("backend_tensor_alloc", buffer, node, c_void_p(x.data_ptr()), result=c_int)
        return node

    def compute(self, node: Any) -> None:
        graph = self.op("new_graph")
        call("build_forward_expand", graph, node, result=None)
        self._buffers.append(self.op("backend_alloc_ctx_tensors", self._backend))
        if status := call("backend_graph_compute", self._backend, graph, result=c_int):
            raise RuntimeError(f"ggml ended with status {status}")

    def result(self, node: Any, *shape: int, dtype: torch.dtype = torch.float) -> torch.Tensor:
        """Computes a node, and copies out its values."""
        self.compute(node)
        out = torch.empty(shape, dtype=dtype)
        ctypes.memmove(out.data_ptr(), call("get_data", node), out.nbytes)
        return out
