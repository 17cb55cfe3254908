"""vLLM's Triton attention gives NaN for a query that sees no key."""

import torch
from vllm.v1.attention.ops.triton_unified_attention import unified_attention

QUERIES, KEYS, PAGE_SIZE, HEAD_SIZE = 6, 4, 16, 64

torch.set_default_device("cuda")
q = torch.randn(QUERIES, 1, HEAD_SIZE, dtype=torch.bfloat16)
k, v = torch.randn(2, 1, PAGE_SIZE, 1, HEAD_SIZE, dtype=torch.bfloat16)
out = torch.zeros_like(q)
unified_attention(
    *(q, k, v, out),
    cu_seqlens_q=torch.tensor([0, QUERIES], dtype=torch.int),
    max_seqlen_q=QUERIES,
    seqused_k=torch.tensor([KEYS], dtype=torch.int),
    max_seqlen_k=KEYS,
    softmax_scale=HEAD_SIZE**-0.5,
    causal=True,
    window_size=(-1, -1),
    block_table=torch.zeros(1, 1, dtype=torch.int),
    softcap=0,
    q_descale=None,
    k_descale=None,
    v_descale=None,
)
print(f"the first channel of each row: {out[:, 0, 0].tolist()}")
