"""With a window and split keys, FlashAttention-3 lets some queries see later tokens."""

import torch
from vllm.vllm_flash_attn import flash_attn_varlen_func

TOKENS, HEAD_SIZE, PAGE_SIZE = 2048, 128, 16

torch.manual_seed(0)
torch.set_default_device("cuda")
offsets = torch.tensor([0, TOKENS], dtype=torch.int)
pages = torch.arange(TOKENS // PAGE_SIZE, dtype=torch.int)[None]
k = torch.randn(TOKENS // PAGE_SIZE, PAGE_SIZE, 1, HEAD_SIZE, dtype=torch.bfloat16)
v = torch.randn_like(k)
options = {"seqused_k": offsets[1:], "block_table": pages, "causal": True, "fa_version": 3}
for heads in 1, 2, 8:
    q = torch.randn(TOKENS, heads, HEAD_SIZE, dtype=torch.bfloat16)
    for left in 127, 200, 511, 1023:
        # 0 lets the library choose.
        outs = {
            splits: flash_attn_varlen_func(
                *(q, k, v, TOKENS, offsets, TOKENS),
                window_size=[left, 0],
                num_splits=splits,
                **options,
            )
            for splits in (1, 0, 2, 32)
        }
        rows = {
            n: int(((x - outs[1]).abs() > 0.02).flatten(1).any(1).sum()) for n, x in outs.items()
        }
        print(f"{heads} heads, window {left + 1}: rows that move, by `num_splits`: {rows}")
