"""A plain PyTorch cache write that passes. Put your kernel in its place."""

from typing import Any

import torch

import kernproof


@kernproof.kernel("kv_cache_write", supports={"lossy": False})  # no NVFP4
def write(params: dict[str, Any], tensors: dict[str, torch.Tensor]) -> None:
    kept = tensors["slot_mapping"] >= 0
    slots = tensors["slot_mapping"][kept]
    for name in "k", "v":
        cache, new = tensors[f"{name}_cache"], tensors[name][kept].float()
        if cache.element_size() == 1:
            # Dividing by a Python number would multiply by its reciprocal on a GPU.
            scale, largest = new.new_tensor([params[f"{name}_scale"]]), torch.finfo(cache.dtype).max
            new = (new / scale).clamp(-largest, largest)
        cache = cache.transpose(1, 2) if params["kv_layout"] == "HND" else cache
        cache[slots // cache.shape[1], slots % cache.shape[1]] = new.to(cache.dtype)
