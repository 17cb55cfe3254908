"""An FP8 quantizer that passes, in plain PyTorch. Put your kernel in its place."""

from typing import Any

import torch

import kernproof

Tensors = dict[str, torch.Tensor]


@kernproof.kernel("fp8_quantize", supports={"format": "e4m3fn"})
def quantize(params: dict[str, Any], tensors: Tensors) -> Tensors:
    x, largest = tensors["x"].float(), params["fp8_max"] or 448.0
    rows, columns = x.shape
    cells = {"tensor": x.shape, "token": (1, columns), "group": (1, params["group_size"])}
    height, width = cells.get(params["granularity"], params["block_shape"])
    scale = tensors.get("scale")
    if scale is None:
        padded = torch.nn.functional.pad(x.abs(), (0, -columns % width, 0, -rows % height))
        amax = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height)).amax((1, 3))
        amax = amax.clamp(max=params["amax_limit"] or torch.inf).clamp(min=params["eps"])
        scale = (amax / torch.full_like(amax, largest)).clamp(min=params["min_scale"])
        if params["pow2_scale"]:
            scale = scale.double().log2().ceil().exp2().float()
        scale = scale.flatten() if params["granularity"] == "tensor" else scale
    spread = torch.atleast_2d(scale).repeat_interleave(height, 0).repeat_interleave(width, 1)
    scaled = (x / spread[:rows, :columns]).nan_to_num(0.0).clamp(-largest, largest)
    return {"q": scaled.to(torch.float8_e4m3fn), "scale": scale}
