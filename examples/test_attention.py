import torch
from my_kernels import my_attention

import kernproof

torch.manual_seed(0)


def test_my_attention():
    q = torch.randn(2, 8, 128, 64).bfloat16()  # [B, H, S, D]
    k, v = torch.randn(2, 2, 2, 128, 64).bfloat16()
    out = my_attention(q, k, v)
    kernproof.assert_sdpa(out, q, k, v, is_causal=True, enable_gqa=True)
