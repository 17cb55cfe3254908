"""A plain PyTorch merge that passes. Put your kernel in its place."""

import math
from typing import Any

import torch

import kernproof


@kernproof.kernel("merge_attention_states")
def merge(params: dict[str, Any], tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    ln_base = math.log(2) if params["lse_base"] == "2" else 1
    outs, lses = tensors["outs"], tensors["lses"]
    if "last_out" in tensors:
        outs = torch.cat([outs, tensors["last_out"][None]])
        lses = torch.cat([lses, tensors["last_lse"][None]])
    empty = lses.isinf()
    lses = (lses * ln_base).masked_fill(empty, -torch.inf)
    outs = outs.float().masked_fill(empty[..., None], 0)
    weights = lses.softmax(0).nan_to_num(0)
    return {"out": (weights[..., None] * outs).sum(0), "lse": lses.logsumexp(0) / ln_base}
