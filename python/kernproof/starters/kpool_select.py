"""A k-pool selection that passes, in plain PyTorch. Put your kernel in its place."""

from typing import Any

import torch

import kernproof


@kernproof.kernel("kpool_select")
def select(params: dict[str, Any], tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    pool, lengths, k = params["pool"], tensors["seq_lens"][:, None], tensors["k"]
    finished, count = lengths // pool, params["topk"] // pool

    def grouped(x: torch.Tensor) -> torch.Tensor:
        return x[: len(k) // pool * pool].float().unflatten(0, (len(k) // pool, pool))

    gates = grouped(tensors.get("gates", torch.zeros_like(k))) + tensors.get("bias", 0)
    keys = (gates.softmax(1) * grouped(k)).sum(1)
    scores = ((tensors["q"].float() @ keys.T).relu() * tensors["weights"][..., None]).sum(1)
    scores = scores.masked_fill(torch.arange(len(keys), device=k.device) >= finished, -torch.inf)
    ids = torch.nn.functional.pad(scores, (0, count), value=-torch.inf).topk(count).indices

    places = finished.clamp(max=ids.shape[1]) if params["tail"] == "compact" else ids.shape[1]
    columns = torch.arange(params["width"], device=ids.device)
    chosen = ids[:, (columns // pool).clamp(max=ids.shape[1] - 1)]
    in_pool = (columns < places * pool) & (chosen >= 0) & (chosen < finished)
    tail = finished * pool + columns - places * pool
    in_tail = (columns >= places * pool) & (tail < lengths) & (params["tail"] != "none")
    positions = torch.where(in_pool, chosen * pool + columns % pool, torch.where(in_tail, tail, -1))
    return {"indices": positions}
