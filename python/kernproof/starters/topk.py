"""A top-k that passes, in plain PyTorch. Put your kernel in its place."""

from typing import Any

import torch

import kernproof


@kernproof.kernel("topk")
def topk(params: dict[str, Any], tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    logits, k = tensors["logits"].float(), params["k"]
    rows, width = logits.shape
    columns = torch.arange(width, device=logits.device)
    start = tensors.get("k_start", columns.new_zeros(rows))[:, None]
    end = tensors.get("k_end", columns.new_full([rows], width))[:, None]
    logits = logits.masked_fill((columns < start) | (columns >= end), -torch.inf)
    values, order = torch.nn.functional.pad(logits, (0, k), value=-torch.inf).sort(descending=True)
    return {"indices": order.masked_fill(values == -torch.inf, -1)[:, :k], "values": values[:, :k]}
