"""A plain PyTorch gated activation that passes. Put your kernel in its place."""

from typing import Any

import torch

import kernproof


@kernproof.kernel("gated_activation", supports={"quantize": None})  # no fused FP8 quantizer
def activate(params: dict[str, Any], tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    x, limit = tensors["x"].float(), params["limit"] or torch.inf
    gate, up = x.chunk(2, dim=1) if params["layout"] == "halves" else (x[:, ::2], x[:, 1::2])
    gate, up = gate.clamp(max=limit), up.clamp(-limit, limit) + params["up_offset"]
    if params["activation"] == "silu":
        return {"y": gate * torch.sigmoid(params["alpha"] * gate) * up}
    approximate = "tanh" if params["activation"] == "gelu_tanh" else "none"
    return {"y": torch.nn.functional.gelu(gate, approximate=approximate) * up}
