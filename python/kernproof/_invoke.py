"""How an adapter is called. The worker and the scripts that `shrink` writes share this."""

from typing import Any

import torch

from ._registry import Kernel, Misfit, results

Tensors = dict[str, torch.Tensor]

DTYPES = {
    "f64": torch.float64,
    "f32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "e4m3": torch.float8_e4m3fn,
    "e4m3fnuz": torch.float8_e4m3fnuz,
    "e5m2": torch.float8_e5m2,
    "i64": torch.int64,
    "i32": torch.int32,
    "u16": torch.uint16,
    "u8": torch.uint8,
}
NAMES = {dtype: name for name, dtype in DTYPES.items()}


def device_of(kernel: Kernel) -> torch.device:
    return torch.device(kernel.device or ("cuda" if torch.cuda.is_available() else "cpu"))


def view_of(buffer: torch.Tensor, view: dict[str, Any]) -> torch.Tensor:
    dtype = DTYPES[view["dtype"]]
    elements = buffer[: len(buffer) - len(buffer) % dtype.itemsize].view(dtype)
    return elements.as_strided(view["shape"], view["strides"], view["offset"] // dtype.itemsize)


def store(returned: Any, offered: Tensors) -> Tensors:
    """Copies results into their buffers. Returns those whose type is not their buffer's."""
    retyped = {}
    for name, value in results(returned, offered).items():
        if not isinstance(value, torch.Tensor) and not hasattr(value, "__dlpack__"):
            raise Misfit(f"`{name}` is a {type(value).__name__}, not a tensor")
        tensor = value if isinstance(value, torch.Tensor) else torch.from_dlpack(value)
        buffer = offered[name]
        if tensor.shape != buffer.shape:
            raise Misfit(f"`{name}` has shape {list(tensor.shape)}; expected {list(buffer.shape)}")
        if tensor.dtype not in NAMES:
            raise Misfit(f"`{name}` has type {tensor.dtype}; expected {NAMES[buffer.dtype]}")
        if tensor.dtype != buffer.dtype:
            retyped[name] = tensor.detach().cpu().contiguous()
        elif (tensor.data_ptr(), tensor.stride()) != (buffer.data_ptr(), buffer.stride()):
            # The result may be another view of the same memory.
            buffer.copy_(tensor.clone())
    return retyped
