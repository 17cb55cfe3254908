"""FlashInfer's FA3 in FP8 loses the sum of V over a long context."""

import flashinfer
import torch

QUERIES, HEADS, HEAD_SIZE, VALUE = 200, 2, 128, 1.5
E4M3 = torch.float8_e4m3fn

workspace = torch.zeros(1 << 28, dtype=torch.uint8, device="cuda")
wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(workspace, backend="fa3")
scales = [torch.ones(HEADS, device="cuda")] * 3
for keys in 512, 8192, 32768, 131072:
    # Every key has the same value, so any weights give that value.
    q = torch.randn(QUERIES, HEADS, HEAD_SIZE, device="cuda").to(E4M3)
    k = (0.1 * torch.randn(keys, HEADS, HEAD_SIZE, device="cuda")).to(E4M3)
    v = torch.full(k.shape, VALUE, device="cuda").to(E4M3)
    offsets = (torch.tensor([0, count], dtype=torch.int) for count in (QUERIES, keys))
    types = {"q_data_type": E4M3, "kv_data_type": E4M3, "o_data_type": torch.bfloat16}
    wrapper.plan(*offsets, HEADS, HEADS, HEAD_SIZE, causal=True, **types)
    mean = wrapper.run(q, k, v, *scales).float().mean()
    print(f"{keys} keys: the output is {mean:.3f}, expected {VALUE}")
