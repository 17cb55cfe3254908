"""A reader of GPTQ's checkpoints that passes, in plain PyTorch. Put your kernel in its place."""

from typing import Any

import torch

import kernproof

Tensors = dict[str, torch.Tensor]
TYPES = {"bf16": torch.bfloat16, "f16": torch.half, "f32": torch.float}


@kernproof.kernel("weight_dequantize", supports={"packing": ["gptq", "gptq_v2"]})
def dequantize(params: dict[str, Any], tensors: Tensors) -> Tensors:
    bits = 4 if params["format"] == "int4" else 8

    def fields(words: torch.Tensor) -> torch.Tensor:
        shifts = torch.arange(0, 32, bits, device=words.device)
        return (words[..., None] >> shifts).flatten(1) % 2**bits

    codes = fields(tensors["w"].T)
    zeros = (fields(tensors["w_zero"]).T + (params["packing"] == "gptq")) % 2**bits
    size = params["group_size"] if params["group_size"] > 0 else codes.shape[1]
    groups = tensors.get("w_group", torch.arange(codes.shape[1], device=codes.device) // size)
    y = (codes - zeros[:, groups]) * tensors["w_scale"].T[:, groups].float()
    return {"y": y.to(TYPES[params["out_dtype"]])}
