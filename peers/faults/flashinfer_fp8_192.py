"""FlashInfer's FA2 misreads an FP8 K with a head size of 192."""

import flashinfer
import torch

TOKENS, HEADS, K_SIZE, V_SIZE = 70, 4, 192, 128

torch.manual_seed(0)
q = torch.randn(TOKENS, HEADS, K_SIZE, dtype=torch.bfloat16, device="cuda")
k, v = (torch.randn(TOKENS, HEADS, size, device="cuda") for size in (K_SIZE, V_SIZE))
k, v = k.to(torch.float8_e4m3fn), v.to(torch.float8_e4m3fn)
offsets = torch.tensor([0, TOKENS], dtype=torch.int)
workspace = torch.zeros(1 << 28, dtype=torch.uint8, device="cuda")
wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(workspace, backend="fa2")
outs = []
# Both caches hold the same numbers.
for dtype in torch.bfloat16, torch.float8_e4m3fn:
    options = {"head_dim_vo": V_SIZE, "q_data_type": q.dtype, "kv_data_type": dtype}
    wrapper.plan(offsets, offsets, HEADS, HEADS, K_SIZE, causal=True, **options)
    outs.append(wrapper.run(q, k.to(dtype), v.to(dtype)))
print(f"outputs of up to {outs[0].abs().max():.2f} move by {(outs[0] - outs[1]).abs().max():.2f}")
