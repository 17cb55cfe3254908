"""The bytes of an array of any framework. No framework is imported that the caller has not."""

import array
import ctypes
import math
import sys
from typing import Any, NamedTuple

MOST_BYTES = 8 << 30
# Each framework's name for a type, with kernproof's and the size in bytes.
TYPES = {
    "float64": ("f64", 8),
    "float32": ("f32", 4),
    "float16": ("f16", 2),
    "bfloat16": ("bf16", 2),
    "float8_e4m3fn": ("e4m3", 1),
    "float8_e4m3fnuz": ("e4m3fnuz", 1),
    "float8_e5m2": ("e5m2", 1),
    "int64": ("i64", 8),
    "int32": ("i32", 4),
    "uint16": ("u16", 2),
    "uint8": ("u8", 1),
    "bool": ("u8", 1),
    "float8_e8m0fnu": ("u8", 1),
    "float4_e2m1fn_x2": ("u8", 1),
}
SIZES = dict(TYPES.values())
FRAMEWORK_NAMES = {own: name for name, (own, _) in reversed(TYPES.items())}


class Raw(NamedTuple):
    """A row-major tensor, in which an axis that is broadcast has the stride 0."""

    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    data: memoryview
    owner: Any = None
    """Keeps the memory of `data` alive."""


def raw(name: str, value: Any) -> Raw:
    """Raises ValueError, with `name`, if the value is no array that an operation could take."""
    if isinstance(value, Raw):
        return value
    try:
        if is_torch(value):
            return _of_torch(value)
        if isinstance(value, getattr(sys.modules.get("mlx.core"), "array", ())):
            return _of_mlx(value)
        if hasattr(value, "__array__"):
            return _of_numpy(value)
        if isinstance(value, list | tuple) and all(isinstance(x, int) for x in value):
            return Raw("i64", (len(value),), (1,), memoryview(array.array("q", value)).cast("B"))
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise ValueError(f"`{name}` cannot be read: {error}") from None
    kind = type(value).__name__
    raise ValueError(f"`{name}` is a {kind}; expected an array of PyTorch, NumPy, JAX or MLX")


def is_torch(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def packed_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def to_torch(tensor: Raw) -> Any:
    """Of a packed tensor."""
    import torch

    dtype = getattr(torch, FRAMEWORK_NAMES[tensor.dtype])
    if not tensor.data:
        return torch.empty(tensor.shape, dtype=dtype, device="cpu")
    return torch.frombuffer(tensor.data, dtype=dtype).view(tensor.shape)


def _type_of(array: Any, shape: tuple[int, ...]) -> tuple[str, int]:
    """Returns the type and the size in bytes, before anything is copied."""
    name = str(array.dtype).rpartition(".")[2]
    if name not in TYPES:
        raise ValueError(f"no operation takes the type {name}")
    dtype, size = TYPES[name][0], TYPES[name][1] * math.prod(shape)
    if size > MOST_BYTES:
        raise ValueError(f"it has {size} bytes, past the limit of {MOST_BYTES >> 30} GiB")
    return dtype, size


def _without_repeats(array: Any, strides: tuple[int, ...]) -> Any:
    """A mask that is broadcast over the heads is sent once."""
    return array[tuple(slice(None if step else 1) for step in strides)] if 0 in strides else array


def _strides(shape: tuple[int, ...], stored: tuple[int, ...]) -> tuple[int, ...]:
    steps = zip(packed_strides(stored), shape, stored, strict=True)
    return tuple(step if size == own else 0 for step, size, own in steps)


def _of_torch(tensor: Any) -> Raw:
    stored = _without_repeats(tensor.detach(), tensor.stride())
    dtype, size = _type_of(stored, stored.shape)
    stored = stored.resolve_neg().contiguous().cpu()
    if size and not stored.data_ptr():
        raise ValueError(f"a {type(tensor).__name__} has no memory of its own")
    data = (ctypes.c_char * size).from_address(stored.data_ptr()) if size else b""
    shape = tuple(tensor.shape)
    return Raw(dtype, shape, _strides(shape, stored.shape), memoryview(data).cast("B"), stored)


def _of_numpy(value: Any) -> Raw:
    import numpy

    whole = numpy.asarray(value)
    stored = _without_repeats(whole, whole.strides)
    if stored.dtype.byteorder == ">":
        stored = stored.astype(stored.dtype.newbyteorder("<"))
    if stored.dtype == numpy.uint32:
        stored = stored.astype(numpy.int64)
    dtype, _ = _type_of(stored, stored.shape)
    data = numpy.ascontiguousarray(stored).reshape(-1).view(numpy.uint8).data
    return Raw(dtype, whole.shape, _strides(whole.shape, stored.shape), data)


def _of_mlx(value: Any) -> Raw:
    import mlx.core as mx

    # MLX gives indices as uint32.
    value = value.astype(mx.int64) if value.dtype == mx.uint32 else value
    shape = tuple(value.shape)
    dtype, size = _type_of(value, shape)
    data = mx.contiguous(value.reshape(-1)).view(mx.uint8) if size else b""
    return Raw(dtype, shape, packed_strides(shape), memoryview(data))
