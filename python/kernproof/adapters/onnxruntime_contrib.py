"""ONNX Runtime's CPU kernels for its own attention operators."""

import torch

import kernproof
from kernproof.adapters._shared import Params, Tensors, additive_mask, each_sequence, exactly, need
from kernproof.adapters.onnxruntime import ATTENTION, CONTRIB, causal_past, past_and_new, run_node


def tokens_first(x: torch.Tensor) -> torch.Tensor:
    """[heads, tokens, D] becomes [1, tokens, heads * D]."""
    return x.transpose(0, 1).flatten(1)[None]


@kernproof.kernel(
    "attention",
    device="cpu",
    supports={
        **ATTENTION,
        "sinks": ["none", "per_head"],
        "causal": True,
        "causal_align": "bottom_right",
    },
)
def group_query_attention(params: Params, tensors: Tensors) -> Tensors:
    sinks = tensors.get("sinks")
    sinks = None if sinks is None else exactly(sinks, tensors["q"].dtype, "sinks")
    window = params["window_left"]

    def attend(seq: kernproof.Sequence) -> torch.Tensor:
        heads, queries, head_size = seq.q.shape
        keys = seq.k.shape[1]
        need(queries <= keys, "more queries than keys")
        need(head_size == seq.v.shape[2], "K and V of different head sizes")
        need(head_size % 8 == 0, "a head size that is no multiple of 8")
        past_k, k = past_and_new(seq.k, keys - queries)
        past_v, v = past_and_new(seq.v, keys - queries)
        last_key, total = torch.tensor([[keys - 1], [keys]], dtype=torch.int)
        bias = None if seq.bias is None else exactly(seq.bias[None], seq.q.dtype, "biases")
        no_rotation = [None] * 3
        new = map(tokens_first, (seq.q, k, v))
        out, *_ = run_node(
            "GroupQueryAttention",
            [*new, past_k, past_v, last_key, total, *no_rotation, bias, sinks],
            outputs=3,
            domain=CONTRIB,
            num_heads=heads,
            kv_num_heads=len(seq.k),
            scale=float(params["scale"]),
            softcap=float(params["softcap"]),
            local_window_size=window + 1 if window >= 0 else -1,
        )
        return out[0].unflatten(1, (heads, -1))

    return each_sequence(params, tensors, attend)


@kernproof.kernel("attention", device="cpu", supports={**ATTENTION, "sinks": "none", "softcap": 0})
def multi_head_attention(params: Params, tensors: Tensors) -> Tensors:
    def attend(seq: kernproof.Sequence) -> torch.Tensor:
        heads = len(seq.q)
        # Its past needs K and V of one head size.
        past = causal_past(seq) if seq.k.shape[2] == seq.v.shape[2] else None
        bias = None
        if past is None and (seq.bias is not None or not seq.visible.all()):
            bias = additive_mask(seq, seq.q.dtype).expand(heads, -1, -1)[None]
        # It has no grouped heads.
        past_k, k = past_and_new(seq.k.repeat_interleave(heads // len(seq.k), 0), past or 0)
        past_v, v = past_and_new(seq.v.repeat_interleave(heads // len(seq.v), 0), past or 0)
        out, *_ = run_node(
            "MultiHeadAttention",
            [*map(tokens_first, (seq.q, k, v)), None, None, bias, past_k, past_v],
            outputs=3 if past else 1,
            domain=CONTRIB,
            num_heads=heads,
            scale=float(params["scale"]),
            unidirectional=int(past is not None),
        )
        return out[0].unflatten(1, (heads, -1))

    return each_sequence(params, tensors, attend)
