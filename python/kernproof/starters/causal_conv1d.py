"""A plain PyTorch causal convolution that passes. Put your kernel in its place."""

from itertools import pairwise
from typing import Any

import torch

import kernproof


@kernproof.kernel("causal_conv1d", supports={"pooled": False})  # no pool of states
def conv(params: dict[str, Any], tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    x, weight = tensors["x"].float(), tensors["weight"].float()
    channels, taps = weight.shape
    offsets = tensors["cu_seqlens_q"].tolist() if "cu_seqlens_q" in tensors else [0, len(x)]
    out, states = torch.zeros_like(x), x.new_zeros(len(offsets) - 1, taps - 1, channels)
    stored = states.mT if params["conv_layout"] == "CL" else states
    if "initial_state" in tensors:
        stored.copy_(tensors["initial_state"])
    for state, (start, end) in zip(states, pairwise(offsets), strict=True):
        inputs = torch.cat([state, x[start:end]])
        for tap in range(taps):
            out[start:end] += weight[:, tap] * inputs[tap : tap + end - start]
        state.copy_(inputs[end - start :])
    out += tensors.get("bias", 0)
    out = torch.nn.functional.silu(out) if params["activation"] == "silu" else out
    return {"out": out, "final_state": stored}
