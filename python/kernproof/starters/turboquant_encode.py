"""A k8v4 encoder that passes, in plain PyTorch. Put your kernel in its place."""

from typing import Any

import torch

import kernproof


@kernproof.kernel(
    "turboquant_encode", supports={"preset": "turboquant_k8v4", "key_fp8_format": "e4m3"}
)
def encode(params: dict[str, Any], tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    key = tensors["key"].float()
    # The minimum is stored as f16, and must not become infinite.
    value = tensors["value"].float().clamp(-65504, 65504)
    least = value.amin(2, True)
    step = ((value.amax(2, True) - least) / 15).clamp(min=1e-8)
    codes = ((value - least) / step + 0.5).clamp(0, 15).byte()
    fields = [
        key.clamp(-448, 448).to(torch.float8_e4m3fn),
        codes[..., ::2] | codes[..., 1::2] << 4,
        step.half(),
        least.half(),
    ]
    slots = torch.cat([field.contiguous().view(torch.uint8) for field in fields], 2)
    heads, used = slots.shape[1:]
    if "cache" in tensors:
        size, kept = params["block_size"], tensors["slot_mapping"] >= 0
        numbers = tensors["slot_mapping"][kept]
        # A page may be longer than its slots, and a slot may end with a spare byte.
        pages = tensors["cache"][:, : size * heads * (used + used % 2)].unflatten(
            1, (size, heads, -1)
        )
        pages[numbers // size, numbers % size, :, :used] = slots[kept]
    return {"slots": torch.nn.functional.pad(slots, (0, used % 2))}
