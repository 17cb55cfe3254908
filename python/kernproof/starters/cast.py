"""PyTorch's own conversions, which pass. Put your kernel in their place."""

from typing import Any

import torch

import kernproof

TYPES = {
    "e4m3fn": torch.float8_e4m3fn,
    "e4m3fnuz": torch.float8_e4m3fnuz,
    "e5m2": torch.float8_e5m2,
    "e5m2fnuz": torch.float8_e5m2fnuz,
    "bf16": torch.bfloat16,
    "f16": torch.float16,
}


@kernproof.kernel("cast", supports={"format": list(TYPES)})
def cast(params: dict[str, Any], tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    dtype = TYPES[params["format"]]
    if params["direction"] == "decode":
        return {"y": tensors["codes"].view(dtype).float()}
    x, largest = tensors["x"], torch.finfo(dtype).max
    if params["saturate"]:
        x = x.clamp(-largest, largest)
    elif dtype == torch.float8_e4m3fn:
        x = x.masked_fill(x.abs() > 464, torch.nan)  # newer PyTorch saturates this format
    return {"codes": x.to(dtype).view(torch.uint8 if dtype.itemsize == 1 else torch.uint16)}
