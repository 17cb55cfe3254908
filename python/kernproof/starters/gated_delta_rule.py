"""A plain PyTorch gated delta rule that passes. Put your kernel in its place."""

from itertools import pairwise
from typing import Any

import torch

import kernproof


@kernproof.kernel("gated_delta_rule", supports={"pooled": False})  # no pool of states
def delta_rule(params: dict[str, Any], tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    q, k, v, g, beta = (tensors[name].float() for name in ("q", "k", "v", "g", "beta"))
    tokens, heads, _ = v.shape
    if params["qk_l2norm"]:
        q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + params["eps"]) for x in (q, k))
    q = q * (q.shape[2] ** -0.5 if params["scale"] is None else params["scale"])
    q, k = (x.repeat_interleave(heads // x.shape[1], 1) for x in (q, k))
    beta = params["beta_scale"] * (beta.sigmoid() if params["beta_sigmoid"] else beta)
    g = g[..., None] if g.dim() == 2 else g
    if params["gate"] != "log":
        x = g + tensors["dt_bias"].reshape(heads, -1) if "dt_bias" in tensors else g
        rate = tensors["a_log"].float().exp()[:, None]
        bounded = params["gate_lower_bound"] * (rate * x).sigmoid()
        g = bounded if params["gate"] == "bounded" else -rate * torch.nn.functional.softplus(x)

    offsets = tensors["cu_seqlens_q"].tolist() if "cu_seqlens_q" in tensors else [0, tokens]
    out, states = torch.empty_like(v), v.new_zeros(len(offsets) - 1, heads, k.shape[2], v.shape[2])
    stored = states.mT if params["state_layout"] == "VK" else states
    if "initial_state" in tensors:
        stored.copy_(tensors["initial_state"])
    for state, span in zip(states, pairwise(offsets), strict=True):
        for t in range(*span):
            state *= g[t, :, :, None].exp()
            error = v[t] - (k[t, :, :, None] * state).sum(1)
            state += k[t, :, :, None] * (beta[t, :, None] * error)[:, None]
            out[t] = (q[t, :, :, None] * state).sum(1)
    return {"out": out, "final_state": stored}
