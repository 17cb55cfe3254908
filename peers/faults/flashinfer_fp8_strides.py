"""FlashInfer's FA3 in FP8 misreads a cache whose K and V have different page strides."""

import flashinfer
import torch

PAGES, PAGE_SIZE, HEADS, HEAD_SIZE = 8, 16, 2, 128
E4M3 = torch.float8_e4m3fn

torch.manual_seed(0)
q = torch.randn(32, HEADS, HEAD_SIZE, device="cuda").to(E4M3)
k = torch.randn(PAGES, PAGE_SIZE, HEADS, HEAD_SIZE, device="cuda").to(E4M3)
v = torch.randn(PAGES, 2 * PAGE_SIZE, HEADS, HEAD_SIZE, device="cuda").to(E4M3)[:, :PAGE_SIZE]

workspace = torch.zeros(1 << 28, dtype=torch.uint8, device="cuda")
wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, backend="fa3")
lists = [0, len(q)], [0, PAGES], list(range(PAGES)), [PAGE_SIZE]
tables = (torch.tensor(entries, dtype=torch.int, device="cuda") for entries in lists)
types = {"q_data_type": E4M3, "kv_data_type": E4M3, "o_data_type": torch.bfloat16}
wrapper.plan(*tables, HEADS, HEADS, HEAD_SIZE, PAGE_SIZE, causal=True, **types)
packed, strided = wrapper.run(q, (k, v.contiguous())), wrapper.run(q, (k, v))
print(f"outputs of up to {packed.abs().max():.2f} move by {(packed - strided).abs().max():.2f}")
