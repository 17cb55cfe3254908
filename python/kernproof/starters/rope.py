"""A plain PyTorch RoPE that passes. Put your kernel in its place."""

from typing import Any

import torch

import kernproof


def pair_positions(params: dict[str, Any], positions: torch.Tensor, pairs: int) -> torch.Tensor:
    """The position that each pair of each token follows, as [tokens, pairs]."""
    if params["mrope_section"] is None:
        return positions[:, None].expand(-1, pairs)
    sections = torch.tensor(params["mrope_section"], device=positions.device)
    if params["mrope_interleaved"]:
        pair = torch.arange(pairs, device=positions.device)
        rows = torch.where(pair // 3 < sections[pair % 3], pair % 3, 0)
    else:
        rows = torch.repeat_interleave(sections)
    return positions[rows].T


def cos_and_sin(
    params: dict[str, Any], tensors: dict[str, torch.Tensor]
) -> tuple[torch.Tensor, torch.Tensor]:
    positions = tensors["positions"].long()
    if "cos_sin" in tensors:
        cos, sin = tensors["cos_sin"].float().chunk(2, dim=1)
        rows = pair_positions(params, positions, cos.shape[1])
        return cos.gather(0, rows), sin.gather(0, rows)
    frequencies = tensors["inv_freq"].double()
    angles = pair_positions(params, positions, len(frequencies)) * frequencies
    if params["angle"] == "f32":
        angles = angles.float().double()
    return angles.cos().float(), angles.sin().float()


@kernproof.kernel("rope")
def rope(params: dict[str, Any], tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    cos, sin = (x[:, None] * params["attention_factor"] for x in cos_and_sin(params, tensors))
    if params["inverse"]:
        sin = -sin
    start, pairs = params["rotary_offset"], cos.shape[-1]
    end = start + 2 * pairs
    if params["style"] == "neox":
        first, second = slice(start, start + pairs), slice(start + pairs, end)
    else:
        first, second = slice(start, end, 2), slice(start + 1, end, 2)

    def rotate(x: torch.Tensor) -> torch.Tensor:
        x1, x2 = x[..., first].float(), x[..., second].float()
        y = x.clone()
        y[..., first] = x1 * cos - x2 * sin
        y[..., second] = x2 * cos + x1 * sin
        return y

    return {name: rotate(tensors[name]) for name in ("q", "k") if name in tensors}
