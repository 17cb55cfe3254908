"""MLX's kernels, on its default device."""

from typing import Any

import torch

import kernproof
from kernproof.adapters._libraries import require
from kernproof.adapters._shared import (
    UNSCALED,
    Params,
    Tensors,
    additive_mask,
    each_sequence,
    exactly,
    is_plainly_causal,
    masked_topk,
    need,
)

require("mlx")

import mlx.core as mx

ATTENTION = {
    "kv_dtype": ["bf16", "f16", "f32"],
    "sinks": ["none", "per_head"],
    "softcap": 0,
    "alibi": False,
    "lossy": False,
    **UNSCALED,
}


def to_mlx(x: torch.Tensor) -> Any:
    """NumPy carries the bits, but has no bf16."""
    if x.dtype == torch.bfloat16:
        return to_mlx(x.view(torch.int16)).view(mx.bfloat16)
    return mx.array(x.contiguous().numpy())


def to_torch(x: Any) -> torch.Tensor:
    dtype = getattr(torch, str(x.dtype).removeprefix("mlx.core."))
    return torch.frombuffer(bytearray(mx.contiguous(x).view(mx.uint8)), dtype=dtype).view(x.shape)


def mask_of(seq: kernproof.Sequence) -> Any:
    """The most specific form of the mask, since each form takes its own code path."""
    if seq.bias is not None:
        return to_mlx(additive_mask(seq, seq.q.dtype))
    if seq.visible.all():
        return None
    return "causal" if is_plainly_causal(seq) else to_mlx(seq.visible)


@kernproof.kernel("attention", device="cpu", supports=ATTENTION)
def scaled_dot_product_attention(params: Params, tensors: Tensors) -> Tensors:
    sinks = tensors.get("sinks")
    sinks = None if sinks is None else to_mlx(exactly(sinks, tensors["q"].dtype, "sinks"))

    def attend(seq: kernproof.Sequence) -> torch.Tensor:
        q, k, v = (to_mlx(x)[None] for x in (seq.q, seq.k, seq.v))
        out = mx.fast.scaled_dot_product_attention(
            q, k, v, scale=params["scale"], mask=mask_of(seq), sinks=sinks
        )
        return to_torch(out[0]).transpose(0, 1)

    return each_sequence(params, tensors, attend)


@kernproof.kernel("cast", device="cpu", supports={"format": ["bf16", "f16", "e4m3fn"]})
def cast(params: Params, tensors: Tensors) -> Tensors:
    narrow = {"bf16": mx.bfloat16, "f16": mx.float16}.get(params["format"])
    if params["direction"] == "decode":
        codes = to_mlx(tensors["codes"])
        y = mx.from_fp8(codes, mx.float32) if narrow is None else codes.view(narrow)
        return {"y": to_torch(y.astype(mx.float32))}
    need(params["saturate"] == (narrow is None), "it saturates FP8, and nothing else")
    x = to_mlx(tensors["x"])
    return {"codes": to_torch(mx.to_fp8(x) if narrow is None else x.astype(narrow).view(mx.uint16))}


@kernproof.kernel("topk", device="cpu")
def argpartition(params: Params, tensors: Tensors) -> Tensors:
    def select(logits: torch.Tensor, k: int) -> torch.Tensor:
        return to_torch(mx.argpartition(to_mlx(logits), -k, axis=-1)[:, -k:].astype(mx.int32))

    return masked_topk(params, tensors, select)
