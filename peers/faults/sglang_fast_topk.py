"""SGLang's fast_topk drops candidates when more than 4,096 scores share a bucket."""

import torch
from sglang.kernels.ops.attention.fast_topk import fast_topk

ROWS, K = 8, 2048

torch.manual_seed(0)
for name, draw in ("normal", torch.randn), ("uniform", torch.rand):
    for length in 8192, 32768, 131072:
        scores = draw(ROWS, length, device="cuda")
        chosen = fast_topk(scores, torch.full([ROWS], length, dtype=torch.int, device="cuda"), K)
        is_right = scores.gather(1, chosen.long()) >= scores.topk(K).values[:, -1:]
        print(f"{length} {name} scores: recall {is_right.float().mean():.3f}")
