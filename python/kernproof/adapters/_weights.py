"""Unpacks quantized weights in plain PyTorch, as a loader does for a model without a kernel."""

import torch

from kernproof.adapters._shared import Tensors

E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
UNPACKED = ["int4", "int8", "mxfp4", "mxfp8", "nvfp4"]
"""The formats that `dequantized` takes."""


def nibbles(packed: torch.Tensor) -> torch.Tensor:
    return torch.stack([packed & 15, packed >> 4], -1).flatten(-2)


def dequantized(tensors: Tensors, name: str, weight_format: str, group_size: int) -> torch.Tensor:
    """The f32 values of the matrix with this name, from its codes and their companions."""
    codes, scales = tensors[name], tensors[f"{name}_scale"].float()
    if weight_format.endswith("4"):
        codes = nibbles(codes)
    depth = codes.shape[-1]
    if weight_format.startswith("int"):
        runs = torch.arange(depth, device=codes.device) // (group_size if group_size > 0 else depth)
        groups = tensors.get(f"{name}_group", runs).long()
        zeros = tensors.get(f"{name}_zero")
        usual = 8 if weight_format == "int4" else 128
        return (codes.float() - (usual if zeros is None else zeros[:, groups])) * scales[:, groups]
    if weight_format.endswith("4"):
        codes = scales.new_tensor(E2M1 + [-x for x in E2M1])[codes.long()]
    is_mx = weight_format.startswith("mx")
    scales = (scales - 127).exp2() if is_mx else scales * tensors[f"{name}_global"][:, None]
    return codes.float() * scales.repeat_interleave(depth // scales.shape[1], 1)
