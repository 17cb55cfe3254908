"""A plain PyTorch version of Inkling's preparation that passes. Put your kernel in its place."""

from typing import Any

import torch

import kernproof


@kernproof.kernel("inkling_qkv_prep")
def prepare(params: dict[str, Any], tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    lengths, starts = tensors["cu_seqlens_q"].diff().tolist(), tensors["start_pos"].tolist()

    def convolve(name: str) -> torch.Tensor:
        weight, parts = tensors[f"{name}_conv_weight"].float(), []
        for b, x in enumerate(tensors[name].float().flatten(1).split(lengths)):
            state = tensors[f"{name}_conv_state"][b].float().clone()
            state[: max(len(state) - starts[b], 0)] = 0  # nothing lies before position 0
            line = torch.cat([state, x])
            parts.append(x + sum(w * line[u : u + len(x)] for u, w in enumerate(weight.T)))
        return torch.cat(parts).view(tensors[name].shape)

    def norm(x: torch.Tensor, name: str) -> torch.Tensor:
        rms = (x.square().mean(-1, keepdim=True) + params["eps"]).sqrt()
        return x / rms * tensors[f"{name}_norm_weight"].float()

    seen = torch.cat([s + 1.0 + torch.arange(n) for s, n in zip(starts, lengths, strict=True)])
    growth = (seen / (params["log_scaling_n_floor"] or torch.inf)).clamp(min=1).log()
    tau = (1 + params["log_scaling_alpha"] * growth)[:, None, None].to(tensors["q"].device)
    return {
        "q": tau * norm(tensors["q"].float(), "q"),
        "k": norm(convolve("k"), "k"),
        "v": convolve("v"),
        "rel_logits": tau * (tensors["r"].float() @ tensors["rel_proj"].float()),
    }
