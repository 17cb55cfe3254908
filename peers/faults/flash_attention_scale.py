"""FlashAttention-3 gives NaN for a scale of 0 or less."""

import torch
from vllm.vllm_flash_attn import flash_attn_varlen_func

q, k, v = torch.randn(3, 20, 1, 64, dtype=torch.bfloat16, device="cuda")
offsets = torch.tensor([0, 20], dtype=torch.int, device="cuda")
for scale in 0.3, 0.0, -0.3:
    options = {"softmax_scale": scale, "causal": True, "fa_version": 3}
    out = flash_attn_varlen_func(q, k, v, 20, offsets, 20, offsets, **options)
    print(f"scale {scale}: {out.isnan().sum()} of {out.numel()} elements are NaN")
