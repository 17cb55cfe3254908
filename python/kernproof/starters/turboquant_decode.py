"""A k8v4 decoder that passes, in plain PyTorch. Put your kernel in its place."""

from typing import Any

import torch

import kernproof


def unpack(slots: torch.Tensor, width: int) -> tuple[torch.Tensor, torch.Tensor]:
    key, codes, halves = slots[..., : width * 3 // 2 + 4].split([width, width // 2, 4], -1)
    step, least = halves.contiguous().view(torch.float16).float().split(1, -1)
    value = torch.stack([codes & 15, codes >> 4], -1).flatten(-2) * step + least
    return key.view(torch.float8_e4m3fn).float(), value


@kernproof.kernel(
    "turboquant_decode", supports={"preset": "turboquant_k8v4", "key_fp8_format": "e4m3"}
)
def decode(params: dict[str, Any], tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    key, value = unpack(tensors["slots"], params["head_size"])
    return {"key": key.half(), "value": value.half()}
