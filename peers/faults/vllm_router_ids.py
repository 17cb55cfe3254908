"""vLLM's topk_softmax names an expert that does not exist, for a row of -inf."""

import torch
from vllm import _custom_ops as ops

torch.set_default_device("cuda")
for experts, k in (33, 8), (60, 4), (72, 10), (160, 6), (256, 8):
    weights, ids = torch.empty(1, k), torch.empty(1, k, dtype=torch.int)
    ops.topk_softmax(weights, ids, ids.clone(), torch.full([1, experts], -torch.inf))
    print(f"{experts} experts: ids {ids[0].tolist()}")
