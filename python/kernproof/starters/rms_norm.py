"""A plain PyTorch RMS norm that passes. Put your kernel in its place."""

from typing import Any

import torch

import kernproof


@kernproof.kernel("rms_norm", supports={"quantize": None})  # no fused FP8 quantizer
def rms_norm(params: dict[str, Any], tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    def gate(order: str) -> torch.Tensor | float:
        if "gate" not in tensors or params["gate_order"] != order:
            return 1.0
        g = tensors["gate"].float()
        return g.sigmoid() * (g if params["gate_activation"] == "silu" else 1.0)

    h, outputs = tensors["x"].float(), {}
    if "residual" in tensors:
        h = h + tensors["residual"]
        outputs["residual"] = h.to(tensors["residual"].dtype)
    h = h * gate("before")
    if params["center"]:
        h = h - h.mean(-1, keepdim=True)
    y = h * torch.rsqrt(h.square().mean(-1, keepdim=True) + params["eps"])
    if "weight" in tensors:
        y = y * (params["weight_offset"] + tensors["weight"].float())
    if "bias" in tensors:
        y = y + tensors["bias"]
    return {"y": y * gate("after"), **outputs}
