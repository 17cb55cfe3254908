"""A block-FP8 product that passes, in plain PyTorch. Put your kernel in its place."""

from typing import Any

import torch

import kernproof

Tensors = dict[str, torch.Tensor]


@kernproof.kernel("fp8_block_gemm")
def gemm(params: dict[str, Any], tensors: Tensors) -> Tensors:
    a, w, (height, width) = tensors["a"].float(), tensors["w"].float(), params["block_shape"]
    dtype = {"bf16": torch.bfloat16, "f16": torch.half, "f32": torch.float}[params["out_dtype"]]
    blocks = torch.arange(w.shape[1], device=w.device) // width
    scale = tensors["w_scale"].repeat_interleave(height, 0)[: len(w), blocks]
    if params["mode"] == "w8a8":
        y = (a * tensors["a_scale"][:, blocks]) @ (w * scale).T
    else:
        y = a @ (w * scale.to(dtype)).to(dtype).float().T
    return {"y": y.to(dtype) + tensors.get("bias", 0)}
