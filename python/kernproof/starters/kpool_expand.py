"""An expansion of pools that passes, in plain PyTorch. Put your kernel in its place."""

from typing import Any

import torch

import kernproof


@kernproof.kernel("kpool_expand")
def expand(params: dict[str, Any], tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    pool, lengths, ids = params["pool"], tensors["seq_lens"][:, None], tensors["pool_ids"].long()
    finished = lengths // pool
    places = finished.clamp(max=ids.shape[1]) if params["tail"] == "compact" else ids.shape[1]
    columns = torch.arange(params["width"], device=ids.device)
    chosen = ids[:, (columns // pool).clamp(max=ids.shape[1] - 1)]
    in_pool = (columns < places * pool) & (chosen >= 0) & (chosen < finished)
    tail = finished * pool + columns - places * pool
    in_tail = (columns >= places * pool) & (tail < lengths) & (params["tail"] != "none")
    positions = torch.where(in_pool, chosen * pool + columns % pool, torch.where(in_tail, tail, -1))
    if "page_table" not in tensors:
        return {"indices": positions}
    table, size = tensors["page_table"], params["page_size"]
    requests = tensors.get("row_request", torch.arange(len(positions), device=table.device))[
        :, None
    ]
    columns = positions // size
    listed = (requests >= 0) & (requests < len(table)) & (columns >= 0) & (columns < table.shape[1])
    pages = table[requests * listed, columns * listed].long()
    exists = listed & (pages >= 0) & (pages < (params["num_pages"] or 2**62))
    slots = torch.where(
        exists, params["base"] + pages * params["page_stride"] + positions % size, -1
    )
    return {"indices": slots}
