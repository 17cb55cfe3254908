"""The kernel of the README. Its bug is that it pairs query heads with the wrong KV heads."""

import torch


def my_attention(q, k, v, scale=None):
    """Causal attention on [B, H, S, D] tensors. K and V may have fewer heads than Q."""
    group = q.shape[1] // k.shape[1]
    k, v = (x.float().repeat(1, group, 1, 1) for x in (k, v))  # Right is repeat_interleave.
    scores = q.float() @ k.mT * (scale or q.shape[-1] ** -0.5)
    visible = torch.ones_like(scores, dtype=torch.bool).tril(k.shape[2] - q.shape[2])
    return (scores.masked_fill(~visible, -torch.inf).softmax(-1) @ v).to(q.dtype)
