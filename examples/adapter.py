"""Hands kernproof's attention cases to `my_attention`."""

import torch
from my_kernels import my_attention

import kernproof

PLAIN_CAUSAL = {
    "causal": True,
    "causal_align": "bottom_right",
    "kv_dtype": ["bf16", "f16"],
    "window_left": -1,
    "softcap": 0,
    "sinks": "none",
    "alibi": False,
    "rel_extent": 0,
    "lossy": False,
}


@kernproof.kernel("attention", supports=PLAIN_CAUSAL)
def attention(params, tensors):
    batch = kernproof.sequences(params, tensors)
    outs = [my_attention(s.q[None], s.k[None], s.v[None], params["scale"]) for s in batch]
    return {"out": torch.cat(outs, dim=2)[0].transpose(0, 1)}
