"""A layer of experts that passes, in plain PyTorch. Put your kernel in its place."""

from typing import Any

import torch

import kernproof

Tensors = dict[str, torch.Tensor]


@kernproof.kernel(
    "fused_moe",
    supports={
        "quant": ["none", "fp8_w8a8", "fp8_w8a16"],
        "activation": "silu",
        "layout": "halves",
        "alpha": 1,
        "up_offset": 0,
    },
)
def moe(params: dict[str, Any], tensors: Tensors) -> Tensors:
    x, ids, (height, width) = tensors["x"], tensors["topk_ids"], params["block_shape"]

    def product(rows: torch.Tensor, name: str, expert: int) -> torch.Tensor:
        rows, w = rows.float(), tensors[name][expert].float()
        if params["quant"] == "none":
            return rows @ w.T
        blocks = torch.arange(w.shape[1], device=w.device) // width
        scale = tensors[f"{name}_scale"][expert].repeat_interleave(height, 0)[: len(w), blocks]
        if params["quant"] == "fp8_w8a16":
            return rows @ (w * scale.to(x.dtype)).to(x.dtype).float().T
        amax = torch.stack([group.abs().amax(1) for group in rows.split(width, 1)], 1)
        step = amax.clamp(min=1e-10)[:, blocks] / 448
        codes = (rows / step).clamp(-448, 448).to(torch.float8_e4m3fn)
        return (codes.float() * step) @ (w * scale).T

    def layer(rows: torch.Tensor, name: str, expert: int) -> torch.Tensor:
        bias = tensors.get(f"{name}_bias")
        return product(rows, name, expert) + (0 if bias is None else bias[expert])

    y = torch.zeros_like(x, dtype=torch.float)
    for expert in set(ids[ids >= 0].tolist()):
        tokens, choices = torch.where(ids == expert)
        gate, up = layer(x[tokens], "w1", expert).to(x.dtype).float().chunk(2, 1)
        if limit := params["limit"]:
            gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        gated = torch.nn.functional.silu(gate) * up
        gated = gated.to(x.dtype) if params["round_activation"] else gated
        weights = tensors["topk_weights"][tokens, choices, None]
        y.index_add_(0, tokens, layer(gated, "w2", expert) * weights)
    return {"y": y.to(x.dtype)}
