"""SGLang's merge gives NaN for a row whose two parts are both empty."""

import torch
from sglang.kernels.ops.attention.merge_state import merge_state_triton

out = torch.zeros(1, 1, 128, dtype=torch.bfloat16, device="cuda")
lse = torch.full([1, 1], -torch.inf, device="cuda")
merged, merged_lse = merge_state_triton(out, lse, out, lse)
print(f"out {merged[0, 0, 0]}, lse {merged_lse[0, 0]}; expected 0 and -inf")
