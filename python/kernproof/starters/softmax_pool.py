"""A pooling that passes, in plain PyTorch. Put your kernel in its place."""

from typing import Any

import torch

import kernproof


@kernproof.kernel("softmax_pool", supports={"stream": None})  # it keeps no state
def pool(params: dict[str, Any], tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    ratio, rounding, values = params["ratio"], params["rounding"], tensors["values"]
    groups = len(values) // ratio

    def members(x: torch.Tensor, bias: Any, absent: float) -> torch.Tensor:
        x = x[: groups * ratio].float().unflatten(0, (groups, ratio)) + bias
        if not params["overlap"]:
            return x
        previous, own = x.chunk(2, -1)
        return torch.cat([torch.cat([torch.full_like(own[:1], absent), previous[:-1]]), own], 1)

    def rounded(x: torch.Tensor, *when: str) -> torch.Tensor:
        return x.bfloat16().float() if rounding in when else x

    gates = members(
        tensors.get("gates", torch.zeros_like(values)), tensors.get("bias", 0), -torch.inf
    )
    terms = rounded(rounded(gates.softmax(1), "bf16_terms") * members(values, 0, 0), "bf16_terms")
    y = rounded(terms.sum(1), "bf16_terms", "bf16_pooled")
    if "norm_weight" in tensors:
        y = y * (y.square().mean(1, True) + params["norm_eps"]).rsqrt() * tensors["norm_weight"]
    if "rope_cos" in tensors:
        cos, sin = tensors["rope_cos"], tensors["rope_sin"]
        plain = y.shape[1] - 2 * cos.shape[1]
        u, v = y[:, plain::2], y[:, plain + 1 :: 2]
        y = torch.cat(
            [y[:, :plain], torch.stack([u * cos - v * sin, v * cos + u * sin], 2).flatten(1)], 1
        )
    return {"out": rounded(y, "bf16_terms", "bf16_pooled")}
