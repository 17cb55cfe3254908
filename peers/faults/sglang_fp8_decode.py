"""With an FP8 cache, SGLang's grouped decode rounds a 16-bit Q and P to FP8."""

import torch
from sglang.kernels.ops.attention.decode_attention import decode_attention_fwd

KEYS, HEADS, HEAD_SIZE, SPLITS = 1024, 8, 128, 8
SCALE = HEAD_SIZE**-0.5

torch.manual_seed(0)
torch.set_default_device("cuda")
q = (3 * torch.randn(1, HEADS, HEAD_SIZE)).bfloat16()
k, v = torch.randn(2, KEYS, 1, HEAD_SIZE).to(torch.float8_e4m3fn)
exact = (q[0].double() @ k[:, 0].double().T * SCALE).softmax(1) @ v[:, 0].double()
lists = torch.tensor([0, KEYS], dtype=torch.int), torch.arange(KEYS)
parts = torch.empty(1, HEADS, SPLITS, HEAD_SIZE), torch.empty(1, HEADS, SPLITS)
splits = torch.tensor([SPLITS], dtype=torch.int), SPLITS
# Both caches hold the same numbers.
for dtype in torch.bfloat16, torch.float8_e4m3fn:
    out = torch.empty_like(q)
    operands = q, k.to(dtype), v.to(dtype), out, *lists, *parts, *splits
    decode_attention_fwd(*operands, sm_scale=SCALE, k_scale=1.0, v_scale=1.0)
    print(f"a cache in {dtype}: relative error {(out[0] - exact).norm() / exact.norm():.4f}")
