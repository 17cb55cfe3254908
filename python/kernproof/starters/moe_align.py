"""A sort by expert that passes, in plain PyTorch. Put your kernel in its place."""

from typing import Any

import torch

import kernproof

Tensors = dict[str, torch.Tensor]


@kernproof.kernel("moe_align")
def align(params: dict[str, Any], tensors: Tensors, outputs: Tensors) -> None:
    ids, size, used = tensors["topk_ids"].flatten(), params["block_size"], 0
    experts = tensors.get("expert_map", torch.arange(params["num_experts"])).tolist()
    outputs["sorted_ids"].fill_(len(ids))
    outputs["expert_ids"].fill_(-1)
    for expert, local in enumerate(experts):
        if local >= 0:
            slots = (ids == expert).nonzero().flatten()
            blocks = -(-len(slots) // size)
            outputs["sorted_ids"][used : used + len(slots)] = slots
            outputs["expert_ids"][used // size :][:blocks] = local
            used += blocks * size
    outputs["num_padded"].fill_(used)
