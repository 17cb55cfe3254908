"""A page lookup that passes, in plain PyTorch. Put your kernel in its place."""

from typing import Any

import torch

import kernproof


@kernproof.kernel("index_to_slot")
def lookup(params: dict[str, Any], tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    positions = tensors["indices"].long()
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
    return {"slots": slots}
