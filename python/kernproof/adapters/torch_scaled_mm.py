"""`torch._scaled_mm`, with block scales or, where one block spans K, a scale for each row."""

from typing import Any

import torch

import kernproof

Tensors = dict[str, torch.Tensor]
TYPES = {"bf16": torch.bfloat16, "f16": torch.half, "f32": torch.float}
SUPPORTS = {"mode": "w8a8"}


def _padded(matrix: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    """With zeros up to multiples of these sizes. PyTorch refuses block scales without rows."""
    bits = matrix.view(torch.uint8) if matrix.element_size() == 1 else matrix
    padding = (0, -matrix.shape[1] % columns, 0, -len(matrix) % rows if len(matrix) else rows)
    return torch.nn.functional.pad(bits, padding).contiguous().view(matrix.dtype)


def scaled_mm(params: dict[str, Any], tensors: Tensors, use_fast_accum: bool) -> Tensors:
    a, w, (height, width) = tensors["a"], tensors["w"], params["block_shape"]
    a_scale, w_scale, dtype = tensors["a_scale"], tensors["w_scale"], TYPES[params["out_dtype"]]
    if not a.is_cuda or torch.cuda.get_device_capability() < (8, 9):
        raise kernproof.Unsupported("it needs a GPU with FP8 tensor cores")
    if width >= a.shape[1] and dtype == torch.bfloat16:
        a_scale = _padded(a_scale, 16, 1)
        w_scale = _padded(w_scale.repeat_interleave(height, 0)[: len(w)], 128, 1)
    elif use_fast_accum or (height, width) != (128, 128):
        raise kernproof.Unsupported("it takes rows in bf16, or 128 x 128 blocks with promotion")
    elif torch.cuda.get_device_capability()[0] != 9:
        raise kernproof.Unsupported("its block scales need SM 9")
    else:
        a_scale, w_scale = _padded(a_scale, 16, 4).T.contiguous().T, _padded(w_scale, 1, 4)
    y = torch._scaled_mm(
        _padded(a, 16, 512),
        _padded(w, 128, 512).T,
        a_scale,
        w_scale.T,
        out_dtype=dtype,
        use_fast_accum=use_fast_accum,
    )
    return {"y": y[: len(a), : len(w)] + tensors.get("bias", 0)}


@kernproof.kernel("fp8_block_gemm", supports=SUPPORTS)
def promoted(params: dict[str, Any], tensors: Tensors) -> Tensors:
    return scaled_mm(params, tensors, use_fast_accum=False)


@kernproof.kernel("fp8_block_gemm", supports=SUPPORTS, precision={"fast_accumulation": True})
def fast(params: dict[str, Any], tensors: Tensors) -> Tensors:
    return scaled_mm(params, tensors, use_fast_accum=True)
