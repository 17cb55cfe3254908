"""FlashInfer's prefill gives NaN for a scale of 0 or less."""

import flashinfer
import torch

TOKENS, HEAD_SIZE = 20, 64

q, k, v = torch.randn(3, TOKENS, 1, HEAD_SIZE, dtype=torch.bfloat16, device="cuda")
offsets = torch.tensor([0, TOKENS], dtype=torch.int)
workspace = torch.zeros(1 << 28, dtype=torch.uint8, device="cuda")
wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(workspace, backend="fa2")
for scale in 0.3, 0.0, -0.3:
    options = {"causal": True, "sm_scale": scale, "q_data_type": q.dtype}
    wrapper.plan(offsets, offsets, 1, 1, HEAD_SIZE, **options)
    out = wrapper.run(q, k, v)
    print(f"scale {scale}: {out.isnan().sum()} of {out.numel()} elements are NaN")
