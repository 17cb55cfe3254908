"""A router that passes, in plain PyTorch. Put your kernel in its place."""

from typing import Any

import torch

import kernproof

Tensors = dict[str, torch.Tensor]


@kernproof.kernel("moe_route", supports={"num_shared": 0, "hashed": False})
def route(params: dict[str, Any], tensors: Tensors) -> Tensors:
    logits = tensors["logits"].float()
    scorings = {
        "softmax": logits.softmax(1),
        "sigmoid": logits.sigmoid(),
        "sqrtsoftplus": torch.nn.functional.softplus(logits).sqrt(),
    }
    scores = scorings[params["scoring"]].nan_to_num(0.0)
    keys = (scores + tensors.get("bias", 0)).unflatten(1, (params["num_groups"], -1))
    merits = keys.topk(min(1 + ("bias" in tensors), keys.shape[2])).values.sum(2)
    kept = merits.topk(params["topk_groups"] or params["num_groups"]).indices
    mask = torch.full_like(merits, -torch.inf).scatter(1, kept, 0.0)
    ids = (keys + mask[..., None]).flatten(1).topk(params["top_k"]).indices
    weights = scores.gather(1, ids)
    if params["renormalize"]:
        total = weights.sum(1, keepdim=True)
        weights = weights / total.masked_fill(total == 0, 1)
    if "expert_scale" in tensors:
        weights = weights * tensors["expert_scale"][ids]
    return {"topk_ids": ids, "topk_weights": weights * params["routed_scale"]}
