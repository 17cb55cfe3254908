"""`torch.topk`, with each row's range masked in."""

from typing import Any

import torch

import kernproof


@kernproof.kernel("topk")
def topk(params: dict[str, Any], tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    logits, k = tensors["logits"].float(), params["k"]
    columns = torch.arange(logits.shape[1], device=logits.device)
    if "k_start" in tensors:
        logits = logits.masked_fill(columns < tensors["k_start"][:, None], -torch.inf)
    if "k_end" in tensors:
        logits = logits.masked_fill(columns >= tensors["k_end"][:, None], -torch.inf)
    logits = torch.nn.functional.pad(logits, (0, max(k - logits.shape[1], 0)), value=-torch.inf)
    values, indices = logits.topk(k)
    return {"indices": indices.masked_fill(values == -torch.inf, -1), "values": values}
