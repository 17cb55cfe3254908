"""Measures the recall of vLLM's radix top-k kernels when many scores share a bucket."""

import torch
import vllm._custom_ops  # noqa: F401

K = 2048

torch.manual_seed(0)
torch.set_default_device("cuda")
for name in "persistent_topk", "cooperative_topk":
    for rows, length in (2, 8192), (2, 20000), (33, 20000), (33, 131072):
        scores = 1 + 0.2 * torch.rand(rows, length)
        lengths = torch.full([rows], length, dtype=torch.int)
        chosen = torch.zeros(rows, K, dtype=torch.int)
        workspace = torch.zeros(1 << 20, dtype=torch.uint8)
        getattr(torch.ops._C, name)(scores, lengths, chosen, workspace, K, length)
        is_right = scores.gather(1, chosen.long()) >= scores.topk(K).values[:, -1:]
        print(f"{name}, {rows} rows of {length}: recall {is_right.float().mean():.3f}")
