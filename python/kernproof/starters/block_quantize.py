"""An MXFP8 quantizer that passes, in plain PyTorch. Put your kernel in its place."""

from typing import Any

import torch

import kernproof

Tensors = dict[str, torch.Tensor]


@kernproof.kernel("block_quantize", supports={"format": "mxfp8", "scale_rounding": "rceil"})
def quantize(params: dict[str, Any], tensors: Tensors) -> Tensors:
    blocks = tensors["x"].double().unflatten(1, (-1, 32))
    exponents = (blocks.abs().amax(2) / 448).log2().ceil().clamp(-127, 127)
    q = (blocks / exponents.exp2()[..., None]).flatten(1).float().to(torch.float8_e4m3fn)
    scale = (exponents + 127).to(torch.uint8)
    if params["scale_layout"] == "128x4":
        scale = torch.nn.functional.pad(scale, (0, -scale.shape[1] % 4, 0, -len(scale) % 128))
        tiles = scale.reshape(len(scale) // 128, 4, 32, scale.shape[1] // 4, 4)
        scale = tiles.transpose(1, 3).reshape(scale.shape)
    return {"q": q, "scale": scale}
