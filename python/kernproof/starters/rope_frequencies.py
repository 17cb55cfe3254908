"""Plain PyTorch RoPE frequencies that pass. Put your code in their place."""

import math
from typing import Any

import torch

import kernproof


def scaled_share(params: dict[str, Any], base: torch.Tensor) -> torch.Tensor:
    """How much of each frequency is divided by `factor`."""
    kind, context = params["rope_type"], params["original_max_position_embeddings"]
    if kind == "llama3":
        turns, low = context * base / math.tau, params["low_freq_factor"]
        return 1 - ((turns - low) / max(params["high_freq_factor"] - low, 1e-30)).clamp(0, 1)
    if kind != "yarn":
        return torch.full_like(base, kind != "default")
    start, end = (
        len(base) * math.log(context / (math.tau * params[name]), params["rope_theta"])
        for name in ("beta_fast", "beta_slow")
    )
    if params["truncate"]:
        start, end = math.floor(start), math.ceil(end)
    start, end = max(start, 0), min(end, 2 * len(base) - 1)
    return ((torch.arange(len(base)).double() - start) / (end - start or 0.001)).clamp(0, 1)


def attention_factor(params: dict[str, Any]) -> float:
    if params["rope_type"] != "yarn":
        return 1.0
    if params["attention_factor"] is not None:
        return float(params["attention_factor"])
    growth = 0.1 * math.log(max(params["factor"], 1))
    if params["mscale"] and params["mscale_all_dim"]:
        return float((1 + growth * params["mscale"]) / (1 + growth * params["mscale_all_dim"]))
    return 1 + growth


@kernproof.kernel("rope_frequencies")
def frequencies(params: dict[str, Any], _: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    turning = int(params["head_dim"] * params["partial_rotary_factor"]) // 2
    pairs = params["head_dim"] // 2 if params["rope_type"] == "proportional" else turning
    base = params["rope_theta"] ** (-torch.arange(pairs).double() / pairs)
    base[turning:] = 0
    share = scaled_share(params, base)
    return {
        "inv_freq": (base * (1 - share + share / params["factor"])).float(),
        "attention_factor": torch.tensor([attention_factor(params)]),
    }
