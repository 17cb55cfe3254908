"""An indexer with top-k that passes, in plain PyTorch. Put your kernel in its place."""

from typing import Any

import torch

import kernproof


@kernproof.kernel("indexer_topk")
def select(params: dict[str, Any], tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    q, k = tensors["q"].float(), tensors["k"].float()
    scores = (torch.einsum("rhd,nd->rhn", q, k).relu() * tensors["weights"][..., None]).sum(1)
    scores = scores * tensors.get("k_scale", 1.0) * params["scale"]
    columns = torch.arange(len(k), device=k.device)
    if "k_start" in tensors:
        scores = scores.masked_fill(columns < tensors["k_start"][:, None], -torch.inf)
    if "k_end" in tensors:
        scores = scores.masked_fill(columns >= tensors["k_end"][:, None], -torch.inf)
    padded = torch.nn.functional.pad(scores, (0, params["k"]), value=-torch.inf)
    values, indices = padded.topk(params["k"])
    return {"indices": indices.masked_fill(values == -torch.inf, -1), "values": values}
