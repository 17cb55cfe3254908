"""FlashAttention-4 misreads small pages at some of the head sizes that it accepts."""

import torch
from vllm.vllm_flash_attn import flash_attn_varlen_func

TOKENS, HEADS, PAGE_SIZE = 256, 3, 16

torch.manual_seed(0)
torch.set_default_device("cuda")
offsets = torch.tensor([0, TOKENS], dtype=torch.int)
pages = torch.arange(TOKENS // PAGE_SIZE, dtype=torch.int)[None]
options = {"max_seqlen_q": TOKENS, "max_seqlen_k": TOKENS, "cu_seqlens_q": offsets}
options |= {"causal": True, "fa_version": 4, "num_splits": 1}
for head_size in 128, 160:
    q, k, v = torch.randn(3, TOKENS, HEADS, head_size, dtype=torch.bfloat16)
    packed = flash_attn_varlen_func(q, k, v, cu_seqlens_k=offsets, **options)
    k, v = (x.unflatten(0, (-1, PAGE_SIZE)) for x in (k, v))
    paged = flash_attn_varlen_func(q, k, v, seqused_k=offsets[1:], block_table=pages, **options)
    print(f"head size {head_size}: pages move the output by {(packed - paged).abs().max():.3f}")
