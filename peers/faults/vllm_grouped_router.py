"""vLLM's grouped router looks at only the first 8 groups."""

import torch
from vllm import _custom_ops as ops

EXPERTS, KEPT_GROUPS, TOP_K, SIGMOID = 256, 4, 8, 1

torch.set_default_device("cuda")
# The last experts are the best.
logits, bias = torch.linspace(-2, 2, EXPERTS)[None], torch.zeros(EXPERTS)
for groups in 8, 16, 32:
    ids = ops.grouped_topk(logits, groups, KEPT_GROUPS, TOP_K, True, 1.0, bias, SIGMOID)[1]
    print(f"{groups} groups: experts {sorted(ids[0].tolist())}; expected 248 to 255")
