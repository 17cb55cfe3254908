"""vLLM's indexer_k_quant_and_cache takes keys in f16 and f32, and garbles both."""

import torch
from vllm import _custom_ops as ops

TOKENS, HEAD_SIZE = 130, 128

torch.manual_seed(0)
torch.set_default_device("cuda")
for dtype in torch.bfloat16, torch.half, torch.float:
    keys = torch.randn(TOKENS, HEAD_SIZE).to(dtype)
    cache = torch.zeros(TOKENS, 1, HEAD_SIZE + 4, dtype=torch.uint8)
    ops.indexer_k_quant_and_cache(keys, cache, torch.arange(TOKENS), HEAD_SIZE, "ue8m0")
    codes, scales = (part.contiguous() for part in cache[:, 0].split([HEAD_SIZE, 4], 1))
    stored = codes.view(torch.float8_e4m3fn).float() * scales.view(torch.float)
    print(f"{dtype}: relative error {(stored - keys).norm() / keys.float().norm():.3f}")
