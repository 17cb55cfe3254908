"""A plain PyTorch attention that passes. Put your kernel in its place."""

from typing import Any

import torch

import kernproof


# Optional keywords: device="cuda", precision={"p": "e4m3"}, fixed={"lse_base": "2"},
# supports={"head_size": [128]}. Raise kernproof.Unsupported("why") for any other call.
@kernproof.kernel("attention", supports={"lossy": False})  # no NVFP4, N:M or skip-softmax
def attention(params: dict[str, Any], tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    tokens, heads, _ = tensors["q"].shape
    no_sink = torch.tensor(-torch.inf, device=tensors["q"].device)
    sinks = tensors.get("sinks", no_sink).float().expand(tokens, heads)
    outs, lses = [], []
    for seq in kernproof.sequences(params, tensors, masks=True):
        q = (seq.q.float() * params["q_scale"]).unflatten(0, (len(seq.k), -1))
        k, v = seq.k.float() * params["k_scale"], seq.v.float() * params["v_scale"]
        scores = params["scale"] * torch.einsum("hgqd,hkd->hgqk", q, k).flatten(0, 1)
        if params["softcap"]:
            scores = params["softcap"] * torch.tanh(scores / params["softcap"])
        if seq.bias is not None:
            scores += seq.bias
        scores = scores.masked_fill(~seq.visible, -torch.inf)
        logits = torch.cat([scores, sinks[seq.rows].T[..., None]], dim=-1)
        p = logits.softmax(-1)[..., :-1].nan_to_num(0)  # a row without keys gives 0
        out = torch.einsum("hgqk,hkd->qhgd", p.unflatten(0, (len(v), -1)), v)
        outs.append(out.flatten(1, 2))
        lses.append(logits.logsumexp(-1).T)
    to_base = 1.4426950408889634 if params["lse_base"] == "2" else 1
    return {"out": torch.cat(outs), "lse": torch.cat(lses) * to_base}
