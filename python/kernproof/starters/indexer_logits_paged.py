"""A paged indexer that passes, in plain PyTorch. Put your kernel in its place."""

from typing import Any

import torch

import kernproof


@kernproof.kernel("indexer_logits_paged")
def logits(params: dict[str, Any], tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    q, cache, table, size = (
        tensors["q"],
        tensors["cache"],
        tensors["page_table"],
        params["page_size"],
    )
    requests = tensors.get("row_request", torch.arange(len(q), device=q.device))
    ids = table[requests.clamp(0, len(table) - 1)]
    exists = ((requests >= 0) & (requests < len(table)))[:, None] & (ids >= 0) & (ids < len(cache))
    pages = cache[ids.clamp(0, len(cache) - 1)]
    k = pages[..., : size * 128].view(torch.float8_e4m3fn).float().reshape(len(q), -1, 128)
    scales = pages[..., size * 128 : size * 132].contiguous().view(torch.float32).flatten(1)
    scores = ((q.float() @ k.mT).relu() * tensors["weights"][..., None]).sum(1)
    in_range = torch.arange(k.shape[1], device=q.device) < tensors["lengths"][:, None]
    visible = in_range & exists.repeat_interleave(size, 1)
    return {"logits": torch.where(visible, scores * scales * params["scale"], -torch.inf)}
