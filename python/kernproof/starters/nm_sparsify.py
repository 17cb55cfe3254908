"""A plain PyTorch N:M selection that passes. Put your kernel in its place."""

from typing import Any

import torch

import kernproof


@kernproof.kernel("nm_sparsify")
def sparsify(params: dict[str, Any], tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    x, m, by_score = tensors["x"], params["m"], params["mode"] == "score"
    ranks = torch.nn.functional.pad(
        x if by_score else x.abs(), (0, -x.shape[-1] % m), value=-torch.inf
    )
    own, other = ranks.unflatten(-1, (-1, m, 1)), ranks.unflatten(-1, (-1, 1, m))
    beats = other > own
    if params["ties"] == "lowest_index":
        beats |= (other == own).tril(-1)
    kept = (beats.sum(-1) < params["n"]).flatten(-2)[..., : x.shape[-1]]
    return {"y": x.masked_fill(~kept, -torch.inf if by_score else 0)}
