"""vLLM's Triton unified attention."""

import torch

import kernproof
from kernproof.adapters._gpu import caches, ints, need_e4m3, need_unit_scales, require_gpu, scalar
from kernproof.adapters._libraries import require
from kernproof.adapters._shared import Params, Run, Tensors, need

require("vllm-triton")
require_gpu()

from vllm.triton_utils import triton
from vllm.v1.attention.ops import triton_unified_attention
from vllm.v1.kv_cache_interface import KVQuantMode

# What vLLM's own back end passes, which makes small decode batches split their keys.
SPLITS, LEAST_UNSPLIT_GRID = 16, 128


@kernproof.kernel(
    "attention",
    device="cuda",
    supports={
        "kv_dtype": ["bf16", "f16", "f32", "e4m3", "e5m2"],
        "head_size": {"at_least": 16},
        "v_head_size": {"same_as": "head_size"},
        "causal_align": "bottom_right",
        "rel_extent": 0,
        "sinks": ["none", "per_head"],
        "lossy": False,
        "page_size": {"at_least": 1},
    },
)
def unified_attention(params: Params, tensors: Tensors, outputs: Tensors) -> Run:
    q, causal = tensors["q"], params["causal"]
    k, v = caches(params, tensors)
    need_e4m3(q.dtype, k.dtype)
    need(
        causal or params["window_left"] == params["window_right"],
        "a window that is not symmetric, without a causal mask",
    )
    need(
        "alibi_slopes" not in tensors or (causal and "sinks" not in tensors),
        "ALiBi with sinks or without a causal mask: its term differs from -slope * |d|",
    )
    if k.element_size() > 1:
        need_unit_scales(params)
    scales = {x: scalar(params[f"{x}_scale"], q.device) for x in "qkv"}
    splits = torch.empty(*q.shape[:2], SPLITS, device=q.device)
    options = {
        "cu_seqlens_q": ints(tensors["cu_seqlens_q"]),
        "max_seqlen_q": int(tensors["cu_seqlens_q"].diff().max()),
        "seqused_k": ints(tensors["seq_lens_k"]),
        "max_seqlen_k": int(tensors["seq_lens_k"].max()),
        "softmax_scale": params["scale"],
        "causal": causal,
        "window_size": (params["window_left"], 0 if causal else params["window_right"]),
        "block_table": tensors["block_table"].int(),
        "softcap": params["softcap"],
        "q_descale": scales["q"] if q.element_size() == 1 else None,
        "k_descale": scales["k"],
        "v_descale": scales["v"],
        "kv_quant_mode": KVQuantMode["FP8_PER_TENSOR" if k.element_size() == 1 else "NONE"],
        "alibi_slopes": tensors.get("alibi_slopes"),
        "sinks": tensors.get("sinks"),
        "seq_threshold_3D": LEAST_UNSPLIT_GRID // k.shape[2],
        "num_par_softmax_segments": SPLITS,
        "softmax_segm_output": splits.new_empty(*splits.shape, triton.next_power_of_2(q.shape[2])),
        "softmax_segm_max": splits,
        "softmax_segm_expsum": torch.empty_like(splits),
    }

    def run() -> None:
        triton_unified_attention.unified_attention(q, k, v, outputs["out"], **options)

    return run
