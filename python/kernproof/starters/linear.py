"""A linear layer with float or integer weights that passes. Put your kernel in its place."""

from typing import Any

import torch

import kernproof

Tensors = dict[str, torch.Tensor]


@kernproof.kernel(
    "linear", supports={"format": ["float", "sparse24", "int4", "int8"], "a_format": "float"}
)
def linear(params: dict[str, Any], tensors: Tensors) -> Tensors:
    a, w = tensors["a"].float(), tensors["w"]
    if params["format"] == "int4":
        w = torch.stack([w & 15, w >> 4], -1).flatten(1)
    if "w_scale" in tensors:
        size = params["group_size"] if params["group_size"] > 0 else w.shape[1]
        groups = tensors.get("w_group", torch.arange(w.shape[1], device=w.device) // size)
        usual = 8 if params["format"] == "int4" else 128
        zeros = tensors["w_zero"][:, groups] if "w_zero" in tensors else usual
        w = (w.float() - zeros) * tensors["w_scale"][:, groups]
    return {"y": a @ w.float().T + tensors.get("bias", 0)}
