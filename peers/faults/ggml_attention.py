"""Two faults of ggml's flash_attn_ext on the CPU. The loader must find libggml."""

import ctypes
from ctypes import c_bool, c_float, c_int64, c_size_t, c_void_p
from typing import Any

import numpy as np

HEAD_SIZE, PRECISION_F32 = 64, 10
ggml = ctypes.CDLL("libggml.so")


class Options(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool))


def call(name: str, *arguments: Any) -> c_void_p:
    function = ggml[f"ggml_{name}"]
    function.restype = c_void_p
    return c_void_p(function(*arguments))


def attend(queries: int, values: Any, softcap: float) -> float:
    """Every score is 0, so the output should be the mean of the keys' values."""
    context = call("init", Options(1 << 26, None, False))

    def tensor(x: Any) -> c_void_p:
        kind = int(x.dtype == np.float16)
        made = call("new_tensor_2d", context, kind, c_int64(HEAD_SIZE), c_int64(len(x)))
        ctypes.memmove(call("get_data", made), x.ctypes.data, x.nbytes)
        return made

    q = tensor(np.zeros((queries, HEAD_SIZE), np.float32))
    rows = np.repeat(values[:, None], HEAD_SIZE, 1)
    k, v = tensor(np.zeros_like(rows)), tensor(rows)
    out = call("flash_attn_ext", context, q, k, v, None, *map(c_float, (1, 0, softcap)))
    call("flash_attn_ext_set_prec", out, PRECISION_F32)
    graph = call("new_graph", context)
    call("build_forward_expand", graph, out)
    call("backend_graph_compute", backend, graph)
    return float(ctypes.cast(call("get_data", out), ctypes.POINTER(c_float))[0])


call("backend_load_all")
backend = call("backend_init_by_type", 0, None)
for keys in 1024, 8192, 32768:
    print(f"{keys} keys in f16: {attend(2, np.ones(keys, np.float16), 0):.3f}, expected 1")
last_only = np.array([0] * 64 + [65], np.float32)
for softcap in 0, 1, 5, 50:
    print(f"65 queries and keys, cap {softcap}: {attend(65, last_only, softcap):.3f}, expected 1")
