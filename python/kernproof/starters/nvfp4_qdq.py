"""A plain PyTorch NVFP4 quantizer that passes. Put your kernel in its place."""

from typing import Any

import torch

import kernproof


def e2m1(x: torch.Tensor) -> torch.Tensor:
    size = x.abs().clamp(max=6)
    step = torch.where(size < 2, 0.5, torch.where(size < 4, 1.0, 2.0))
    return ((size / step).round() * step).copysign(x)


@kernproof.kernel("nvfp4_qdq", fixed={"recipe": "modelopt"})
def quantize(params: dict[str, Any], tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    x = tensors["x"].float().movedim(params["axis"], -1)
    amax = x.abs().max() if params["global_amax"] is None else x.new_tensor(params["global_amax"])
    # Dividing by a Python number would multiply by its reciprocal on a GPU.
    global_scale = amax / x.new_tensor([2688])
    length, size = x.shape[-1], params["block_size"]
    blocks = torch.nn.functional.pad(x, (0, -length % size)).unflatten(-1, (-1, size))
    ratio = (blocks.abs().amax(-1, keepdim=True) / (6 * global_scale)).nan_to_num(0)
    scale = ratio.clamp(max=448).to(torch.float8_e4m3fn).float() * global_scale
    y = torch.where(scale > 0, e2m1(blocks / scale) * scale, 0).flatten(-2)[..., :length]
    return {"y": y.movedim(-1, params["axis"]).to(tensors["x"].dtype)}
