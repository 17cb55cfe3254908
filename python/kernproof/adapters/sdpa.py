"""PyTorch's `scaled_dot_product_attention`, one back end at a time."""

import warnings
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

import kernproof
from kernproof.adapters._shared import additive_mask

Tensors = dict[str, torch.Tensor]
FLOATS = ["bf16", "f16", "f32"]
# An ALiBi bias would have to be rounded to the type of the mask.
SUPPORTS = {"kv_dtype": FLOATS, "softcap": 0, "sinks": "none", "alibi": False, "lossy": False}


def mask_arguments(seq: kernproof.Sequence, backend: SDPBackend) -> dict[str, Any]:
    """The most specific form of the mask, since each form takes its own code path."""
    if seq.bias is not None:
        return {"attn_mask": additive_mask(seq, seq.q.dtype)[None]}
    everything, (queries, keys) = torch.ones_like(seq.visible), seq.visible.shape
    if seq.visible.equal(everything):
        return {}
    if seq.visible.equal(everything.tril()):
        return {"is_causal": True}
    takes_no_mask = backend == SDPBackend.FLASH_ATTENTION and seq.q.is_cuda
    if takes_no_mask and seq.visible.equal(everything.tril(keys - queries)):
        return {"attn_mask": causal_lower_right(queries, keys)}
    return {"attn_mask": seq.visible[None, None]}


def attend(
    backend: SDPBackend, params: dict[str, Any], tensors: Tensors, out: torch.Tensor
) -> None:
    if (params["q_scale"], params["k_scale"], params["v_scale"]) != (1, 1, 1):
        raise kernproof.Unsupported("scales of Q, K and V")
    for seq in kernproof.sequences(params, tensors, masks=True):
        if seq.k.shape[1] == 0:
            out[seq.rows] = 0
            continue
        q, k, v = seq.q[None], seq.k[None], seq.v[None]
        if backend == SDPBackend.EFFICIENT_ATTENTION:  # it has no grouped heads
            k, v = (x.repeat_interleave(len(seq.q) // len(seq.k), dim=1) for x in (k, v))
        options = {"scale": params["scale"], "enable_gqa": q.shape[1] != k.shape[1]}
        with sdpa_kernel(backend), warnings.catch_warnings(record=True) as reasons:
            warnings.simplefilter("always")
            try:
                result = scaled_dot_product_attention(
                    q, k, v, **options, **mask_arguments(seq, backend)
                )
            except RuntimeError as error:
                if not str(error).startswith(("No available kernel", "No viable backend")):
                    raise
                texts = [str(reason.message).split(" (Triggered")[0] for reason in reasons]
                telling = [t for t in texts if "not used because" not in t and "disabled" not in t]
                raise kernproof.Unsupported((telling or [str(error)])[0]) from None
        out[seq.rows] = result[0].transpose(0, 1)


@kernproof.kernel("attention", supports=SUPPORTS)
def math(params: dict[str, Any], tensors: Tensors, outputs: Tensors) -> None:
    attend(SDPBackend.MATH, params, tensors, outputs["out"])


@kernproof.kernel("attention", supports=SUPPORTS)
def flash(params: dict[str, Any], tensors: Tensors, outputs: Tensors) -> None:
    attend(SDPBackend.FLASH_ATTENTION, params, tensors, outputs["out"])


@kernproof.kernel("attention", device="cuda", supports=SUPPORTS)
def efficient(params: dict[str, Any], tensors: Tensors, outputs: Tensors) -> None:
    attend(SDPBackend.EFFICIENT_ATTENTION, params, tensors, outputs["out"])


@kernproof.kernel("attention", device="cuda", supports=SUPPORTS)
def cudnn(params: dict[str, Any], tensors: Tensors, outputs: Tensors) -> None:
    attend(SDPBackend.CUDNN_ATTENTION, params, tensors, outputs["out"])
