"""A sparse attention that passes, in plain PyTorch. Put your kernel in its place."""

import math
from typing import Any

import torch

import kernproof


@kernproof.kernel("sparse_attention", supports={"kv_format": "plain", "extra_format": "plain"})
def attention(params: dict[str, Any], tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    rows, lives = [], []
    for prefix in [prefix for prefix in ("", "extra_") if f"{prefix}kv" in tensors]:
        kv, indices = tensors[f"{prefix}kv"], tensors[f"{prefix}indices"]
        live = (indices >= 0) & (indices < len(kv))
        if f"{prefix}lengths" in tensors:
            columns = torch.arange(indices.shape[1], device=kv.device)
            live &= columns < tensors[f"{prefix}lengths"][:, None]
        if params["negative_index"] == "stop":
            live &= (indices < 0).cumsum(1) == 0
        # PyTorch 2.5 cannot index FP8 on the CPU.
        plain = kv.view(torch.uint8) if kv.element_size() == 1 else kv
        chosen = plain[indices * live].view(kv.dtype).float()
        # A dead entry's row may hold NaN, which a zero weight would not remove.
        rows.append(torch.where(live[..., None], chosen, 0))
        lives.append(live)
    kv, live = torch.cat(rows, 1), torch.cat(lives, 1)

    scores = (tensors["q"].float() @ kv.mT * params["scale"]).masked_fill(
        ~live[:, None], -torch.inf
    )
    lse = scores.logsumexp(2)
    total = lse.logaddexp(tensors["sink"]) if "sink" in tensors else lse
    out = (scores - total[..., None]).exp().nan_to_num(0) @ kv[..., : params["v_dim"]]
    lse = (total if params["lse_includes_sink"] else lse) / (
        math.log(2) if params["lse_base"] == "2" else 1
    )
    lse = lse.masked_fill(lse == -torch.inf, float(params["empty_lse"]))
    return {"out": out, "lse": lse, "max_logits": scores.amax(2)}
