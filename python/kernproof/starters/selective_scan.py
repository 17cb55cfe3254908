"""A plain PyTorch scan of Mamba-2 that passes. Put your kernel in its place."""

from itertools import pairwise
from typing import Any

import torch

import kernproof


@kernproof.kernel("selective_scan", supports={"pooled": False})  # no pool of states
def scan(params: dict[str, Any], tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    x, step, a, b, c = (tensors[name].float() for name in ("x", "dt", "a", "b", "c"))
    tokens, heads, size = x.shape
    b, c = (y.repeat_interleave(heads // y.shape[1], 1) for y in (b, c))
    step = step + tensors.get("dt_bias", 0)
    step = torch.nn.functional.softplus(step) if params["dt_softplus"] else step
    step = step.clamp(params["dt_min"], params["dt_max"])

    offsets = tensors["cu_seqlens_q"].tolist() if "cu_seqlens_q" in tensors else [0, tokens]
    out, states = torch.empty_like(x), x.new_zeros(len(offsets) - 1, heads, size, b.shape[2])
    if "initial_state" in tensors:
        states.copy_(tensors["initial_state"])
    for state, span in zip(states, pairwise(offsets), strict=True):
        for t in range(*span):
            state *= (a * step[t]).exp()[:, None, None]
            state += (step[t, :, None] * x[t])[:, :, None] * b[t, :, None]
            out[t] = (state * c[t, :, None]).sum(2)
    if "d" in tensors:
        out += tensors["d"].reshape(heads, -1) * x
    if "z" in tensors:
        out *= torch.nn.functional.silu(tensors["z"].float())
    return {"out": out, "final_state": states}
