"""FlashAttention-3 lets NaN in the unused slots of a large page reach the output."""

import torch
from vllm.vllm_flash_attn import flash_attn_varlen_func

TOKENS, HEADS, HEAD_SIZE = 200, 8, 128

torch.set_default_device("cuda")
q = torch.randn(TOKENS, HEADS, HEAD_SIZE, dtype=torch.bfloat16)
k, v = torch.randn(2, 256, HEADS, HEAD_SIZE, dtype=torch.bfloat16)
v[TOKENS:] = torch.nan
for page_size in 16, 64, 128, 256:
    out = flash_attn_varlen_func(
        q,
        *(x.unflatten(0, (-1, page_size)) for x in (k, v)),
        max_seqlen_q=TOKENS,
        cu_seqlens_q=torch.tensor([0, TOKENS], dtype=torch.int),
        max_seqlen_k=TOKENS,
        seqused_k=torch.tensor([TOKENS], dtype=torch.int),
        block_table=torch.arange(256 // page_size, dtype=torch.int)[None],
        causal=True,
        fa_version=3,
    )
    print(f"pages of {page_size}: {out.isnan().flatten(1).any(1).sum()} of {TOKENS} rows are NaN")
