"""FlashAttention-3 and FlashAttention-4, as vLLM builds and calls them."""

from typing import Any

import torch

import kernproof
from kernproof.adapters._gpu import (
    VECTOR_BYTES,
    Batch,
    batch_of,
    is_aligned,
    need_unit_scales,
    packed,
    require_gpu,
)
from kernproof.adapters._libraries import require
from kernproof.adapters._shared import E4M3, Params, Run, Tensors, exactly, need

require("vllm")
require_gpu(9, 10, 11)

from vllm import vllm_flash_attn

LATENT, ROTARY = 512, 64
SUPPORTS = {
    "kv_dtype": ["bf16", "f16", "e4m3"],
    "q_dtype": {"same_as": "kv_dtype"},
    "causal_align": "bottom_right",
    "sinks": ["none", "per_head"],
    "alibi": False,
    "lossy": False,
}


def plan_varlen(
    params: Params, batch: Batch, out: torch.Tensor, version: int, **options: Any
) -> Run:
    reason = vllm_flash_attn.fa_version_unsupported_reason(version)
    need(reason is None, str(reason))
    if batch.q.dtype == E4M3:
        by_sequence_and_head = len(batch.k_lengths), batch.k.shape[-2]
        for x in "qkv":
            descale = torch.full(by_sequence_and_head, params[f"{x}_scale"], device=out.device)
            options[f"{x}_descale"] = descale.float()
    else:
        need_unit_scales(params)
    for x in batch.k, batch.v:
        need(x.shape[-1] * x.element_size() % VECTOR_BYTES == 0, "heads that are not whole vectors")
    left, right = params["window_left"], params["window_right"]
    options |= {
        "max_seqlen_q": int(batch.q_offsets.diff().max()),
        "max_seqlen_k": int(batch.k_lengths.max()),
        "cu_seqlens_q": batch.q_offsets,
        "cu_seqlens_k": batch.k_offsets,
        "seqused_k": None if batch.table is None else batch.k_lengths,
        "block_table": batch.table,
        "softmax_scale": params["scale"],
        "causal": params["causal"],
        "window_size": [left, 0 if params["causal"] and left >= 0 else right],
        "softcap": params["softcap"],
        "out": out if is_aligned(out) else None,
    }

    def run() -> Tensors:
        result, lse = vllm_flash_attn.flash_attn_varlen_func(
            batch.q, batch.k, batch.v, fa_version=version, return_softmax_lse=True, **options
        )
        return {"out": result, "lse": lse.T}

    return run


@kernproof.kernel(
    "attention",
    device="cuda",
    fixed={"lse_base": "e"},
    supports={
        **SUPPORTS,
        "head_size": [{"multiple_of": 8, "at_most": 256}, LATENT + ROTARY],
        "rel_extent": 0,
    },
)
def flash_attention_3(params: Params, tensors: Tensors, outputs: Tensors) -> Run:
    batch, options = batch_of(params, tensors), {}
    sizes = batch.k.shape[-1], batch.v.shape[-1]
    if sizes == (LATENT + ROTARY, LATENT):
        # Its MLA takes the latent part of K from V.
        need(batch.v.data_ptr() == batch.k.data_ptr(), "MLA whose V is not a view of K")
        need(batch.q.dtype != E4M3, "MLA in FP8")
        options["q_v"] = batch.q[..., :LATENT]
        batch = batch._replace(q=batch.q[..., LATENT:], k=batch.k[..., LATENT:])
    else:
        need(sizes[0] == sizes[1] <= 256 or sizes == (192, 128), "this head size of V")
    if "sinks" in tensors:
        options["s_aux"] = packed(exactly(tensors["sinks"], torch.bfloat16, "sinks"))
    return plan_varlen(params, batch, outputs["out"], 3, **options)


@kernproof.kernel(
    "attention",
    device="cuda",
    fixed={"lse_base": "e"},
    supports={**SUPPORTS, "head_size": [{"multiple_of": 8, "at_most": 256}, 512]},
)
def flash_attention_4(params: Params, tensors: Tensors, outputs: Tensors) -> Run:
    # FlashAttention-3, which shares this module, needs no compiler.
    require("cutlass")
    batch = batch_of(params, tensors)
    sizes = batch.k.shape[-1], batch.v.shape[-1]
    need(sizes[0] == sizes[1] or sizes == (192, 128), "this head size of V")
    need(batch.q.dtype != E4M3 or sizes[0] in (64, 96, 128, 192, 256), "this head size in FP8")
    is_hopper = torch.cuda.get_device_capability()[0] == 9
    need(is_hopper or sizes[0] in (*range(129), 256) or sizes == (192, 128), "this head size")
    need(batch.table is None or sizes[0] % 16 == 0, "pages with heads that are no multiple of 16")
    if "rel_logits" in tensors:
        return plan_inkling(params, tensors, batch, outputs["out"])
    sinks = packed(tensors["sinks"]) if "sinks" in tensors else None
    return plan_varlen(params, batch, outputs["out"], 4, s_aux=sinks, num_splits=1)


def plan_inkling(params: Params, tensors: Tensors, batch: Batch, out: torch.Tensor) -> Run:
    """vLLM's kernel for Inkling, which adds the relative logits to FlashAttention-4's scores."""
    from vllm.models.inkling.nvidia.ops import fa4_rel_attention as inkling

    need(batch.table is not None and params["causal"], "relative logits without pages and a mask")
    need("sinks" not in tensors and not params["softcap"], "relative logits with sinks or a cap")
    need(batch.q.dtype != E4M3, "relative logits in FP8")
    need_unit_scales(params)
    window = params["window_left"]
    longest = inkling.bucket_max_seqlen_q(int(batch.q_offsets.diff().max()))
    options = {
        "block_table": batch.table,
        "cache_seqlens": batch.k_lengths,
        "cu_seqlens_q": batch.q_offsets,
        "max_seqlen_q": longest,
        "softmax_scale": params["scale"],
        "causal": True,
        "window_size": (window, 0) if window >= 0 else (-1, -1),
        "rel_extent": tensors["rel_logits"].shape[2],
        "rel_logits": packed(tensors["rel_logits"]),
        "out": out if is_aligned(out) else None,
        "num_splits": inkling.inkling_fa4_num_splits(
            is_local=window >= 0,
            batch_size=len(batch.k_lengths),
            max_query_len=longest,
            num_heads=batch.q.shape[1],
            num_kv_heads=batch.k.shape[2],
            max_kv_len=int(batch.k_lengths.max()),
        ),
    }
    kernel = inkling.InklingFA4RelAttentionKernel.kernel
    return lambda: {"out": kernel(batch.q, batch.k, batch.v, **options)}
